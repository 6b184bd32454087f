"""The search's input: for each parameter and operator the options, and what they and the moves between them cost."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from oddfleet.layouts.spmd.search.placement import Move, Placement, Units, moves

FLOPS_PER_BYTE = 8
"""What reading or writing a byte is worth in arithmetic. It prices all that is no matrix product."""


class Load(NamedTuple):
    """FLOPs or bytes: shared out like these units, or else all of them on every rank."""

    amount: float
    units: Units | None = None


class Transfer(NamedTuple):
    move: Move
    size_bytes: float
    """Of the whole tensor."""
    units: Units | None = None
    forward: bool = True
    backward: bool = True
    """Whether the adjoint runs."""


class Cost(NamedTuple):
    forward: tuple[Load, ...] = ()
    backward: tuple[Load, ...] = ()
    update: tuple[Load, ...] = ()
    memory: tuple[Load, ...] = ()
    transfers: tuple[Transfer, ...] = ()
    summed_bytes: float = 0
    """Of gradients that the sync sums, while backward goes on."""


class Option(NamedTuple):
    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    cost: Cost


class Choice(NamedTuple):
    """An operator; or a source, which has no inputs; or the result, which has no outputs."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: tuple[Option, ...]
    role: Hashable = None
    """The same for its counterparts in repeated blocks."""


class Extent(NamedTuple):
    size_bytes: int
    has_gradient: bool
    may_gather: bool = True


class Problem(NamedTuple):
    choices: Sequence[Choice]
    """In the order in which they run."""
    tensors: Mapping[int, Extent]


Picks = tuple[int, ...]
"""A program: the number of each choice's option."""


def conversion(tensor: Extent, old: Placement, new: Placement) -> Cost | None:
    """None if it is forbidden."""
    path = moves(old, new)
    if path and old.kind == "S" and not tensor.may_gather:
        return None
    size, copies, memory, transfers = tensor.size_bytes, [], [], []
    for move, before, after in path:
        copies.append(Load(size * FLOPS_PER_BYTE, after.units if move == "all_to_all" else None))
        if move not in ("slice", "sum_gradient", "gradient_once"):
            memory.append(Load(size * tensor.has_gradient, after.units))
        if move == "sum_gradient":
            transfers += [Transfer("all_reduce", size, forward=False)] * tensor.has_gradient
        elif move not in ("slice", "once", "pad", "gradient_once"):
            transfers.append(Transfer(move, size, before.units or after.units, backward=tensor.has_gradient))
    forward = tuple(load for load, (move, _, _) in zip(copies, path, strict=True) if move != "slice")
    return Cost(forward, tuple(copies) * tensor.has_gradient, (), tuple(memory), tuple(transfers))


def costs(problem: Problem, picks: Picks) -> Iterator[Cost | None]:
    """Of all that a program does, in order. A tensor goes to each placement once, however many read it there."""
    placed: dict[int, Placement] = {}
    converted: set[tuple[int, Placement]] = set()
    for choice, pick in zip(problem.choices, picks, strict=True):
        option = choice.options[pick]
        for tensor, wanted in zip(choice.inputs, option.inputs, strict=True):
            if wanted != placed[tensor] and (tensor, wanted) not in converted:
                converted.add((tensor, wanted))
                yield conversion(problem.tensors[tensor], placed[tensor], wanted)
        placed.update(zip(choice.outputs, option.outputs, strict=True))
        yield option.cost

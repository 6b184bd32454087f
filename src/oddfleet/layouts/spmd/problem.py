"""The search's input: for each parameter and operator the options, and what they and the moves between them cost."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy
from numpy.typing import NDArray

from oddfleet.config.fleet import Collective
from oddfleet.config.shares import split_samples

# Where a tensor is, and the moves that take it from one placement to another.
#
# Each move's backward pass is its adjoint. So a split tensor has a split gradient, a whole tensor's gradient is a
# partial sum, and a partial sum's gradient is whole.

RatioAxis = Literal["rows", "weights", "stored"]
"""The kinds of split. Each has its own ratios."""
AXES: tuple[RatioAxis, ...] = ("rows", "weights", "stored")
Ratios = Mapping[RatioAxis, tuple[float, ...]]

Move = Literal[
    "slice", "once", "pad", "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "sum_gradient", "gradient_once"
]


class Units(NamedTuple):
    """What ranks share out: so many rows, heads or features. Equal units are rounded alike, so their shards agree."""

    axis: RatioAxis
    number: int


class TensorPlacement(NamedTuple):
    kind: Literal["R", "P", "F", "S"]
    dim: int = 0
    outer: int = 1
    """A split dimension is this many equal runs, each shared out alike: 3 for fused queries, keys and values."""
    units: Units | None = None

    def __str__(self) -> str:
        if self.units is None:
            return self.kind
        count = "" if self.units.axis == "rows" else f" {f'{self.outer}×' * (self.outer > 1)}{self.units.number}"
        return f"S({self.dim}, {self.units.axis}{count})"


WHOLE = TensorPlacement("R")
PARTIAL = TensorPlacement("P")
FULL = TensorPlacement("F")
"""Whole, with a gradient that is whole too: one formed from sufficient factors, or that the user's code will see."""


def moves(old: TensorPlacement, new: TensorPlacement) -> list[tuple[Move, TensorPlacement, TensorPlacement]]:
    """Each with the placements before and after it."""
    if old == new:
        return []
    move = _MOVES.get(old.kind + new.kind)
    if move is None or (move == "all_to_all" and old.dim == new.dim):
        return moves(old, WHOLE) + moves(WHOLE, new)
    return [(move, old, new)]


_MOVES: dict[str, Move] = {
    "RS": "slice",
    "RP": "once",
    "SP": "pad",
    "SR": "all_gather",
    "PS": "reduce_scatter",
    "PR": "all_reduce",
    "SS": "all_to_all",
    "FR": "sum_gradient",
    "RF": "gradient_once",
}


FLOPS_PER_BYTE = 8
"""What reading or writing a byte is worth in arithmetic. It prices all that is no matrix product."""


class Load(NamedTuple):
    """FLOPs or bytes: shared out like these units, or else all of them on every rank."""

    amount: float
    units: Units | None = None


class TransferCost(NamedTuple):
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
    transfers: tuple[TransferCost, ...] = ()
    summed_bytes: float = 0
    """Of gradients that the sync sums, while backward goes on."""


class Option(NamedTuple):
    inputs: tuple[TensorPlacement, ...]
    outputs: tuple[TensorPlacement, ...]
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


def conversion(tensor: Extent, old: TensorPlacement, new: TensorPlacement) -> Cost | None:
    """None if it is forbidden."""
    path = moves(old, new)
    if path and old.kind == "S" and not tensor.may_gather:
        return None
    size = tensor.size_bytes
    copies = []
    memory = []
    transfers = []
    for move, before, after in path:
        copies.append(Load(size * FLOPS_PER_BYTE, after.units if move == "all_to_all" else None))
        if move not in ("slice", "sum_gradient", "gradient_once"):
            memory.append(Load(size * tensor.has_gradient, after.units))
        if move == "sum_gradient":
            transfers += [TransferCost("all_reduce", size, forward=False)] * tensor.has_gradient
        elif move not in ("slice", "once", "pad", "gradient_once"):
            transfers.append(TransferCost(move, size, before.units or after.units, backward=tensor.has_gradient))
    forward = tuple(load for load, (move, _, _) in zip(copies, path, strict=True) if move != "slice")
    return Cost(forward, tuple(copies) * tensor.has_gradient, (), tuple(memory), tuple(transfers))


def costs(problem: Problem, picks: Picks) -> Iterator[Cost | None]:
    """Of all that a program does, in order. A tensor goes to each placement once, however many read it there."""
    placed: dict[int, TensorPlacement] = {}
    converted: set[tuple[int, TensorPlacement]] = set()
    for choice, pick in zip(problem.choices, picks, strict=True):
        option = choice.options[pick]
        for tensor, wanted in zip(choice.inputs, option.inputs, strict=True):
            if wanted != placed[tensor] and (tensor, wanted) not in converted:
                converted.add((tensor, wanted))
                yield conversion(problem.tensors[tensor], placed[tensor], wanted)
        placed.update(zip(choice.outputs, option.outputs, strict=True))
        yield option.cost


# What costs come to in seconds and bytes, on a fleet and at given shard ratios.
#
# A program is cut at its collectives into stages. A stage takes its slowest rank's computing, plus its collective.

Vector = NDArray[numpy.float64]

EXPOSED = 0.25
"""The part of the gradients' sum that backward never hides: the last bucket, and the copying."""
_ADJOINT = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


@dataclass(frozen=True)
class FleetFigures:
    """What the search knows of a fleet."""

    flops_per_second: tuple[float, ...]
    memory_bytes: tuple[float, ...]
    collectives: Mapping[str, Collective]
    padding: Literal["auto", "padded", "exact"] = "auto"
    hidden_seconds: float = 0.0
    """How much of the gradients' sum can overlap backward."""

    def line(self, transfer: TransferCost, padded: bool) -> tuple[float, float]:
        """The a and b of its seconds, a + b × the largest shard's fraction."""
        ranks = len(self.flops_per_second)
        fixed = 0.0
        slope = 0.0
        directions = [transfer.move] * transfer.forward + [
            _ADJOINT.get(transfer.move, transfer.move)
        ] * transfer.backward
        for move in directions if ranks > 1 else ():
            collective = self.collectives[f"{'padded' if padded else 'exact'}_{move}" if move in _ADJOINT else move]
            seconds = transfer.size_bytes / collective.bytes_per_second
            if move == "all_reduce":
                a, b = 1.0, 0.0
            elif move == "all_to_all":
                a, b = 0.0, 1.0
            elif padded:
                a, b = 0.0, ranks
            else:
                # The largest shard's rank sends it to all, as if it were padded, but receives less. What that saves
                # depends on whether the two directions compete, so half of it is counted. Even shards come to 1.
                a, b = ranks / (4 * ranks - 4), ranks * (3 * ranks - 4) / (4 * ranks - 4)
            fixed = fixed + collective.latency_seconds + a * seconds
            slope = slope + b * seconds
        return fixed, slope

    def summing_seconds(self, size_bytes: float) -> float:
        return size_bytes / self.collectives["all_reduce"].bytes_per_second if len(self.flops_per_second) > 1 else 0.0


class Prices:
    def __init__(self, figures: FleetFigures, ratios: Ratios) -> None:
        self.figures = figures
        self.ratios = ratios
        self._speeds = numpy.array(figures.flops_per_second, dtype=float)
        self._fractions: dict[Units | None, Vector] = {None: numpy.ones(len(self._speeds))}

    def counts(self, units: Units) -> tuple[int, ...]:
        return split_samples(units.number, self.ratios[units.axis])

    def fractions(self, units: Units | None) -> Vector:
        if units is not None and units not in self._fractions:
            self._fractions[units] = numpy.array(self.counts(units)) / units.number
        return self._fractions[units]

    def by_rank(self, loads: Iterable[Load]) -> Vector:
        return sum((load.amount * self.fractions(load.units) for load in loads), numpy.zeros(len(self._speeds)))

    def padded(self, transfer: TransferCost) -> bool:
        if self.figures.padding != "auto":
            return self.figures.padding == "padded"
        return self._transfer_seconds(transfer, True) < self._transfer_seconds(transfer, False)

    def transfer_seconds(self, transfer: TransferCost) -> float:
        return self._transfer_seconds(transfer, self.padded(transfer))

    def seconds(self, cost: Cost) -> float:
        """As if each cost were a stage of its own. That is an upper bound, and it adds up."""
        return self._slowest(cost.forward + cost.backward + cost.update) + sum(
            map(self.transfer_seconds, cost.transfers)
        )

    def exposed_seconds(self, summed_bytes: float) -> float:
        seconds = self.figures.summing_seconds(summed_bytes)
        return max(EXPOSED * seconds, seconds - self.figures.hidden_seconds)

    def step_seconds(self, costs: Sequence[Cost]) -> float:
        computing = math.fsum(map(self._slowest, stages(costs)))
        sending = math.fsum(self.transfer_seconds(transfer) for cost in costs for transfer in cost.transfers)
        return computing + sending + self.exposed_seconds(sum(cost.summed_bytes for cost in costs))

    def memory_bytes(self, costs: Sequence[Cost]) -> Vector:
        return self.by_rank(merged(load for cost in costs for load in cost.memory))

    def missing_bytes(self, costs: Sequence[Cost]) -> Vector:
        return numpy.maximum(self.memory_bytes(costs) - self.figures.memory_bytes, 0)

    def _slowest(self, loads: Iterable[Load]) -> float:
        return float((self.by_rank(merged(loads)) / self._speeds).max())

    def _transfer_seconds(self, transfer: TransferCost, padded: bool) -> float:
        fixed, slope = self.figures.line(transfer, padded)
        return fixed + slope * float(self.fractions(transfer.units).max())


def stages(costs: Sequence[Cost]) -> list[tuple[Load, ...]]:
    """The work between one collective and the next. No rank waits after its update, so that opens the next step."""
    found = [[load for cost in costs for load in cost.update]]
    for cost in costs:
        found[-1] += cost.forward
        if any(transfer.forward for transfer in cost.transfers):
            found.append([])
    for cost in reversed(costs):
        if any(transfer.backward for transfer in cost.transfers):
            found.append([])
        found[-1] += cost.backward
    return [merged(stage) for stage in found]


def merged(loads: Iterable[Load]) -> tuple[Load, ...]:
    amounts: dict[Units | None, float] = {}
    for amount, units in loads:
        amounts[units] = amounts.get(units, 0) + amount
    return tuple(Load(amount, units) for units, amount in amounts.items())

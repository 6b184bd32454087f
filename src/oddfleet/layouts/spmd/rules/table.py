"""The table of rules, and the words in which they are written.

A rule looks at one call of an operator, and yields the ways to split it. An operator with no rule runs whole on every
rank. A rule for an operator that treats rows apart from each other is no more than this:

    @rule("channel_shuffle")
    def _shuffle(call):
        yield link({call["self"]: 0, call.output: 0})
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from oddfleet.comm.group import Group
from oddfleet.comm.transfer import Cut, Uneven
from oddfleet.layouts.spmd.calls import Call, Operand
from oddfleet.layouts.spmd.problem import TransferCost


@dataclass
class Surroundings:
    """What a program's collectives need. All but the first change from pass to pass."""

    uneven: Uneven
    peers: Group
    """All ranks that work on the batch, those of other replicas too."""
    is_dummy: bool = False
    meet: Callable[[], None] = lambda: None
    """Called before the first collective."""


class OperandPart(NamedTuple):
    """One rank's part of a call that is split."""

    call: Call
    around: Surroundings
    outer: int
    counts: tuple[int, ...]
    """Each rank's units."""
    shapes: tuple[tuple[int, ...], ...]
    """Of this rank's outputs."""
    padded: bool

    @property
    def rank(self) -> int:
        return self.around.uneven.group.rank

    @property
    def fraction(self) -> float:
        return self.counts[self.rank] / sum(self.counts)

    def cut(self, dim: int, size: int) -> Cut:
        """Of a dimension of that whole size, which is split as the link is."""
        inner = size // (self.outer * sum(self.counts))
        return Cut(dim, self.outer, tuple(count * inner for count in self.counts))


class SplitRule(NamedTuple):
    """Dimensions that are split together. Inputs that it doesn't name are whole, and such outputs partial sums."""

    dims: Mapping[Operand, tuple[int, int]]
    """Each tensor's dimension, and how many times over that holds the link's entries."""
    size: int
    local: Callable[..., Any] | None = None
    """`local(part, *args, **kwargs)`, where the operator itself won't do on shards."""
    once: tuple[Operand, ...] = ()
    """Inputs that only one term of a partial sum may get, such as a bias."""
    factored: Operand | None = None
    transfers: tuple[TransferCost, ...] = ()
    """The collectives in `local`."""
    runs_empty: bool = False
    """It must run on an empty shard too. Others are skipped there, as many kernels refuse one."""
    one_run: bool = False
    """Each rank's entries must be consecutive."""
    heads: bool = False
    """Worth splitting, though no weight has this dimension."""
    writes: bool = False
    """`local` keeps the buffers that it writes alike on all ranks."""


class Linear(NamedTuple):
    """The operator is linear in these inputs together, so partial sums of them give partial sums."""

    operands: tuple[Operand, ...]


Shardings = Iterator[SplitRule | Linear]


class Rule(NamedTuple):
    shardings: Callable[[Call], Iterable[SplitRule | Linear]]
    flops: Callable[[Call], float] | None
    """Of forward, for an operator that does more than pass over its tensors."""


RULES: dict[str, Rule] = {}


def rule(names: str, flops: Callable[[Call], float] | None = None) -> Callable[[Callable[[Call], Shardings]], Any]:
    """Enters a function for ATen's operators of these names, with all their overloads."""

    def enter(shardings: Callable[[Call], Shardings]) -> Callable[[Call], Shardings]:
        RULES.update(dict.fromkeys(names.split(), Rule(shardings, flops)))
        return shardings

    return enter


def link(dims: Mapping[Any, int], **more: Any) -> SplitRule:
    """Of dimensions that broadcast against each other. Tensors that are None, too short or of size 1 there drop out."""
    tensors = {x: dim % x.ndim for x, dim in dims.items() if isinstance(x, Operand) and -x.ndim <= dim < x.ndim}
    sizes = {x.shape[dim] for x, dim in tensors.items()}
    size = 0 if 0 in sizes else max(sizes, default=0)
    return SplitRule({x: (dim, 1) for x, dim in tensors.items() if x.shape[dim] == size}, size, **more)


def linear(call: Call, *operands: Any) -> Iterator[Linear]:
    """For floats only: integers would round each term."""
    tensors = [*operands, *call.outputs]
    if all(isinstance(x, Operand) and (x.dtype.is_floating_point or x.dtype.is_complex) for x in tensors):
        yield Linear(operands)


def averaged(part: OperandPart, *args: Any, **kwargs: Any) -> Any:
    """A shard's term of a mean."""
    return part.call.op(*args, **kwargs) * part.fraction

"""Where a tensor is, and the moves that take it from one placement to another.

Each move's backward pass is its adjoint. So a split tensor has a split gradient, a whole tensor's gradient is a partial
sum, and a partial sum's gradient is whole.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Axis = Literal["rows", "weights", "stored"]
"""The kinds of split. Each has its own ratios."""
AXES: tuple[Axis, ...] = ("rows", "weights", "stored")
Ratios = Mapping[Axis, tuple[float, ...]]

Move = Literal[
    "slice", "once", "pad", "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "sum_gradient", "gradient_once"
]


class Units(NamedTuple):
    """What ranks share out: so many rows, heads or features. Equal units are rounded alike, so their shards agree."""

    axis: Axis
    number: int


class Placement(NamedTuple):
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


WHOLE = Placement("R")
PARTIAL = Placement("P")
FULL = Placement("F")
"""Whole, with a gradient that is whole too: one formed from sufficient factors, or that the user's code will see."""


def moves(old: Placement, new: Placement) -> list[tuple[Move, Placement, Placement]]:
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

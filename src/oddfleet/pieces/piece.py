"""`Piece`: the one type in which layouts meet syncs, the optimizer and checkpoints."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A box of a named tensor. A rank may hold several pieces of one, or none; different boxes never overlap."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    box: Box
    ranks: tuple[int, ...]
    """Those that keep a replica of this box."""
    tensor: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor, ranks: Iterable[int]) -> Self:
        return cls(name, tuple(tensor.shape), whole_box(tensor.shape), tuple(ranks), tensor)


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def overlap(a: Box, b: Box) -> Box | None:
    common = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return common if all(start < stop for start, stop in common) else None


def inside(tensor: Tensor, box: Box, part: Box) -> Tensor:
    """The view of `part` in a tensor that holds `box`."""
    return tensor[
        tuple(slice(start - first, stop - first) for (first, _), (start, stop) in zip(box, part, strict=True))
    ]

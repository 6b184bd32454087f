"""`Piece`: the one type in which layouts meet syncs, the optimizer and checkpoints."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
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

    @property
    def label(self) -> str:
        """Tells it from a rank's other pieces: the name, with the box unless that is the whole."""
        if self.box == whole_box(self.shape):
            return self.name
        return f"{self.name}[{','.join(f'{start}:{stop}' for start, stop in self.box)}]"


def hollow(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What stands for a tensor that is elsewhere. It takes no memory, and whatever reads it gets NaN."""
    value = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full((), value, dtype=dtype, device=device).expand(tuple(shape))


def in_parts(pieces: Sequence[Piece], ends: Sequence[float], *, keep_empty: bool = False) -> list[list[Piece]]:
    """The pieces in order, in parts that end near these fractions of their bytes."""
    total, done = sum(piece.tensor.nbytes for piece in pieces), 0
    parts: list[list[Piece]] = [[] for _ in ends]
    for piece in pieces:
        parts[bisect.bisect_left(ends, (done + piece.tensor.nbytes / 2) / (total or 1))].append(piece)
        done += piece.tensor.nbytes
    return [part for part in parts if part or keep_empty]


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

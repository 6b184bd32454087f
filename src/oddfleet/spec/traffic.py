"""What a sync costs a replica in a step, worked out from the shapes of the parameters."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Shapes = Sequence[tuple[int, ...]]

_PASS_FLOPS = 32  # Memory bounds a pass over a tensor. An entry takes about as long as so many FLOP of a product.
_OWN_PASSES = 6  # Around any compressor: scaling, the residual, norms, and writing the result back.


class Traffic(NamedTuple):
    """Means over many steps."""

    bytes_sent: float
    rounds: float
    """Transfers that follow one another, so that a step pays the latency so often."""
    overlaps: bool
    """Whether the bytes can travel while the replica computes."""
    flops: float
    """Of compressing. It is rough, and counts work that memory bounds as the products that would take as long."""


class Compressed(NamedTuple):
    """One matrix, or all parameters."""

    size_bytes: float
    flops: float


def is_matrix(shape: Sequence[int]) -> bool:
    """Its first dimension by the rest. Nothing else is compressed."""
    return min(math.prod(shape[:1]), math.prod(shape[1:])) > 1


def by_entry(entries: int, size_bytes: float, passes: float) -> Compressed:
    """A message that takes so many passes over the entries to make and to read."""
    return Compressed(size_bytes, passes * _PASS_FLOPS * entries)


def by_factors(rows: int, columns: int, width: int, rank: int, factors: float, flops: float) -> Compressed | None:
    """So many of a matrix's two factors, for `flops` an entry. None if the matrix itself is no larger."""
    if rank * (rows + columns) >= rows * columns:
        return None
    return Compressed(factors * rank * (rows + columns) * width / 2, flops * rows * columns)


def compress_all(
    shapes: Shapes, element_bytes: int, compress: Callable[[int, int, int], Compressed | None]
) -> tuple[Compressed, int]:
    """All that is compressed, which happens in 32 bits or more, and the bytes of what goes whole."""
    size_bytes, flops, whole_bytes = 0.0, 0.0, 0
    for shape in shapes:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        if is_matrix(shape) and (message := compress(rows, columns, max(element_bytes, 4))):
            size_bytes += message.size_bytes
            flops += message.flops + _OWN_PASSES * _PASS_FLOPS * rows * columns
        else:
            whole_bytes += rows * columns * element_bytes
    return Compressed(size_bytes, flops), whole_bytes


def summed_bytes(size_bytes: float, replicas: int) -> float:
    """What each sends in an all-reduce."""
    return 2 * size_bytes * (replicas - 1) / replicas

"""The order of rows: a function of the seed and the position alone, whatever the fleet or the library versions."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

from oddfleet.rows.generators import derive_seed

T = TypeVar("T")

_ROUNDS = 4
_BUFFERED_ROWS = 1000


def shuffled_index(position: int, size: int, seed: int) -> int:
    """A permutation of range(size) that takes no memory: a Feistel network, repeated until it lands inside."""
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_ in range(_ROUNDS):
            mixed = hashlib.blake2b(b"%d %d %d" % (seed, round_, right), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(mixed) & mask)
        if (position := left << half_bits | right) < size:
            return position


def shuffled_stream(rows: Iterable[T], seed: int) -> Iterator[T]:
    """What can't be indexed is mixed through a buffer."""
    buffer: list[T] = []
    for count, row in enumerate(rows):
        if len(buffer) < _BUFFERED_ROWS:
            buffer.append(row)
        else:
            place = derive_seed(seed, count) % _BUFFERED_ROWS
            yield buffer[place]
            buffer[place] = row
    for position in range(len(buffer)):
        yield buffer[shuffled_index(position, len(buffer), seed)]

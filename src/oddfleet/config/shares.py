"""Shares of the work, and the whole samples that they come to."""

import math
from collections.abc import Iterable, Sequence

from oddfleet.config.errors import Error

Split = tuple[int, ...]
"""How many samples of a batch each rank takes. Rank 0 takes the first ones."""


def check_shares(shares: Iterable[float], ranks: int) -> tuple[float, ...]:
    """The user's shares as fractions that sum to 1."""
    try:
        values = [math.nan] if isinstance(shares, str) else [float(share) for share in shares]
    except (TypeError, ValueError):
        values = [math.nan]
    if not all(0 <= value < math.inf for value in values):
        raise Error(f"shares must be numbers of 0 or more, one a rank, such as (3, 1), not {shares!r}.")
    if len(values) != ranks:
        raise Error(f"shares has {len(values)} entries for {ranks} rank{'s' * (ranks > 1)}. Give one a rank.")
    if not any(values):
        raise Error("All shares are zero, so no rank would compute. Give at least one rank a share above 0.")
    return normalise(values)


def normalise(values: Sequence[float]) -> tuple[float, ...]:
    total = math.fsum(values)
    return tuple(value / total for value in values)


def split_samples(samples: int, shares: Sequence[float]) -> Split:
    """The split that finishes soonest if each rank's speed is its share."""
    counts = [int(samples * share) for share in normalise(shares)]
    takers = [rank for rank, share in enumerate(shares) if share > 0]
    for _ in range(samples - sum(counts)):
        counts[min(takers, key=lambda rank: (counts[rank] + 1) / shares[rank])] += 1
    return tuple(counts)


def samples_of(split: Split, rank: int) -> range:
    first = sum(split[:rank])
    return range(first, first + split[rank])


def cut(samples: range, parts: int) -> list[range]:
    """`samples` in near-equal runs, the longer ones first. With more parts than samples, the last are empty."""
    size, longer = divmod(len(samples), parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return [samples[edges[part] : edges[part + 1]] for part in range(parts)]


def deal_by_size(sizes: Sequence[float], shares: Sequence[float]) -> list[list[int]]:
    """Each taker's samples, so that their sizes follow its share: the largest first, to whoever would be done first.

    In each list large and small ones alternate, so that any cut into microbatches is about even too.
    """
    dealt: list[list[int]] = [[] for _ in shares]
    loads = [0.0] * len(shares)
    for sample in sorted(range(len(sizes)), key=lambda sample: -sizes[sample]):
        ends = [
            (load + sizes[sample]) / share if share else math.inf for load, share in zip(loads, shares, strict=True)
        ]
        taker = ends.index(min(ends))
        dealt[taker].append(sample)
        loads[taker] += sizes[sample]
    return [[own[-(place + 1) // 2 if place % 2 else place // 2] for place in range(len(own))] for own in dealt]


def within(split: Split, rooms: Sequence[int], as_one: bool) -> Split | None:
    """With what exceeds a rank's room moved to those that have most to spare. None if that can't be done."""
    counts = [min(count, room) for count, room in zip(split, rooms, strict=True)]
    if tuple(counts) == tuple(split):
        return split
    if as_one:
        roomiest = max(range(len(rooms)), key=rooms.__getitem__)
        return all_to(roomiest, sum(split), len(split)) if rooms[roomiest] >= sum(split) else None
    if sum(rooms) < sum(split):
        return None
    for _ in range(sum(split) - sum(counts)):
        counts[max(range(len(rooms)), key=lambda rank: rooms[rank] - counts[rank])] += 1
    return tuple(counts)


def all_to(taker: int, samples: int, takers: int) -> Split:
    return tuple(samples * (each == taker) for each in range(takers))

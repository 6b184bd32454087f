"""Which rank holds each expert of a layer, and which borrows one for a pass. Pure, so all ranks decide alike.

Every rank waits at a layer for the one that has most to do there. So each layer is evened out by itself, and only
memory ties the layers together. Work is counted in any unit; a pace is a rank's seconds for one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Owners = tuple[int, ...]
"""The rank of each expert of a layer."""
Loans = dict[tuple[int, int], list[int]]
"""For a rank and another's expert: how many of each rank's choices it serves, from a copy of the weights."""

_LEAST_GAIN = 0.02  # Of a layer's time. A move that gains less only follows noise.
_UNHIDDEN = 0.5  # Of the time that a loan is on the link. So much it costs in copying, and in delaying the tokens.


@dataclass(frozen=True)
class Demand:
    """What each expert of a layer asks of its rank."""

    work: Sequence[float]
    size_bytes: Sequence[int]


def busy_seconds(owners: Owners, work: Sequence[float], paces: Sequence[float]) -> list[float]:
    seconds = [0.0] * len(paces)
    for owner, each in zip(owners, work, strict=True):
        seconds[owner] += each * paces[owner]
    return seconds


def place(layers: Sequence[Demand], paces: Sequence[float], room_bytes: Sequence[float]) -> list[Owners] | None:
    """The heaviest expert first, each to the rank that would finish it soonest. None if they don't fit."""
    room, to_come, placed = list(room_bytes), sum(sum(layer.size_bytes) for layer in layers), []
    for layer in layers:
        # A fast rank that is short of memory gets its part of every layer, not all of the first ones.
        quotas = [each * sum(layer.size_bytes) / (to_come or 1) for each in room]
        to_come -= sum(layer.size_bytes)
        owners, work = [0] * len(layer.work), [0.0] * len(paces)
        for expert in sorted(range(len(owners)), key=lambda e: (-layer.size_bytes[e], -layer.work[e])):
            size = layer.size_bytes[expert]
            if not (fitting := [rank for rank, each in enumerate(room) if each >= size]):
                return None
            owner = min(fitting, key=lambda r: (quotas[r] <= 0, (work[r] + layer.work[expert]) * paces[r]))
            owners[expert] = owner
            work[owner] += layer.work[expert]
            room[owner] -= size
            quotas[owner] -= size
        placed.append(tuple(owners))
    return placed


def improve(owners: Owners, layer: Demand, paces: Sequence[float], free_bytes: Sequence[float]) -> Owners:
    """Relieve the busiest rank, by giving an expert away or swapping it, while that helps. So few experts move."""
    now, free = list(owners), list(free_bytes)
    work, sizes = [*layer.work, 0.0], [*layer.size_bytes, 0]  # The last stands for nothing in return.
    while True:
        seconds = busy_seconds(tuple(now), layer.work, paces)
        busiest = seconds.index(max(seconds))
        offers = [*((rank, -1) for rank in range(len(paces))), *((rank, e) for e, rank in enumerate(now))]
        best, trade = seconds[busiest], None
        for given in (expert for expert, owner in enumerate(now) if owner == busiest):
            for rank, taken in offers:
                shifted = work[given] - work[taken]
                after = max(seconds[busiest] - shifted * paces[busiest], seconds[rank] + shifted * paces[rank])
                after += _LEAST_GAIN * seconds[busiest] * (1 if taken < 0 else 2)
                if rank != busiest and after < best and -free[busiest] <= sizes[given] - sizes[taken] <= free[rank]:
                    best, trade = after, (given, rank, taken)
        if trade is None:
            return tuple(now)
        given, rank, taken = trade
        now[given] = rank
        if taken >= 0:
            now[taken] = busiest
        free[rank] -= sizes[given] - sizes[taken]
        free[busiest] += sizes[given] - sizes[taken]


def lend(
    owners: Owners,
    loads: Sequence[Sequence[int]],
    layer: Demand,
    paces: Sequence[float],
    free_bytes: Sequence[float],
    bytes_per_second: float,
    token_bytes: int = 0,
) -> tuple[Loans, list[float]]:
    """No placement evens out an expert that alone has too much to do. Then others serve a part of its tokens.

    `loads` are each rank's choices of each expert, and the layer's work is that of one choice. Also returns each
    rank's seconds. A borrower can't start before the weights are there, nor end before their gradients are back.
    """
    left = [list(column) for column in zip(*loads, strict=True)]
    totals = [sum(column) * each for column, each in zip(left, layer.work, strict=True)]
    seconds, free, loans = busy_seconds(owners, totals, paces), list(free_bytes), Loans()
    while True:
        busiest = seconds.index(max(seconds))
        best, loan = 0.0, None
        for expert in (expert for expert, owner in enumerate(owners) if owner == busiest):
            work, both_ways = layer.work[expert], 2 * layer.size_bytes[expert]
            # The owner's tokens would make four trips that they are spared now.
            stay = left[expert][busiest] * (4 * token_bytes / bytes_per_second > work * paces[busiest])
            movable, link_seconds = sum(left[expert]) - stay, both_ways / bytes_per_second
            for rank, pace in enumerate(paces):
                start = max(seconds[rank], link_seconds)
                choices = min(movable, math.floor((seconds[busiest] - start) / (work * (paces[busiest] + pace))))
                gain = choices * work * paces[busiest] - _UNHIDDEN * link_seconds - _LEAST_GAIN * seconds[busiest]
                if gain > best and (rank, expert) not in loans and both_ways <= free[rank]:
                    best, loan = gain, (rank, expert, choices, start)
        if loan is None:
            return loans, seconds
        rank, expert, choices, start = loan
        seconds[busiest] -= choices * layer.work[expert] * paces[busiest]
        seconds[rank] = start + choices * layer.work[expert] * paces[rank]
        free[rank] -= 2 * layer.size_bytes[expert]
        taken = loans[rank, expert] = [0] * len(paces)
        for source in sorted(range(len(paces)), key=lambda source: (source != rank, source == busiest)):
            taken[source] = min(left[expert][source], choices - sum(taken))
            left[expert][source] -= taken[source]

"""Who stores how much, and what may be kept gathered: arithmetic on bytes, the same on every rank."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oddfleet.spec.budget import Room
from oddfleet.spec.sharded import Keep
from oddfleet.spec.shares import normalise

_ALIKE = 1.1  # Measured budgets that differ by less are noise, which must not change the pieces from run to run.
_FOR_ACTIVATIONS = 1 / 3  # Of the smallest budget: what every rank keeps free, if the others can take its pieces.


@dataclass(frozen=True)
class Needs:
    """What one replica of a model needs."""

    stored_bytes: int
    """For the parameters, their gradients, their optimizer state and their average."""
    gradient_bytes: int
    unit_bytes: Sequence[int]
    """Of the units that come and go, in order."""
    rest_bytes: int
    buffer_bytes: int
    ranks: int

    def free_bytes(self, room: Room, share: float, keep: Keep) -> float:
        """What is left for activations on a rank that stores this share. Under `forward`, in a step of one pass."""
        working, travelling, others = self._of_units
        messages = share * self.ranks * travelling
        kept = {"none": 0, "forward": max(0, others - share * self.gradient_bytes), "all": others}[keep]
        stored = share * self.stored_bytes if room.host_bytes is None else 0
        kept = others if keep == "forward" and room.host_bytes is not None else kept
        return room.budget_bytes - room.overhead_bytes - self.buffer_bytes - stored - working - messages - kept

    @functools.cached_property
    def _of_units(self) -> tuple[int, int, int]:
        """The most bytes that are in use at once, the most that travel at once, and all but the largest unit."""
        sizes = [0, *self.unit_bytes, 0, 0]
        threes = [sizes[start : start + 3] for start in range(len(sizes) - 2)]
        # A unit and its gradient, beside the one that is arriving and the gradient that is leaving.
        working = 2 * self.rest_bytes + max(before + 2 * unit + after for before, unit, after in threes)
        return working, max(self.rest_bytes, *map(sum, threes)), sum(sizes) - max(sizes)

    def shortfall(self, room: Room, share: float, keep: Keep, reserve_bytes: float = 0) -> float:
        on_host = -math.inf if room.host_bytes is None else share * self.stored_bytes - room.host_bytes
        return max(on_host, reserve_bytes - self.free_bytes(room, share, keep))

    def largest_share(self, room: Room, keep: Keep, reserve_bytes: float) -> float:
        low, high = 0.0, 1.0
        if self.shortfall(room, high, keep, reserve_bytes) <= 0:
            return high
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if self.shortfall(room, middle, keep, reserve_bytes) <= 0 else (low, middle)
        return low


def storage_shares(needs: Needs, rooms: Sequence[Room], keep: Keep, row_bytes: float = 0) -> tuple[float, ...]:
    """In proportion to memory, but no rank gets so much that it has less room for activations than it must."""
    weights = [room.budget_bytes if room.host_bytes is None else room.host_bytes for room in rooms]
    weights = [min(other for other in weights if other * _ALIKE >= weight) or 1 for weight in weights]

    def caps(reserve_bytes: float) -> list[float]:
        largest = {room: needs.largest_share(room, keep, reserve_bytes) for room in set(rooms)}
        return [largest[room] for room in rooms]

    if sum(caps(0)) < 1:
        return normalise(weights)
    low, high = 0.0, max(row_bytes, _FOR_ACTIVATIONS * min(room.budget_bytes for room in rooms))
    for _ in range(20):
        low, high = (middle, high) if sum(caps(middle := (low + high) / 2)) >= 1 else (low, middle)
    most, shares = caps(low), [0.0] * len(rooms)
    left, weight_left = 1.0, sum(weights)
    for rank in sorted(range(len(rooms)), key=lambda rank: most[rank] / weights[rank]):
        shares[rank] = round(min(most[rank], left * weights[rank] / weight_left), 9)
        left, weight_left = max(0, left - shares[rank]), weight_left - weights[rank]
    return normalise(shares)


def deal_rows(tensors: Mapping[str, tuple[int, int]], shares: Sequence[float]) -> dict[str, list[int]]:
    """How many of its rows each rank gets of each tensor, given as its rows and its bytes.

    What rounding gives a rank too much or too little of one tensor is made up for with the next.
    """
    takers = [rank for rank, share in enumerate(shares) if share > 0]
    owed, dealt = [0.0] * len(shares), {}
    for name, (rows, size_bytes) in tensors.items():
        counts = [int(rows * share + 1e-6) for share in shares]
        owed = [
            debt + (rows * share - n) * size_bytes / rows for debt, share, n in zip(owed, shares, counts, strict=True)
        ]
        for _ in range(rows - sum(counts)):
            rank = max(takers, key=owed.__getitem__)
            counts[rank] += 1
            owed[rank] -= size_bytes / rows
        dealt[name] = counts
    return dealt


def best_keep(passes: Mapping[Keep, float], must_not_split: bool) -> Keep:
    """The one that sends least, given the passes that a step would need with each: infinite if it doesn't fit."""
    halves: dict[Keep, float] = {
        "all": 1 + passes["all"],
        "forward": 2 if passes["forward"] == 1 else math.inf,
        "none": 3 * passes["none"],
    }
    allowed = [
        keep for keep in halves if passes[keep] < math.inf and not (must_not_split and passes[keep] > passes["none"])
    ]
    return min(allowed, key=halves.__getitem__, default="none")

"""What costs come to in seconds and bytes, on a fleet and at given shard ratios.

A program is cut at its collectives into stages. A stage takes its slowest rank's computing, plus its collective.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy
from numpy.typing import NDArray

from oddfleet.layouts.spmd.search.placement import Ratios, Units
from oddfleet.layouts.spmd.search.problem import Cost, Load, Transfer
from oddfleet.spec.fleet import Collective
from oddfleet.spec.shares import split_rows

Vector = NDArray[numpy.float64]

EXPOSED = 0.25
"""The part of the gradients' sum that backward never hides: the last bucket, and the copying."""
_ADJOINT = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


@dataclass(frozen=True)
class Figures:
    """What the search knows of a fleet."""

    flops_per_second: tuple[float, ...]
    memory_bytes: tuple[float, ...]
    collectives: Mapping[str, Collective]
    padding: Literal["auto", "padded", "exact"] = "auto"
    hidden_seconds: float = 0.0
    """How much of the gradients' sum can overlap backward."""

    def line(self, transfer: Transfer, padded: bool) -> tuple[float, float]:
        """The a and b of its seconds, a + b × the largest shard's fraction."""
        ranks, fixed, slope = len(self.flops_per_second), 0.0, 0.0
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
            fixed, slope = fixed + collective.latency_seconds + a * seconds, slope + b * seconds
        return fixed, slope

    def summing_seconds(self, size_bytes: float) -> float:
        return size_bytes / self.collectives["all_reduce"].bytes_per_second if len(self.flops_per_second) > 1 else 0.0


class Prices:
    def __init__(self, figures: Figures, ratios: Ratios) -> None:
        self.figures, self.ratios = figures, ratios
        self._speeds = numpy.array(figures.flops_per_second, dtype=float)
        self._fractions: dict[Units | None, Vector] = {None: numpy.ones(len(self._speeds))}

    def counts(self, units: Units) -> tuple[int, ...]:
        return split_rows(units.number, self.ratios[units.axis])

    def fractions(self, units: Units | None) -> Vector:
        if units is not None and units not in self._fractions:
            self._fractions[units] = numpy.array(self.counts(units)) / units.number
        return self._fractions[units]

    def by_rank(self, loads: Iterable[Load]) -> Vector:
        return sum((load.amount * self.fractions(load.units) for load in loads), numpy.zeros(len(self._speeds)))

    def padded(self, transfer: Transfer) -> bool:
        if self.figures.padding != "auto":
            return self.figures.padding == "padded"
        return self._transfer_seconds(transfer, True) < self._transfer_seconds(transfer, False)

    def transfer_seconds(self, transfer: Transfer) -> float:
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

    def _transfer_seconds(self, transfer: Transfer, padded: bool) -> float:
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

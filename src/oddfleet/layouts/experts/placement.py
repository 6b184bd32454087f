"""Where the experts sit, and when they move. A pure function of what the ranks report, so all decide alike.

Every so many steps it looks for better seats for the mean load since the last look. What they would have saved adds
up from look to look, and the experts move once that exceeds the time of the move. So a load that flickers moves none.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oddfleet.config.errors import Error
from oddfleet.config.options import Experts
from oddfleet.config.units import format_bytes
from oddfleet.layouts.rebalancing import PaceWindow, pays_off

# Which rank holds each expert of a layer, and which borrows one for a pass. Pure, so all ranks decide alike.
#
# Every rank waits at a layer for the one that has most to do there. So each layer is evened out by itself, and only
# memory ties the layers together. Work is counted in any unit; a pace is a rank's seconds for one.

Owners = tuple[int, ...]
"""The rank of each expert of a layer."""
ExpertLoans = dict[tuple[int, int], list[int]]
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
    room = list(room_bytes)
    to_come = sum(sum(layer.size_bytes) for layer in layers)
    placed = []
    for layer in layers:
        # A fast rank that is short of memory gets its part of every layer, not all of the first ones.
        quotas = [each * sum(layer.size_bytes) / (to_come or 1) for each in room]
        to_come -= sum(layer.size_bytes)
        owners = [0] * len(layer.work)
        work = [0.0] * len(paces)
        for expert in sorted(range(len(owners)), key=lambda e: (-layer.size_bytes[e], -layer.work[e])):
            size = layer.size_bytes[expert]
            fitting = [rank for rank, each in enumerate(room) if each >= size]
            if not fitting:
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
    now = list(owners)
    free = list(free_bytes)
    work, sizes = [*layer.work, 0.0], [*layer.size_bytes, 0]  # The last stands for nothing in return.
    while True:
        seconds = busy_seconds(tuple(now), layer.work, paces)
        busiest = seconds.index(max(seconds))
        offers = [*((rank, -1) for rank in range(len(paces))), *((rank, e) for e, rank in enumerate(now))]
        best = seconds[busiest]
        trade = None
        for given in (expert for expert, owner in enumerate(now) if owner == busiest):
            for rank, taken in offers:
                shifted = work[given] - work[taken]
                after = max(seconds[busiest] - shifted * paces[busiest], seconds[rank] + shifted * paces[rank])
                after += _LEAST_GAIN * seconds[busiest] * (1 if taken < 0 else 2)
                if rank != busiest and after < best and -free[busiest] <= sizes[given] - sizes[taken] <= free[rank]:
                    best = after
                    trade = (given, rank, taken)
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
) -> tuple[ExpertLoans, list[float]]:
    """No placement evens out an expert that alone has too much to do. Then others serve a part of its tokens.

    `loads` are each rank's choices of each expert, and the layer's work is that of one choice. Also returns each
    rank's seconds. A borrower can't start before the weights are there, nor end before their gradients are back.
    """
    left = [list(column) for column in zip(*loads, strict=True)]
    totals = [sum(column) * each for column, each in zip(left, layer.work, strict=True)]
    seconds = busy_seconds(owners, totals, paces)
    free = list(free_bytes)
    loans = ExpertLoans()
    while True:
        busiest = seconds.index(max(seconds))
        best = 0.0
        loan = None
        for expert in (expert for expert, owner in enumerate(owners) if owner == busiest):
            work = layer.work[expert]
            both_ways = 2 * layer.size_bytes[expert]
            # The owner's tokens would make four trips that they are spared now.
            stay = left[expert][busiest] * (4 * token_bytes / bytes_per_second > work * paces[busiest])
            movable = sum(left[expert]) - stay
            link_seconds = both_ways / bytes_per_second
            for rank, pace in enumerate(paces):
                start = max(seconds[rank], link_seconds)
                choices = min(movable, math.floor((seconds[busiest] - start) / (work * (paces[busiest] + pace))))
                gain = choices * work * paces[busiest] - _UNHIDDEN * link_seconds - _LEAST_GAIN * seconds[busiest]
                if gain > best and (rank, expert) not in loans and both_ways <= free[rank]:
                    best = gain
                    loan = (rank, expert, choices, start)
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


_UPDATE_TOKENS = 48  # The optimizer's step for an expert takes about as long as so many tokens do.
_CLEAR_GAIN = 0.08
_RECENT_STEPS = 5
_LEAST_WORK = 0.02  # Of all ranks' work. Less says nothing of a rank's pace.
_FOR_WEIGHTS = 0.7  # Of a rank's memory, if that is enough. The rest is for activations.
_LEAST_SPEED = 1e-9


@dataclass(frozen=True)
class ExpertCosts:
    """Of each expert of a layer."""

    work: Sequence[int]
    """Of one token."""
    weight_bytes: Sequence[int]
    state_bytes: Sequence[int]
    """With its gradient and the optimizer's state."""


class ExpertPlacement:
    """Ranks are those of one replica. With `measured` false, the speeds stay as given, and no timing has a say."""

    def __init__(
        self,
        options: Experts,
        layers: Sequence[ExpertCosts],
        speeds: Sequence[float],
        budgets: Sequence[int],
        dense_bytes: int,
        bytes_per_second: float,
        measured: bool,
    ) -> None:
        self.bytes_per_second = bytes_per_second
        self._options = options
        self._layers = layers
        self._measured = measured
        self._first_paces = [1 / max(speed / max(speeds), _LEAST_SPEED) for speed in speeds]
        self._paces: list[float] | None = None  # In seconds, once they are measured.
        self._latest_paces: list[float] | None = None  # A loan is for one pass, so it follows them at once.
        self._timings = PaceWindow(_RECENT_STEPS)
        self._steps = self._last_look = 0
        self._loads = [[0] * len(layer.work) for layer in layers]
        self._steps_with_gain = [0] * len(layers)
        evenly = [Demand(layer.work, layer.state_bytes) for layer in layers]
        for part in (_FOR_WEIGHTS, 1):
            self._room_bytes = [part * budget - dense_bytes for budget in budgets]
            owners = place(evenly, self._first_paces, self._room_bytes)
            if owners is not None and min(self._room_bytes) >= 0:
                break
        else:
            raise Error(
                f"The model doesn't fit: with gradients and optimizer state, every rank needs "
                f"{format_bytes(dense_bytes)} for the dense part, the experts need "
                f"{format_bytes(sum(sum(layer.state_bytes) for layer in layers))} in all, and the ranks have "
                f"{', '.join(map(format_bytes, budgets))}. Add ranks, use fewer replicas, or use layout='sharded'."
            )
        self.owners: list[Owners] = owners
        self._free_bytes = self._count_free_bytes()

    def loans(self, index: int, loads: Sequence[Sequence[int]], token_bytes: int) -> ExpertLoans:
        return self._lend(index, self.owners[index], loads, self._latest_paces or self._first_paces, token_bytes)[0]

    def time(self, efforts: Sequence[Mapping[str, Any]], rows: Sequence[float]) -> None:
        """Take in a step's work and seconds in experts, and each rank's seconds for a row of the dense rest."""
        least = _LEAST_WORK * sum(effort["work"] for effort in efforts)
        self._timings.add([each["seconds"] / each["work"] if each["work"] > least else None for each in efforts])
        paces = self._timings.typical(statistics.median_low)
        if not self._measured or not any(paces):
            return
        # A rank that served next to nothing is judged by its dense work, or else as it was at first.
        witness, pace = next((rank, pace) for rank, pace in enumerate(paces) if pace)
        guesses = [
            row / rows[witness] if row and rows[witness] else first / self._first_paces[witness]
            for row, first in zip(rows, self._first_paces, strict=True)
        ]
        self._paces = [own or guess * pace for own, guess in zip(paces, guesses, strict=True)]
        self._latest_paces = [latest or usual for latest, usual in zip(self._timings.latest, self._paces, strict=True)]

    def revise(self, loads: Sequence[Sequence[Sequence[int]]], replicas: int) -> list[int]:
        """Take in a step's loads from each rank of the fleet. Returns the layers whose experts are to move now."""
        every = self._options.rebalance
        if not every:
            return []
        self._steps += 1
        self._loads = [
            [sum(each) for each in zip(*layer, strict=True)] for layer in zip(self._loads, *loads, strict=True)
        ]
        settling = self._steps < every and self._steps.bit_count() == 1  # A new router changes its mind fast.
        if self._steps % every and not settling:
            return []
        steps = self._steps - self._last_look
        self._last_look = self._steps
        moved = []
        for index, totals in enumerate(self._loads):
            if owners := self._better(index, [total / steps / replicas for total in totals], steps):
                self.owners[index] = owners
                self._steps_with_gain[index] = 0
                self._free_bytes = self._count_free_bytes()
                moved.append(index)
        self._loads = [[0] * len(totals) for totals in self._loads]
        return moved

    def state_dict(self) -> dict[str, Any]:
        return {
            "owners": [list(owners) for owners in self.owners],
            "steps": [self._steps, self._last_look],
            "loads": self._loads,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Unless those seats no longer fit the model or the memory."""
        before = self.owners
        owners = [tuple(each) for each in state.get("owners", ())]
        if list(map(len, owners)) == list(map(len, before)):
            self.owners = owners
            if min(self._count_free_bytes()) < 0:
                self.owners = before
            (self._steps, self._last_look) = state["steps"]
            self._loads = state["loads"]
            self._free_bytes = self._count_free_bytes()

    def _better(self, index: int, loads: list[float], steps: int) -> Owners | None:
        layer = self._layers[index]
        now = self.owners[index]
        work = [(load + _UPDATE_TOKENS) * each for load, each in zip(loads, layer.work, strict=True)]
        new = improve(now, Demand(work, layer.state_bytes), self._paces or self._first_paces, self._free_bytes)
        before, after = (self._seconds(index, owners, loads) for owners in (now, new))
        is_better = pays_off(before, after, 0, 1, _CLEAR_GAIN)
        self._steps_with_gain[index] = self._steps_with_gain[index] + steps if is_better else 0
        if not is_better or not self._measured:
            return new if is_better else None
        moving_bytes = sum(size for size, old, owner in zip(layer.state_bytes, now, new, strict=True) if old != owner)
        moves = pays_off(before, after, moving_bytes / self.bytes_per_second, self._steps_with_gain[index], _CLEAR_GAIN)
        return new if moves and self._paces else None

    def _seconds(self, index: int, owners: Owners, loads: list[float]) -> float:
        """Of a step in this layer, with the loans that it would get if rows go by speed."""
        layer = self._layers[index]
        paces = self._paces or self._first_paces
        speed = sum(1 / pace for pace in paces)
        by_rank = [[round(load / pace / speed) for load in loads] for pace in paces]
        _, serving = self._lend(index, owners, by_rank, paces, 0)
        updating = busy_seconds(owners, [_UPDATE_TOKENS * each for each in layer.work], paces)
        return max(map(math.fsum, zip(serving, updating, strict=True)))

    def _lend(
        self, index: int, owners: Owners, loads: Sequence[Sequence[int]], paces: Sequence[float], token_bytes: int
    ) -> tuple[ExpertLoans, list[float]]:
        allowed = self._paces is not None if self._options.lend is None else self._options.lend
        # Backward needs the loans of all layers at once.
        free_bytes = [each / len(self._layers) if allowed else -1 for each in self._free_bytes]
        layer = self._layers[index]
        rate = math.inf if self._options.lend else self.bytes_per_second
        demand = Demand(layer.work, layer.weight_bytes)
        return lend(owners, loads, demand, paces, free_bytes, rate, token_bytes)

    def _count_free_bytes(self) -> list[float]:
        free = list(self._room_bytes)
        for owners, layer in zip(self.owners, self._layers, strict=True):
            for owner, size in zip(owners, layer.state_bytes, strict=True):
                free[owner] -= size
        return free

"""Where the experts sit, and when they move. A pure function of what the ranks report, so all decide alike.

Every so many steps it looks for better seats for the mean load since the last look. What they would have saved adds
up from look to look, and the experts move once that exceeds the time of the move. So a load that flickers moves none.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oddfleet.spec.balance import PaceWindow, pays_off
from oddfleet.spec.errors import Error
from oddfleet.spec.experts import Experts
from oddfleet.spec.placement import Demand, Loans, Owners, busy_seconds, improve, lend, place
from oddfleet.spec.text import format_bytes

_UPDATE_TOKENS = 48  # The optimizer's step for an expert takes about as long as so many tokens do.
_CLEAR_GAIN = 0.08
_RECENT_STEPS = 5
_LEAST_WORK = 0.02  # Of all ranks' work. Less says nothing of a rank's pace.
_FOR_WEIGHTS = 0.7  # Of a rank's memory, if that is enough. The rest is for activations.
_LEAST_SPEED = 1e-9


@dataclass(frozen=True)
class Costs:
    """Of each expert of a layer."""

    work: Sequence[int]
    """Of one token."""
    weight_bytes: Sequence[int]
    state_bytes: Sequence[int]
    """With its gradient and the optimizer's state."""


class Seating:
    """Ranks are those of one replica. With `measured` false, the speeds stay as given, and no timing has a say."""

    def __init__(
        self,
        options: Experts,
        layers: Sequence[Costs],
        speeds: Sequence[float],
        budgets: Sequence[int],
        dense_bytes: int,
        bytes_per_second: float,
        measured: bool,
    ) -> None:
        self.bytes_per_second = bytes_per_second
        self._options, self._layers, self._measured = options, layers, measured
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

    def loans(self, index: int, loads: Sequence[Sequence[int]], token_bytes: int) -> Loans:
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
        if not (every := self._options.rebalance):
            return []
        self._steps += 1
        self._loads = [
            [sum(each) for each in zip(*layer, strict=True)] for layer in zip(self._loads, *loads, strict=True)
        ]
        settling = self._steps < every and self._steps.bit_count() == 1  # A new router changes its mind fast.
        if self._steps % every and not settling:
            return []
        steps, self._last_look, moved = self._steps - self._last_look, self._steps, []
        for index, totals in enumerate(self._loads):
            if owners := self._better(index, [total / steps / replicas for total in totals], steps):
                self.owners[index], self._steps_with_gain[index] = owners, 0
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
        before, owners = self.owners, [tuple(each) for each in state.get("owners", ())]
        if list(map(len, owners)) == list(map(len, before)):
            self.owners = owners
            if min(self._count_free_bytes()) < 0:
                self.owners = before
            (self._steps, self._last_look), self._loads = state["steps"], state["loads"]
            self._free_bytes = self._count_free_bytes()

    def _better(self, index: int, loads: list[float], steps: int) -> Owners | None:
        layer, now = self._layers[index], self.owners[index]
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
        layer, paces = self._layers[index], self._paces or self._first_paces
        speed = sum(1 / pace for pace in paces)
        by_rank = [[round(load / pace / speed) for load in loads] for pace in paces]
        _, serving = self._lend(index, owners, by_rank, paces, 0)
        updating = busy_seconds(owners, [_UPDATE_TOKENS * each for each in layer.work], paces)
        return max(map(math.fsum, zip(serving, updating, strict=True)))

    def _lend(
        self, index: int, owners: Owners, loads: Sequence[Sequence[int]], paces: Sequence[float], token_bytes: int
    ) -> tuple[Loans, list[float]]:
        allowed = self._paces is not None if self._options.lend is None else self._options.lend
        # Backward needs the loans of all layers at once.
        free_bytes = [each / len(self._layers) if allowed else -1 for each in self._free_bytes]
        layer, rate = self._layers[index], math.inf if self._options.lend else self.bytes_per_second
        demand = Demand(layer.work, layer.weight_bytes)
        return lend(owners, loads, demand, paces, free_bytes, rate, token_bytes)

    def _count_free_bytes(self) -> list[float]:
        free = list(self._room_bytes)
        for owners, layer in zip(self.owners, self._layers, strict=True):
            for owner, size in zip(owners, layer.state_bytes, strict=True):
                free[owner] -= size
        return free

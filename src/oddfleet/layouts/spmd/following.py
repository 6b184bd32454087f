"""The ratio of rows follows the ranks' measured times, since changing it moves no weight. So does the forecast."""

import itertools
from collections.abc import Sequence
from typing import Any

from oddfleet.layouts.spmd.program import Program
from oddfleet.spec.balance import Balance, PaceWindow
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally

_STEPS = 5


class Following:
    def __init__(self, ranks: int, start: tuple[float, ...] | None = None) -> None:
        """Without a start, the planned ratio stays."""
        self._balance = Balance(ranks, None) if start and ranks > 1 else None
        if self._balance and start:
            self._balance.shares = start
        self._ranks = ranks
        self._speeds = PaceWindow(_STEPS)

    def speeds(self, program: Program) -> tuple[float, ...]:
        """The FLOP/s that each rank has lately reached on the model, or else those that the search was given."""
        given = program.prices.figures.flops_per_second
        return tuple(seen or speed for seen, speed in itertools.zip_longest(self._speeds.typical(), given))

    def split(self, rows: int) -> Split | None:
        return self._balance.split(rows) if self._balance else None

    def note(self, program: Program | None, own_rows: int, own_flops: float) -> dict[str, Any]:
        """For this rank's tally."""
        if not (program and own_flops):
            return {}
        all_flops, by_rows = program.own_flops
        part = by_rows / (all_flops or 1)
        return {"flops": own_flops, "rows": own_rows if part else 0, "part": part, "talks": program.talks}

    def observe(self, tallies: Sequence[Tally]) -> None:
        """Of the replica's ranks."""
        if len(tallies) != self._ranks:
            return
        self._speeds.add([t.loads["flops"] / t.busy_seconds if t.loads and t.busy_seconds else None for t in tallies])
        if self._balance and any(tally.loads.get("rows") for tally in tallies):
            self._balance.observe([_of_rows(tally) for tally in tallies])


def _of_rows(tally: Tally) -> Tally:
    """Other work counts against a rank's rows only if no collective lies between the two."""
    seconds = tally.busy_seconds * tally.loads.get("part", 0)
    lead_seconds = tally.lead_seconds
    if lead_seconds is not None:
        lead_seconds = 0 if tally.loads.get("talks", True) else lead_seconds + tally.busy_seconds - seconds
    return Tally(tally.loads.get("rows", 0), growth=tally.growth, busy_seconds=seconds, lead_seconds=lead_seconds)

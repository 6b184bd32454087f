"""The ratio of rows follows the ranks' measured times, since changing it moves no weight."""

from collections.abc import Sequence
from typing import Any

from oddfleet.layouts.spmd.program import Program
from oddfleet.spec.balance import Balance
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally


class Following:
    def __init__(self, ranks: int, start: tuple[float, ...] | None = None) -> None:
        """Without a start, the planned ratio stays."""
        self._ranks, self._balance = ranks, Balance(ranks, None) if start and ranks > 1 else None
        if self._balance and start:
            self._balance.shares = start

    def split(self, rows: int) -> Split | None:
        return self._balance.split(rows) if self._balance else None

    def note(self, program: Program | None, own_rows: int) -> dict[str, Any]:
        """For this rank's tally."""
        if not (self._balance and program and program.part_by_rows):
            return {}
        return {"rows": own_rows, "part": program.part_by_rows, "talks": program.talks}

    def observe(self, tallies: Sequence[Tally]) -> None:
        """Of the replica's ranks."""
        if self._balance and len(tallies) == self._ranks and any(tally.loads.get("rows") for tally in tallies):
            self._balance.observe([_of_rows(tally) for tally in tallies])


def _of_rows(tally: Tally) -> Tally:
    """Other work counts against a rank's rows only if no collective lies between the two."""
    seconds = tally.busy_seconds * tally.loads.get("part", 0)
    lead_seconds = tally.lead_seconds
    if lead_seconds is not None:
        lead_seconds = 0 if tally.loads.get("talks", True) else lead_seconds + tally.busy_seconds - seconds
    return Tally(tally.loads.get("rows", 0), growth=tally.growth, busy_seconds=seconds, lead_seconds=lead_seconds)

"""What a trainer records of itself, if it has a run folder."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.report.ledger import Account, Ledger
from oddfleet.report.run import METRICS, REPORT, Run
from oddfleet.report.run_folder import RunFolder
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.plan import Plan
from oddfleet.spec.results import Evaluation, StepResult
from oddfleet.spec.shares import Split
from oddfleet.spec.stored import write_whole
from oddfleet.spec.tally import Tally

_SUMMARY_STEPS = 100
_OWN_KEYS = {
    *("step", "rows", "between_seconds", "start", "predicted_seconds", "shares", "ranks"),
    *StepResult.__annotations__,
}


class Recorder:
    """Every rank makes every call, and the main rank writes."""

    def __init__(
        self, group: Group, run_dir: str | os.PathLike[str] | None, fleet: Callable[[], Fleet], sync: str = ""
    ) -> None:
        self._fleet, self._sync, self._ranks = fleet, sync, group.size
        self._account, self._ledger = Account(group.device), Ledger(group.size)
        self._plan: Plan | None = None
        """As it stood before the present step."""
        self._shares: tuple[float, ...] = ()
        self._folder = RunFolder(Path(run_dir)) if run_dir is not None and group.rank == 0 else None
        self._wanted = group.exchange("the run folder", run_dir is not None)[0]
        self._open = self._probed = False
        self._finish: Callable[[], object] | None = None

    def begin(self, run_id: str, steps: int) -> None:
        """Before anything that may be recorded, so that a folder of another run stops it before any update."""
        if self._open or not self._wanted:
            return
        if self._folder:
            self._folder.open(run_id, steps)
            # Now, since matplotlib takes a while to import, and may need a thread for that, which an exit refuses.
            from oddfleet.report.page.document import draw_report

            # Also when the trainer is dropped, or the process ends, without `close`.
            self._finish = self._finish or weakref.finalize(self, _finish, self._folder, draw_report, os.getpid())
        if not self._probed:
            fleet = self._fleet()
            if self._folder:
                self._folder.write_fleet(fleet)
        self._open = self._probed = True

    def rewind(self) -> None:
        """After a load, which may have gone back in time or to another run."""
        self._open, self._plan, self._shares = False, None, ()

    @property
    def totals(self) -> Sequence[int]:
        """For this rank's next tally."""
        return self._account.totals if self._wanted else ()

    def observe(self, tallies: Sequence[Tally]) -> None:
        """All ranks' tallies of some step."""
        if self._folder:
            self._ledger.observe(tallies)

    def step(self, step: int, result: StepResult, split: Split, plan: Callable[[], Plan]) -> None:
        between = self._account.add(result) if self._wanted else 0
        if self._folder:
            figures, latest = {name: value for name, value in vars(result).items() if name != "carry"}, plan()
            line = {"step": step, **figures, "rows": split, "between_seconds": round(between, 6)}
            self._folder.add_line(line | self._news(latest, split))
            self._folder.write_plan(latest)
            if step % _SUMMARY_STEPS == 1:
                self._folder.write_timings()

    def evaluation(self, step: int, result: Evaluation, weights: str | None) -> None:
        if self._folder:
            prefix = f"eval_{weights}" if weights else "eval"
            self._folder.add_to_step(step, {f"{prefix}_{name}": value for name, value in vars(result).items()})
            self._folder.write_timings()

    def log(self, step: int, figures: Mapping[str, Any]) -> None:
        """Before the first step there is no line to add them to."""
        if not isinstance(figures, Mapping):
            raise Error(f"log takes a dict of figures, not a {type(figures).__name__}.")
        numbers = {}
        for name, value in figures.items():
            if not isinstance(name, str) or name in _OWN_KEYS:
                raise Error(f"A step's record can't take a figure named {name!r}. Choose another name.")
            try:
                numbers[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise Error(f"The figure {name} is a {type(value).__name__}. Give log one number for each.") from None
        if self._folder and self._open:
            self._folder.add_to_step(step, numbers)

    def close(self) -> None:
        if self._finish:
            self._finish()

    def _news(self, latest: Plan, split: Split) -> dict[str, Any]:
        """What only some lines hold."""
        before, self._plan = self._plan, latest
        news: dict[str, Any] = {}
        if before is None:
            news["start"] = {"layout": latest.layout, "sync": self._sync, "ranks": self._ranks}
        elif before.predicted_seconds:
            news["predicted_seconds"] = round(before.predicted_seconds, 6)
        # Where rows go to whole replicas, they don't show each rank's part of the work.
        if len(split) < self._ranks and (shares := (before or latest).shares) != self._shares:
            self._shares, news["shares"] = shares, [round(share, 4) for share in shares]
        if entry := self._ledger.entry():
            news["ranks"] = entry
        return news


def _finish(folder: RunFolder, draw_report: Callable[[Sequence[Run]], str], process: int) -> None:
    """It never raises, since that would fail a run that has trained well, or hide the error of one that hasn't."""
    try:
        if os.getpid() == process and (folder.path / METRICS).exists():  # Not in a fork, such as a loader's worker.
            write_whole(folder.path / REPORT, draw_report([folder.finish()]))
    except Exception as error:
        with contextlib.suppress(OSError):  # It may go to the same full disk.
            print(f"oddfleet could not write {folder.path / REPORT}: {error}. Try `oddfleet report`.", file=sys.stderr)

"""What a trainer records of itself, if it has a run folder."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from oddfleet.comm.group import Group
from oddfleet.report.run_folder import RunFolder
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.plan import Plan
from oddfleet.spec.results import Evaluation, StepResult
from oddfleet.spec.shares import Split

_SUMMARY_STEPS = 100


class Recorder:
    """Every rank makes every call, and the main rank writes."""

    def __init__(self, group: Group, run_dir: str | os.PathLike[str] | None, fleet: Callable[[], Fleet]) -> None:
        self._fleet = fleet
        self._folder = RunFolder(Path(run_dir)) if run_dir is not None and group.rank == 0 else None
        self._wanted = group.exchange("the run folder", run_dir is not None)[0]
        self._open = self._probed = False

    def begin(self, run_id: str, steps: int) -> None:
        """Before anything that may be recorded, so that a folder of another run stops it before any update."""
        if self._open or not self._wanted:
            return
        if self._folder:
            self._folder.open(run_id, steps)
        if not self._probed:
            fleet = self._fleet()
            if self._folder:
                self._folder.write_fleet(fleet)
        self._open = self._probed = True

    def rewind(self) -> None:
        """After a load, which may have gone back in time or to another run."""
        self._open = False

    def step(self, step: int, result: StepResult, split: Split, plan: Callable[[], Plan]) -> None:
        if self._folder:
            figures = {name: value for name, value in vars(result).items() if name != "carry"}
            self._folder.add_line({"step": step, **figures, "rows": split})
            self._folder.write_plan(plan())
            if step % _SUMMARY_STEPS == 1:
                self._folder.write_timings()

    def evaluation(self, step: int, result: Evaluation, weights: str | None) -> None:
        if self._folder:
            prefix = f"eval_{weights}" if weights else "eval"
            self._folder.add_to_step(step, {f"{prefix}_{name}": value for name, value in vars(result).items()})
            self._folder.write_timings()

    def close(self) -> None:
        if self._folder:
            with contextlib.suppress(OSError):  # It may have been removed, and closing must not hide another error.
                self._folder.write_timings()

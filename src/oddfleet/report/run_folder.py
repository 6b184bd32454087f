"""A run folder: `run.json`, `fleet.json`, `plan.json`, `timings.json`, and a line a step in `metrics.jsonl`."""

import json
import math
from pathlib import Path
from typing import Any

from oddfleet.report.history import History
from oddfleet.report.run import METRICS, Identity, Run, name_of, read_run, read_settings
from oddfleet.report.timings import Timings
from oddfleet.spec import stored
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.plan import Plan, plan_to_json


class RunFolder:
    """The main rank's. Nothing is written until `open`, by when a checkpoint may have said which run this is."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # The user may change the directory before the run ends.
        self._name, self._metrics = str(path), self.path / METRICS
        self._last: dict[str, Any] | None = None
        self._last_offset = self._end = 0
        self._has_later_lines = False
        self._plan: Plan | None = None
        self._fleet: Fleet | None = None
        self._timings, self._history = Timings(), History()
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"The run folder {path} can't be made: {error.strerror}. Choose another.") from None

    def open(self, run_id: str, steps: int) -> None:
        """Take a new folder, or go on in this run's own. Lines that follow `steps` stay until a new step is taken."""
        owner = self.path / "run.json"
        if not owner.exists() and not self._metrics.exists():
            with owner.open("x") as file:
                file.write(stored.to_json(Identity(run_id), "run", 1))
        elif not owner.exists() or stored.from_json(Identity, owner.read_bytes(), "run", 1, str(owner)).id != run_id:
            raise Error(
                f"{self._name} holds another run. Choose a new folder, or load one of that run's checkpoints before "
                "the first step, to continue it."
            )
        self._last, self._last_offset, self._end = None, 0, 0
        self._timings, self._history = Timings(), History()
        self._metrics.touch()
        with self._metrics.open("rb") as file:
            for line in file:
                if (record := _parsed(line)) is None or record["step"] > steps:
                    break
                self._last, self._last_offset, self._end = record, self._end, self._end + len(line)
                self._timings.add(record)
                self._history.add(record)
        self._has_later_lines = self._metrics.stat().st_size > self._end

    def write_fleet(self, fleet: Fleet) -> None:
        stored.write_whole(self.path / "fleet.json", fleet.to_json())
        self._fleet = fleet

    def write_plan(self, plan: Plan) -> None:
        """Unless only its prediction has moved, which that does in every step."""
        if self._plan is None or _choices(plan) != _choices(self._plan):
            stored.write_whole(self.path / "plan.json", plan_to_json(plan))
            self._plan = plan

    def write_timings(self) -> None:
        if self._timings.phases and not self._has_later_lines:
            stored.write_whole(self.path / "timings.json", self._timings.to_json())

    def add_line(self, record: dict[str, Any]) -> None:
        if self._has_later_lines and self._last is not None:
            self._write_last()  # With what was added to it meanwhile.
        self._has_later_lines = False
        self._timings.add(record)
        self._history.add(record)
        self._last, self._last_offset = record, self._end
        self._write_last()

    def add_to_step(self, step: int, fields: dict[str, Any]) -> None:
        if self._last is None or self._last["step"] != step:
            self._last, self._last_offset = {"step": step}, self._end
        self._last |= fields
        self._history.add({"step": step, **fields})
        if not self._has_later_lines:
            self._write_last()

    def finish(self) -> Run:
        """The run from memory, unless the files say more: after a load went back, or if another trainer has gone on."""
        if self._plan is None or self._has_later_lines or self._metrics.stat().st_size != self._end:
            return read_run(self.path)
        self.write_timings()
        return Run(name_of(self.path), self._history, self._plan, self._fleet, read_settings(self.path))

    def _write_last(self) -> None:
        with self._metrics.open("r+b") as file:
            file.seek(self._last_offset)
            file.write(json.dumps(_strict(self._last)).encode() + b"\n")
            self._end = file.truncate()


replace_file = stored.write_whole


def _choices(plan: Plan) -> tuple[object, ...]:
    return plan.layout, plan.options, plan.shares, plan.details, plan.notes, plan.alternatives, bool(plan.decisions)


def _parsed(line: bytes) -> dict[str, Any] | None:
    """None for a line that a kill cut short."""
    try:
        return dict(json.loads(line)) if line.endswith(b"\n") else None
    except ValueError:
        return None


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

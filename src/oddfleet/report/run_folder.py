"""A run folder: `run.json`, `fleet.json`, `plan.json`, `timings.json`, and a line a step in `metrics.jsonl`."""

import json
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oddfleet.config import stored
from oddfleet.config.errors import Error
from oddfleet.config.fleet import Fleet
from oddfleet.config.plan import Plan, plan_to_json
from oddfleet.report.history import RunHistory
from oddfleet.report.run import METRICS, RecordedRun, name_of, read_run, read_settings
from oddfleet.system.disk import Log, claim_run_folder


@dataclass
class Timings:
    """The time that steps spend in each phase: its mean, deviation and count over a run."""

    phases: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, line: Mapping[str, Any]) -> None:
        """From a line of `metrics.jsonl`, by Welford's update."""
        for name, seconds in {"step_seconds": line.get("seconds"), **line.get("diagnostics", {})}.items():
            if name.endswith("_seconds") and seconds is not None:
                old = self.phases.get(name, {"mean": 0.0, "deviation": 0.0, "count": 0})
                count = old["count"] + 1
                mean = old["mean"] + (seconds - old["mean"]) / count
                squares = old["deviation"] ** 2 * old["count"] + (seconds - old["mean"]) * (seconds - mean)
                self.phases[name] = {"mean": mean, "deviation": math.sqrt(max(squares, 0) / count), "count": count}

    def to_json(self) -> str:
        return stored.to_json(self, "timings", 1)


_MOST_UNWRITTEN = 1000


class RunFolder:
    """The main rank's. Nothing is written until `open`, by when a checkpoint may have said which run this is."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # The user may change the directory before the run ends.
        self._metrics = self.path / METRICS
        self._log = Log(path)
        self._last: dict[str, Any] | None = None
        self._last_offset = self._end = 0
        self._unwritten: deque[bytes] = deque(maxlen=_MOST_UNWRITTEN)
        """Lines before the last for which there was no room. They belong at `_last_offset`."""
        self._is_last_written = True
        self._has_later_lines = False
        self._plan: Plan | None = None
        self._fleet: Fleet | None = None
        self._timings = Timings()
        self._history = RunHistory()
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"The run folder {path} can't be made: {error.strerror}. Choose another.") from None

    def open(self, run_id: str, steps: int) -> None:
        """Take a new folder, or go on in this run's own. Lines that follow `steps` stay until a new step is taken."""
        claim_run_folder(self.path, run_id)
        self._last = None
        self._last_offset = 0
        self._end = 0
        self._unwritten.clear()
        self._is_last_written = True
        self._timings = Timings()
        self._history = RunHistory()
        self._metrics.touch()
        with self._metrics.open("rb") as file:
            for line in file:
                record = _parsed(line)
                if record is None or record["step"] > steps:
                    break
                self._last = record
                self._last_offset = self._end
                self._end = self._end + len(line)
                self._timings.add(record)
                self._history.add(record)
        self._has_later_lines = self._metrics.stat().st_size > self._end

    def write_fleet(self, fleet: Fleet) -> None:
        self._write("fleet.json", fleet.to_json())
        self._fleet = fleet

    def write_plan(self, plan: Plan) -> None:
        """Unless only its prediction has moved, which that does in every step."""
        if self._plan is None or _choices(plan) != _choices(self._plan):
            self._write("plan.json", plan_to_json(plan))
            self._plan = plan

    def write_timings(self) -> None:
        if self._timings.phases and not self._has_later_lines:
            self._write("timings.json", self._timings.to_json())

    def add_line(self, record: dict[str, Any]) -> None:
        if self._has_later_lines and self._last is not None:
            self._write_last()  # With what was added to it meanwhile.
        self._has_later_lines = False
        self._timings.add(record)
        self._history.add(record)
        self._begin_line(record)
        self._write_last()

    def add_to_step(self, step: int, fields: dict[str, Any]) -> None:
        if self._last is None or self._last["step"] != step:
            self._begin_line({"step": step})
        assert self._last is not None
        self._last |= fields
        self._history.add({"step": step, **fields})
        if not self._has_later_lines:
            self._write_last()

    def finish(self) -> RecordedRun:
        """The run from memory, unless the files say more: after a load went back, or if another trainer has gone on."""
        if self._plan is None or self._has_later_lines or self._metrics.stat().st_size != self._end:
            return read_run(self.path)
        self.write_timings()
        return RecordedRun(name_of(self.path), self._history, self._plan, self._fleet, read_settings(self.path))

    def _write(self, name: str, text: str) -> None:
        with self._log.writing():
            stored.write_whole(self.path / name, text)

    def _begin_line(self, record: dict[str, Any]) -> None:
        if self._is_last_written:
            self._last_offset = self._end
        else:
            self._unwritten.append(_line(self._last))
        self._last = record

    def _write_last(self) -> None:
        """After a failure the next attempt starts at the same place, so no line stays cut short."""
        self._is_last_written = False
        with self._log.writing():
            with self._metrics.open("r+b") as file:
                file.seek(self._last_offset)
                earlier_bytes = file.write(b"".join(self._unwritten))
                file.write(_line(self._last))
                end = file.truncate()
            self._last_offset = self._last_offset + earlier_bytes
            self._end = end
            self._is_last_written = True
            self._unwritten.clear()


def _line(record: dict[str, Any] | None) -> bytes:
    return json.dumps(_strict(record)).encode() + b"\n"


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

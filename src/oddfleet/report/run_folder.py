"""A run folder: `run.json`, `fleet.json`, `plan.json`, `timings.json`, and a line a step in `metrics.jsonl`."""

import json
import math
from collections import deque
from pathlib import Path
from typing import Any

from oddfleet.report.history import History
from oddfleet.report.run import METRICS, Run, name_of, read_run, read_settings
from oddfleet.report.timings import Timings
from oddfleet.spec import stored
from oddfleet.spec.disk import Log, claim_run_folder
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.plan import Plan, plan_to_json

_MOST_UNWRITTEN = 1000


class RunFolder:
    """The main rank's. Nothing is written until `open`, by when a checkpoint may have said which run this is."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # The user may change the directory before the run ends.
        self._metrics, self._log = self.path / METRICS, Log(path)
        self._last: dict[str, Any] | None = None
        self._last_offset = self._end = 0
        self._unwritten: deque[bytes] = deque(maxlen=_MOST_UNWRITTEN)
        """Lines before the last for which there was no room. They belong at `_last_offset`."""
        self._is_last_written = True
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
        claim_run_folder(self.path, run_id)
        self._last, self._last_offset, self._end = None, 0, 0
        self._unwritten.clear()
        self._is_last_written = True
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

    def finish(self) -> Run:
        """The run from memory, unless the files say more: after a load went back, or if another trainer has gone on."""
        if self._plan is None or self._has_later_lines or self._metrics.stat().st_size != self._end:
            return read_run(self.path)
        self.write_timings()
        return Run(name_of(self.path), self._history, self._plan, self._fleet, read_settings(self.path))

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
            self._last_offset, self._end, self._is_last_written = self._last_offset + earlier_bytes, end, True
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

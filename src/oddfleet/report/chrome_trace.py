"""One rank's part of a Chrome trace: a process, with a track for each kind of thing that it did.

Viewers want the events of one track to nest, and tell threads, flows and kernels apart by their number alone. So each
process group gets a track, and every number is made this rank's own.
"""

import contextlib
import gzip
import json
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from oddfleet import torch_compat
from oddfleet.config.errors import Error
from oddfleet.timer import Span

# `torch.profiler`'s operators and kernels, as trace events on this rank's monotonic clock.

_MARK = "oddfleet's clock"
_PROFILER = threading.Lock()  # A process has one.


class Operators(NamedTuple):
    events: list[dict[str, Any]]
    origin: float
    """The monotonic time from which their `ts` counts microseconds."""
    gpu: dict[str, Any]
    """The properties of this rank's, if it has one."""


def profiler_is_busy() -> bool:
    return _PROFILER.locked() or torch_compat.profiler_is_running()


class OperatorProfiler:
    def __init__(self, device: torch.device) -> None:
        """Sets the profiler up, which disturbs the step that follows. It must not be busy."""
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
        self._device = device
        self._profile = profile(activities=activities, record_shapes=True)
        self._marks: list[float] = []
        self._profile.prepare_trace()
        _PROFILER.acquire()

    def start(self) -> None:
        self._profile.start_trace()
        for _ in range(5):
            with record_function(_MARK):
                self._marks.append(time.monotonic())

    def step(self, number: int) -> contextlib.AbstractContextManager[Any]:
        """The name by which TensorBoard finds steps."""
        return record_function(f"ProfilerStep#{number}")

    def stop(self) -> Operators:
        try:
            if not self._marks:
                self.start()
            self._profile.stop_trace()
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "operators.json")
                self._profile.export_chrome_trace(str(path))
                trace = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
        finally:
            _PROFILER.release()
        events = trace["traceEvents"]
        marks = sorted((event for event in events if event.get("name") == _MARK), key=lambda event: event["ts"])
        if len(marks) != len(self._marks):
            raise RuntimeError("another profiler ran in between")
        mark, seconds = min(zip(marks, self._marks, strict=True), key=lambda pair: pair[0]["dur"])
        gpus = [gpu for gpu in trace.get("deviceProperties", []) if gpu.get("id") == self._device.index]
        return Operators(
            [event for event in events if event["ph"] in "Xsf" and event["name"] != _MARK and event["cat"] != "Trace"],
            seconds - (mark["ts"] + mark["dur"] / 2) / 1e6,
            gpus[0] if gpus else {},
        )


TraceEvent = dict[str, Any]

_TRACKS_A_RANK = 10_000
_IDS_A_RANK = 1 << 32
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation")


class Process:
    def __init__(self, rank: int, name: str, origin: float) -> None:
        """`origin` is the time on this rank's clock that becomes 0."""
        self._rank = rank
        self._origin = origin
        self._tracks: dict[str, int] = {}
        self.events: list[TraceEvent] = []
        self._describe("process", 0, name, rank)
        for track in ("steps", "passes", "waits"):
            self._track(track)

    def add_step(self, number: int, start: float, end: float) -> None:
        self._add("steps", "step", f"step {number}", start, end, {"step": number})

    def add_spans(self, spans: Sequence[Span]) -> None:
        for name, kind, start, end, args in (*(span for span in spans if span.kind != "transfer"), *_in_turn(spans)):
            track = {"pass": "passes", "wait": "waits"}.get(kind) or f"transfers: {args['lane']}"
            self._add(track, kind, name, start, end, args)

    def add_operators(self, operators: Operators) -> None:
        shift = (operators.origin - self._origin) * 1e6
        first_id = self._rank * _IDS_A_RANK
        # A flow's end has no category that says where it is, so its thread is looked up.
        streams = {(event["pid"], event["tid"]) for event in operators.events if event["cat"] in _ON_GPU}
        for event in operators.events:
            on_gpu = (event["pid"], event["tid"]) in streams
            track = self._track(f"{'kernels: stream' if on_gpu else 'operators: thread'} {event['tid']}")
            args = dict(event.get("args", {}))
            event = event | {"pid": self._rank, "tid": track, "ts": round(event["ts"] + round(shift), 3), "args": args}
            for holder, key in ((event, "id"), (args, "External id"), (args, "correlation")):
                if holder.get(key):
                    holder[key] += first_id
            if on_gpu and "device" in args:
                args["device"] = self._rank  # TensorBoard wants the process here.
            self.events.append(event)

    def _add(self, track: str, category: str, name: str, start: float, end: float, args: dict[str, Any]) -> None:
        first, last = (round((seconds - self._origin) * 1e6) for seconds in (start, end))
        place = {"pid": self._rank, "tid": self._track(track), "ts": first, "dur": last - first}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, "args": args})

    def _track(self, name: str) -> int:
        if name not in self._tracks:
            self._tracks[name] = (self._rank + 1) * _TRACKS_A_RANK + len(self._tracks)
            self._describe("thread", self._tracks[name], name, len(self._tracks))
        return self._tracks[name]

    def _describe(self, what: str, track: int, name: str, place: int) -> None:
        for key, value in (("name", name), ("sort_index", place)):
            self.events.append(
                {"ph": "M", "name": f"{what}_{key}", "pid": self._rank, "tid": track, "ts": 0, "args": {key: value}}
            )


def _in_turn(spans: Sequence[Span]) -> Iterator[Span]:
    """A transfer that was started behind others on its process group is drawn from the end of the one before."""
    free: dict[str, float] = {}
    for span in sorted((span for span in spans if span.kind == "transfer"), key=lambda span: span.end):
        start = max(span.start, free.get(span.args["lane"], span.start))
        free[span.args["lane"]] = span.end
        yield span._replace(start=start, args=span.args | {"queued_seconds": round(start - span.start, 6)})


class RankTrace(TypedDict):
    """The file of a trace: Chrome's JSON, gzipped if its name ends in .gz, and replaced in one rename.

    What one rank brings.
    """

    events: list[dict[str, Any]]
    gpu: dict[str, Any]


def check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise Error(f"Can't write a trace to {path}, which is a folder. Name a file, such as run.pt.trace.json.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise Error(f"Can't write a trace to {path}: {error.strerror}. Name another file.") from error


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode()


def write_trace(path: Path, parts: Sequence[RankTrace], notes: dict[str, Any]) -> None:
    trace = {
        "schemaVersion": 1,
        "displayTimeUnit": "ms",
        "otherData": {"version": 1, **notes},
        "deviceProperties": [part["gpu"] for part in parts],
        "traceEvents": [event for part in parts for event in part["events"]],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    try:
        draft.write_bytes(gzip.compress(encode(trace), 6) if path.suffix == ".gz" else encode(trace))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

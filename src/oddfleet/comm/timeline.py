"""What this rank does when, on its monotonic clock. It costs next to nothing unless it is switched on.

A GPU runs a pass some time after the host has queued it. So there a span's ends are events in the stream, which are
read when the recording stops. Nothing waits for the GPU before that.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed import Work

Kind = Literal["pass", "transfer", "wait"]


class Span(NamedTuple):
    name: str
    kind: Kind
    start: float
    end: float
    args: dict[str, Any]


class _Moment(NamedTuple):
    on_host: float
    event: torch.cuda.Event | None = None


@dataclass
class _Record:
    name: str
    kind: Kind
    args: dict[str, Any]
    start: _Moment
    end: _Moment | None = None

    def end_now(self, *_: object) -> None:
        self.end = _Moment(time.monotonic())


class Timeline:
    def __init__(self) -> None:
        self.observers: list[Callable[[str, dict[str, Any]], None]] = []
        """Told of the end of each span of work."""
        self._records: list[_Record] | None = None
        self._polled: list[tuple[Work, _Record]] = []
        self._gpu: torch.device | None = None

    def start(self, device: torch.device) -> None:
        self._records, self._gpu = [], device if device.type == "cuda" else None

    def stop(self) -> list[Span]:
        """All since `start`. What is not finished ends now, and says so."""
        self.poll()
        records, self._records, self._polled = self._records or [], None, []
        seconds, now = _reader(self._gpu), time.monotonic()
        spans = []
        for record in records:
            end, args = (seconds(record.end), record.args) if record.end else (now, record.args | {"unfinished": True})
            spans.append(Span(record.name, record.kind, min(seconds(record.start), end), end, args))
        return spans

    @contextlib.contextmanager
    def span(self, name: str, **args: Any) -> Iterator[None]:
        """Some work of this rank's device."""
        if self._records is None:
            yield
        else:
            self._records.append(record := _Record(name, "pass", args, self._on_device()))
            try:
                yield
            except BaseException:
                record.args = args | {"failed": True}
                raise
            finally:
                record.end = self._on_device()
            self.poll()
        for observer in self.observers:
            observer(name, args)

    def waited(self, start: float, end: float) -> None:
        if self._records is not None:
            self._records.append(_Record("wait", "wait", {}, _Moment(start), _Moment(end)))
            self.poll(end)

    def transfer(self, lane: str, collective: str, work: Work, size_bytes: int) -> None:
        """One that has just been started, and to which this rank brings so many bytes."""
        if self._records is None or not size_bytes:
            return
        record = _Record(collective, "transfer", {"lane": lane, "bytes": size_bytes}, _Moment(time.monotonic()))
        self._records.append(record)
        with contextlib.suppress(RuntimeError):  # Not every kind of work has a future.
            if not (future := work.get_future()).done():
                future.add_done_callback(record.end_now)
                return
        if work.is_completed():
            record.end_now()
        else:  # NCCL's future is done once the transfer is queued. A stream that waited for it could hold up others.
            record.start = self._on_device()
            self._polled.append((work, record))

    def poll(self, now: float | None = None) -> None:
        """Note the end of those transfers that don't report it."""
        if self._polled:
            moment = _Moment(now or time.monotonic())
            for work, record in self._polled:
                record.end = moment if work.is_completed() else None
            self._polled = [(work, record) for work, record in self._polled if record.end is None]

    def _on_device(self) -> _Moment:
        """The moment at which the device has done all that is queued so far."""
        if self._gpu is not None:
            with contextlib.suppress(RuntimeError):  # After an error on the GPU, which this must not replace.
                return _Moment(time.monotonic(), _mark(self._gpu))
        return _Moment(time.monotonic())


def _mark(gpu: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


def _reader(gpu: torch.device | None) -> Callable[[_Moment], float]:
    """Tells moments on the host's clock, from one event whose time there is known."""
    anchor, anchored_at = None, 0.0
    if gpu is not None:
        with contextlib.suppress(RuntimeError):
            torch.cuda.current_stream(gpu).synchronize()
            # An idle GPU reaches an event at once. The quickest of a few was the least disturbed.
            _, anchored_at, anchor = min((_timed_mark(gpu) for _ in range(5)), key=lambda trial: trial[0])

    def seconds(moment: _Moment) -> float:
        if anchor is None or moment.event is None or not moment.event.query():
            return moment.on_host
        return anchored_at - float(moment.event.elapsed_time(anchor)) / 1000

    return seconds


def _timed_mark(gpu: torch.device) -> tuple[float, float, torch.cuda.Event]:
    before, event = time.monotonic(), _mark(gpu)
    event.synchronize()
    after = time.monotonic()
    return after - before, (before + after) / 2, event

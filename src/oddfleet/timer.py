"""All timing of work on a device: a stopwatch, the phases of a step, and a timeline of what a rank does when.

A GPU runs a pass some time after the host has queued it. So there a start and an end are events in the stream, which
are read when somebody asks for the time. Nothing waits for the GPU before that.
"""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch

from oddfleet.accelerator import CPU, Moment, mark, synchronize

Kind = Literal["pass", "transfer", "wait"]


class Work(Protocol):
    """A collective under way."""

    def is_completed(self) -> bool: ...

    def get_future(self) -> Any: ...


class Span(NamedTuple):
    name: str
    kind: Kind
    start: float
    end: float
    args: dict[str, Any]


class Stopwatch:
    """Adds up the time that a device works, without that for which its rank waits for others."""

    def __init__(self, device: torch.device, waited_seconds: Callable[[], float] = float) -> None:
        self._device = device
        self._waited_seconds = waited_seconds
        self._started: tuple[Moment, float] | None = None
        self._laps = deque[tuple[Moment, Moment, float]]()
        """Those that the device may not have finished: the start, the end, and the waits between."""
        self._seconds = 0.0

    def start(self) -> Self:
        self.stop()
        self._started = mark(self._device), self._waited_seconds()
        return self

    def stop(self) -> None:
        if self._started:
            start, waited_before = self._started
            self._laps.append((start, mark(self._device), self._waited_seconds() - waited_before))
        self._started = None
        while self._laps and self._laps[0][1].is_past():
            self._add_lap()

    def read(self) -> float:
        """Stop, and wait for the device to get there."""
        self.stop()
        while self._laps:
            self._add_lap()
        return self._seconds

    def _add_lap(self) -> None:
        start, end, waited = self._laps.popleft()
        self._seconds += max(end.seconds_since(start) - waited, 0.0)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class PhaseTimer:
    """A stopwatch for each phase of a step. At most one of them runs."""

    def __init__(self, device: torch.device, waited_seconds: Callable[[], float] = float) -> None:
        self._watches = defaultdict[str, Stopwatch](lambda: Stopwatch(device, waited_seconds))
        self._phase: str | None = None

    def switch(self, phase: str | None) -> None:
        """From now on the time is this phase's, or nobody's."""
        if self._phase:
            self._watches[self._phase].stop()
        self._phase = phase
        if phase:
            self._watches[phase].start()

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self._phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    def read(self) -> dict[str, float]:
        """The seconds of each phase since the last reading."""
        self.switch(None)
        seconds = {phase: watch.read() for phase, watch in self._watches.items()}
        self._watches.clear()
        return seconds


@dataclass
class _Record:
    name: str
    kind: Kind
    args: dict[str, Any]
    start: Moment
    end: Moment | None = None

    def end_now(self, *_: object) -> None:
        self.end = Moment(time.monotonic())


class Timeline:
    """Spans on this rank's monotonic clock. It costs next to nothing unless it is switched on."""

    def __init__(self) -> None:
        self.observers: list[Callable[[str, dict[str, Any]], None]] = []
        """Told of the end of each span of work."""
        self._records: list[_Record] | None = None
        self._polled: list[tuple[Work, _Record]] = []
        self._device = CPU

    def start(self, device: torch.device) -> None:
        self._records = []
        self._device = device

    def stop(self) -> list[Span]:
        """All since `start`. What is not finished ends now, and says so."""
        self.poll()
        records = self._records or []
        self._records = None
        self._polled = []
        seconds = _reader(self._device)
        now = time.monotonic()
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
            record = _Record(name, "pass", args, mark(self._device))
            self._records.append(record)
            try:
                yield
            except BaseException:
                record.args = args | {"failed": True}
                raise
            finally:
                record.end = mark(self._device)
            self.poll()
        for observer in self.observers:
            observer(name, args)

    def waited(self, start: float, end: float) -> None:
        if self._records is not None:
            self._records.append(_Record("wait", "wait", {}, Moment(start), Moment(end)))
            self.poll(end)

    def transfer(self, process_group: str, collective: str, work: Work, size_bytes: int) -> None:
        """One that has just been started, and to which this rank brings so many bytes."""
        if self._records is None or not size_bytes:
            return
        record = _Record(collective, "transfer", {"lane": process_group, "bytes": size_bytes}, Moment(time.monotonic()))
        self._records.append(record)
        with contextlib.suppress(RuntimeError):  # Not every kind of work has a future.
            future = work.get_future()
            if not future.done():
                future.add_done_callback(record.end_now)
                return
        if work.is_completed():
            record.end_now()
        else:  # NCCL's future is done once the transfer is queued. A stream that waited for it could hold up others.
            record.start = mark(self._device)
            self._polled.append((work, record))

    def poll(self, now: float | None = None) -> None:
        """Note the end of those transfers that don't report it."""
        if self._polled:
            moment = Moment(now or time.monotonic())
            for work, record in self._polled:
                record.end = moment if work.is_completed() else None
            self._polled = [(work, record) for work, record in self._polled if record.end is None]


def _reader(device: torch.device) -> Callable[[Moment], float]:
    """Tells moments on the host's clock, from one event whose time there is known."""
    anchor = None
    anchored_at = 0.0
    with contextlib.suppress(RuntimeError):  # After an error on the GPU, which this must not replace.
        synchronize(device)
        # An idle GPU reaches an event at once. The quickest of a few was the least disturbed.
        _, anchored_at, anchor = min((_timed_mark(device) for _ in range(5)), key=lambda trial: trial[0])

    def seconds(moment: Moment) -> float:
        if anchor is None or anchor.event is None or moment.event is None:
            return moment.on_host
        return anchored_at - anchor.seconds_since(moment)

    return seconds


def _timed_mark(device: torch.device) -> tuple[float, float, Moment]:
    before = time.monotonic()
    moment = mark(device)
    synchronize(device)
    after = time.monotonic()
    return after - before, (before + after) / 2, moment


def both_clocks(run: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """By the wall, and by a clock that stands still while another program has this core."""
    own_clock = time.thread_time if device.type == "cpu" else time.perf_counter
    synchronize(device)
    start = time.perf_counter()
    own_start = own_clock()
    run()
    synchronize(device)
    own_seconds = own_clock() - own_start  # First: a scheduler tends to take the core away in this very call.
    return time.perf_counter() - start, own_seconds

"""`StepTracer`: records a few steps on every rank, and has the main rank write them as one Chrome trace.

Ranks record alone, so the traced steps run as any others do. They meet only after the last, to compare their clocks
and hand over their events. If the run ends before that, they try to meet when the trainer closes.
"""

import atexit
import contextlib
import json
import math
import os
import sys
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import torch

from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import from_bytes, host_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.config.errors import Error
from oddfleet.report import chrome_trace
from oddfleet.timer import Span

# How ranks hand their parts of a trace to the main rank, since they may share no disk.

_PATIENCE_SECONDS = 10  # After a failure, when a rank may be frozen.


@contextlib.contextmanager
def closing_call(group: Group, *, failed: bool) -> Iterator[None]:
    """A call, if all ranks come to it in time. Those that are still in a step fail there first, and may come then."""
    try:
        call = _arrive(group, _PATIENCE_SECONDS if failed else math.inf)
    except Error:
        if failed:
            raise
        call = _arrive(group, _PATIENCE_SECONDS)
    with call:
        yield


def _arrive(group: Group, patience_seconds: float) -> contextlib.ExitStack:
    deadline = time.monotonic() + patience_seconds

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise Error("Not all ranks came to hand over their part of the trace.")

    with contextlib.ExitStack() as call, group.meanwhile(check_deadline):
        call.enter_context(group.call("close"))
        group.exchange("the unfinished trace")
        return call.pop_all()


def parts_on_main(group: Group, part: chrome_trace.RankTrace) -> list[chrome_trace.RankTrace]:
    """All ranks' there, and none elsewhere."""
    if group.size == 1:
        return [part]
    is_main = group.rank == 0
    device = group.process_group(BLOCKING).device
    nothing = [0] * group.size
    mine = b"" if is_main else zlib.compress(chrome_trace.encode(part))
    sizes = group.exchange("the size of the trace", len(mine))
    sent = from_bytes(mine, torch.uint8, [len(mine)]).to(device)
    into = Transfer(group, BLOCKING, sent, [len(mine), *nothing[1:]], sizes if is_main else nothing).wait()
    group.exchange("the end of the trace")  # Or a rank that closes next could take its part with it.
    return [part, *(json.loads(zlib.decompress(host_bytes(each))) for each in into.split(sizes)[1:])] if is_main else []


# One clock for all ranks. Each host's monotonic clock starts at another moment.
#
# No rank gets out of an exchange before every other has gone in. That bounds the offset between two clocks from both
# sides, and over a few exchanges the bounds close in to about one round trip.

_ROUNDS = 12

Visit = Sequence[float]
"""When a rank went into an exchange and when it came out, on its own clock."""


class Offset(NamedTuple):
    seconds: float
    """How far a rank's clock is ahead of the main rank's."""
    error_seconds: float
    """The most by which that can be wrong."""


def measure_offsets(group: Group) -> list[Offset]:
    visits = []
    for _ in range(_ROUNDS):
        entered = time.monotonic()
        group.exchange("the clocks")
        visits.append((entered, time.monotonic()))
    main, *others = group.exchange("the times", visits)
    return [Offset(0, 0), *(offset_between(main, theirs) for theirs in others)]


def offset_between(main: Sequence[Visit], other: Sequence[Visit]) -> Offset:
    least = max(theirs[0] - mine[1] for mine, theirs in zip(main, other, strict=True))
    most = min(theirs[1] - mine[0] for mine, theirs in zip(main, other, strict=True))
    seconds = 0.0 if least <= 0 <= most else (least + most) / 2  # Ranks on one host read the same clock.
    return Offset(seconds, max(abs(seconds - least), abs(most - seconds)))


@dataclass
class _Trace:
    path: Path
    steps: int
    warmup: int
    wants_operators: bool
    failures: int
    """The group's, when the last step ended well."""
    begun: int = 0
    profiler: chrome_trace.OperatorProfiler | None = None
    times: list[tuple[int, float, float]] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    operators: chrome_trace.Operators | None = None


class StepTracer:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._owner = os.getpid()
        self._trace: _Trace | None = None
        self._step = contextlib.ExitStack()

    def request(
        self, file: str | os.PathLike[str], *, steps: int = 3, warmup: int = 1, operators: bool = False
    ) -> None:
        """Trace the `steps` that follow the next `warmup`. All ranks ask, inside a call. It ends an earlier trace."""
        if not isinstance(file, str | os.PathLike):
            raise Error(f"trace takes the name of a file, not {file!r}.")
        for name, count, least in (("steps", steps, 1), ("warmup", warmup, 0)):
            if isinstance(count, bool) or not isinstance(count, Integral) or count < least:
                raise Error(f"The {name} of a trace must be a whole number from {least}, not {count!r}.")
        path = Path(file).expanduser().absolute()
        if self._group.rank == 0:
            chrome_trace.check_writable(path)
        facts = {"steps": str(steps), "warmup": str(warmup), "operators": str(bool(operators))}
        require_same(self._group, "their arguments to trace", facts, "Give the same ones on every rank.")
        self._finish(contextlib.nullcontext())
        refusal = self._group.exchange("the profiler", bool(operators) and chrome_trace.profiler_is_busy())
        if any(refusal):
            raise Error(
                f"torch.profiler is already running on rank {self._group.name(refusal.index(True))}, and a process can "
                "have only one. Stop it, or trace with operators=False."
            )
        self._trace = _Trace(path, steps, warmup, operators, self._group.failures)
        atexit.register(self._at_exit)

    def begin_step(self, number: int) -> None:
        trace = self._trace
        if trace is None:
            return
        trace.begun += 1
        if trace.wants_operators and trace.begun == max(trace.warmup, 1):
            if chrome_trace.profiler_is_busy():
                warnings.warn("The trace will hold no operators, as torch.profiler is already running.", stacklevel=4)
            else:
                trace.profiler = chrome_trace.OperatorProfiler(self._group.device)
        if trace.begun > trace.warmup:
            self._step.enter_context(self._recording(trace, number))

    def end_step(self) -> None:
        """Inside a call, since the ranks meet after the last step."""
        self.abandon_step()
        trace = self._trace
        if trace is not None:
            trace.failures = self._group.failures
            if trace.begun >= trace.warmup + trace.steps:
                self._finish(contextlib.nullcontext())

    def abandon_step(self) -> None:
        self._step.close()

    def close(self) -> None:
        """Write what an unfinished trace has. Outside any call, and before the group closes."""
        if self._trace is not None:
            with contextlib.suppress(Error):
                self._finish(closing_call(self._group, failed=self._group.failures > self._trace.failures))

    def _at_exit(self) -> None:
        if os.getpid() == self._owner:
            uncaught = getattr(sys, "last_value", None)
            if isinstance(uncaught, Exception):
                self._group.fail(uncaught)
            self.close()

    @contextlib.contextmanager
    def _recording(self, trace: _Trace, number: int) -> Iterator[None]:
        if not trace.times:
            if trace.profiler:
                trace.profiler.start()
            self._group.timeline.start(self._group.device)
        start = time.monotonic()
        try:
            # TensorBoard would take each rank's mark for a further step.
            with trace.profiler.step(number) if trace.profiler and self._group.rank == 0 else contextlib.nullcontext():
                yield
        finally:
            trace.times.append((number, start, time.monotonic()))

    def _finish(self, call: contextlib.AbstractContextManager[None]) -> None:
        trace = self._trace
        if trace is None:
            return
        self.abandon_step()
        self._trace = None
        rank = self._group.rank
        atexit.unregister(self._at_exit)
        trace.spans = self._group.timeline.stop()
        try:
            trace.operators = trace.profiler.stop() if trace.profiler else None
        except (RuntimeError, OSError, ValueError) as error:
            warnings.warn(f"The trace holds no operators of rank {rank}: {error}", stacklevel=5)
        try:
            with call:
                parts, notes = self._gather(trace)
        except BaseException:
            if trace.times:
                path = trace.path.with_name(f"rank{rank}.{trace.path.name}") if rank else trace.path
                warnings.warn(f"The ranks could not meet, so {path} gets the trace of rank {rank} alone.", stacklevel=5)
                _save(path, [self._part(trace, trace.times[0][1])], {"ranks": [rank]})
            raise
        if parts:
            _save(trace.path, parts, notes)
        elif rank == 0:
            warnings.warn(f"{trace.path} was not written: the trace ended before its warm-up did.", stacklevel=5)

    def _gather(self, trace: _Trace) -> tuple[list[chrome_trace.RankTrace], dict[str, object]]:
        """All ranks' parts on the main rank, unless none has traced a step."""
        group = self._group
        offsets = measure_offsets(self._group)
        ahead = offsets[group.rank].seconds
        starts = group.exchange("the start of the trace", trace.times[0][1] - ahead if trace.times else None)
        known = [start for start in starts if start is not None]
        if not known:
            return [], {}
        parts = parts_on_main(group, self._part(trace, min(known) + ahead))
        errors = [offset.error_seconds for offset in offsets]
        return parts, {"ranks": list(range(group.size)), "clock_error_seconds": errors}

    def _part(self, trace: _Trace, origin: float) -> chrome_trace.RankTrace:
        group = self._group
        process = chrome_trace.Process(group.rank, f"rank {group.name(group.rank)} on {group.device}", origin)
        for times in trace.times:
            process.add_step(*times)
        process.add_spans(trace.spans)
        if trace.operators:
            process.add_operators(trace.operators)
        return chrome_trace.RankTrace(events=process.events, gpu=trace.operators.gpu if trace.operators else {})


def _save(path: Path, parts: list[chrome_trace.RankTrace], notes: dict[str, object]) -> None:
    try:
        chrome_trace.write_trace(path, parts, notes)
    except OSError as error:  # Not worth ending a run for.
        warnings.warn(f"The trace could not be written to {path}: {error.strerror}.", stacklevel=6)

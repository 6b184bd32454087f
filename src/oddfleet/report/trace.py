"""`Tracer`: records a few steps on every rank, and has the main rank write them as one Chrome trace.

Ranks record alone, so the traced steps run as any others do. They meet only after the last, to compare their clocks
and hand over their events. If the run ends before that, they try to meet when the trainer closes.
"""

import atexit
import contextlib
import os
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.report.clocks import measure_offsets
from oddfleet.report.operators import Operators, Profiler, profiler_is_busy
from oddfleet.report.trace_events import Process
from oddfleet.report.trace_file import Part, check_writable, write_trace
from oddfleet.report.trace_meeting import closing_call, parts_on_main
from oddfleet.spec.errors import Error
from oddfleet.timer import Span


@dataclass
class _Trace:
    path: Path
    steps: int
    warmup: int
    wants_operators: bool
    failures: int
    """The group's, when the last step ended well."""
    begun: int = 0
    profiler: Profiler | None = None
    times: list[tuple[int, float, float]] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    operators: Operators | None = None


class Tracer:
    def __init__(self, group: Group) -> None:
        self._group, self._owner = group, os.getpid()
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
            check_writable(path)
        facts = {"steps": str(steps), "warmup": str(warmup), "operators": str(bool(operators))}
        require_same(self._group, "their arguments to trace", facts, "Give the same ones on every rank.")
        self._finish(contextlib.nullcontext())
        refusal = self._group.exchange("the profiler", bool(operators) and profiler_is_busy())
        if any(refusal):
            raise Error(
                f"torch.profiler is already running on rank {self._group.name(refusal.index(True))}, and a process can "
                "have only one. Stop it, or trace with operators=False."
            )
        self._trace = _Trace(path, steps, warmup, operators, self._group.failures)
        atexit.register(self._at_exit)

    def begin_step(self, number: int) -> None:
        if (trace := self._trace) is None:
            return
        trace.begun += 1
        if trace.wants_operators and trace.begun == max(trace.warmup, 1):
            if profiler_is_busy():
                warnings.warn("The trace will hold no operators, as torch.profiler is already running.", stacklevel=4)
            else:
                trace.profiler = Profiler(self._group.device)
        if trace.begun > trace.warmup:
            self._step.enter_context(self._recording(trace, number))

    def end_step(self) -> None:
        """Inside a call, since the ranks meet after the last step."""
        self.abandon_step()
        if (trace := self._trace) is not None:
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
            if isinstance(uncaught := getattr(sys, "last_value", None), Exception):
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
        if (trace := self._trace) is None:
            return
        self.abandon_step()
        self._trace, rank = None, self._group.rank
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

    def _gather(self, trace: _Trace) -> tuple[list[Part], dict[str, object]]:
        """All ranks' parts on the main rank, unless none has traced a step."""
        group, offsets = self._group, measure_offsets(self._group)
        ahead = offsets[group.rank].seconds
        starts = group.exchange("the start of the trace", trace.times[0][1] - ahead if trace.times else None)
        if not (known := [start for start in starts if start is not None]):
            return [], {}
        parts = parts_on_main(group, self._part(trace, min(known) + ahead))
        errors = [offset.error_seconds for offset in offsets]
        return parts, {"ranks": list(range(group.size)), "clock_error_seconds": errors}

    def _part(self, trace: _Trace, origin: float) -> Part:
        group = self._group
        process = Process(group.rank, f"rank {group.name(group.rank)} on {group.device}", origin)
        for times in trace.times:
            process.add_step(*times)
        process.add_spans(trace.spans)
        if trace.operators:
            process.add_operators(trace.operators)
        return Part(events=process.events, gpu=trace.operators.gpu if trace.operators else {})


def _save(path: Path, parts: list[Part], notes: dict[str, object]) -> None:
    try:
        write_trace(path, parts, notes)
    except OSError as error:  # Not worth ending a run for.
        warnings.warn(f"The trace could not be written to {path}: {error.strerror}.", stacklevel=6)

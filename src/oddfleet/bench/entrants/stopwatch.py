"""Where a step of PyTorch's strategies goes. On a GPU the marks are events, so that taking them stalls nothing."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from oddfleet.accelerator import Moment, mark
from oddfleet.bench.entrants.arena import Arena
from oddfleet.comm.timeline import Timeline


class Stopwatch:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.timeline = Timeline()
        """Replaced by one that records, for a trace."""
        self._marks: list[tuple[str, Moment]] = []

    def switch(self, phase: str) -> None:
        """From now on the time is this phase's."""
        self._marks.append((phase, mark(self._arena.device)))

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self._marks[-1][0] if self._marks else "other"
        self.switch(phase)
        with contextlib.nullcontext() if phase == "wait" else self.timeline.span(phase):
            yield
        self.switch(outer)
        if phase != "wait":
            self._arena.ended(phase)

    def count_calls_as(self, phase: str, owner: object, method: str) -> None:
        """Until the arena is cleaned up."""
        original: Callable[..., Any] = getattr(owner, method)

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.during(phase):
                return original(*args, **kwargs)

        setattr(owner, method, timed)
        self._arena.cleanup.callback(setattr, owner, method, original)

    def read(self) -> dict[str, float]:
        """The seconds of each phase since the last reading."""
        marks, self._marks = self._marks, []
        seconds: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in pairwise(marks):
            seconds[phase] += end.seconds_since(start)
        return seconds

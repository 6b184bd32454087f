"""What one step costs this rank: time by phase, bytes and messages."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from oddfleet.comm.group import Group


class Counters(NamedTuple):
    seconds: float
    waited_seconds: float
    bytes_sent: int
    messages_sent: int

    def minus(self, other: "Counters") -> "Counters":
        return Counters._make(mine - theirs for mine, theirs in zip(self, other, strict=True))


class Meter:
    """It runs from its making, but for the pauses between the calls that make up a step."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._start = self._counters()
        self._paused_at: Counters | None = None
        self._phases: dict[str, float] = defaultdict(float)

    def pause(self) -> None:
        self._paused_at = self._counters()

    def resume(self) -> None:
        if self._paused_at:
            self._start = self._counters().minus(self._paused_at.minus(self._start))
        self._paused_at = None

    def add(self, **seconds: float) -> None:
        for name, value in seconds.items():
            self._phases[f"{name}_seconds"] += value

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Waiting for other ranks is a phase of its own."""
        start = self._group.working_seconds()
        yield
        self.add(**{name: self._group.working_seconds() - start})

    def spent(self) -> Counters:
        return self._counters().minus(self._start)

    def diagnostics(self) -> dict[str, float]:
        spent = self.spent()
        return {**self._phases, "wait_seconds": spent.waited_seconds, "messages_sent": spent.messages_sent}

    def _counters(self) -> Counters:
        group = self._group
        return Counters(time.monotonic(), group.waited_seconds, group.bytes_sent, group.messages_sent)

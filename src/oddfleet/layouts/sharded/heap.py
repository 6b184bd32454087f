"""When to trim the heap during a step, so that resident memory stays near what the plan needs."""

import math

import psutil

from oddfleet.pieces.trim import trim_heap
from oddfleet.spec.budget import Room

_SMALL_BYTES = 256 << 20  # Below this, what malloc wastes matters less than the time to give it back.
_SLACK_BYTES = {"given": 32 << 20, "measured": 128 << 20}


class Heap:
    """Trimming costs page faults, so it waits until the process has outgrown its plan and all it was seen to need."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._start_bytes = self._process.memory_info().rss
        self._most_bytes, self._slack_bytes = math.inf, 0

    def watch(self, room: Room, needed_bytes: float, working_bytes: float) -> None:
        """Of `needed_bytes`, `working_bytes` may be allocated between two calls of `tidy`."""
        self._slack_bytes = _SLACK_BYTES["given" if room.is_given else "measured"]
        if room.is_given:
            self._most_bytes = (room.budget_bytes + room.overhead_bytes + needed_bytes) / 2 - working_bytes
        elif needed_bytes > _SMALL_BYTES:
            self._most_bytes = self._start_bytes + needed_bytes

    def tidy(self) -> None:
        if self._most_bytes < math.inf and self._process.memory_info().rss > self._most_bytes:
            trim_heap()
            self._most_bytes = max(self._most_bytes, self._process.memory_info().rss + self._slack_bytes)

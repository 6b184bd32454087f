"""What one step costs this rank: time by phase, bytes and messages."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from oddfleet.comm.group import Group


class Meter:
    def __init__(self, group: Group) -> None:
        self._group, self._start = group, time.monotonic()
        self._bytes, self._messages, self._waited = group.bytes_sent, group.messages_sent, group.waited_seconds
        self._phases: dict[str, float] = defaultdict(float)

    def add(self, **seconds: float) -> None:
        for name, value in seconds.items():
            self._phases[f"{name}_seconds"] += value

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Waiting for other ranks is a phase of its own."""
        start = self._group.working_seconds()
        yield
        self.add(**{name: self._group.working_seconds() - start})

    def seconds(self) -> float:
        return time.monotonic() - self._start

    def bytes_sent(self) -> int:
        return self._group.bytes_sent - self._bytes

    def diagnostics(self) -> dict[str, float]:
        waited, messages = self._group.waited_seconds - self._waited, self._group.messages_sent - self._messages
        return {**self._phases, "wait_seconds": waited, "messages_sent": messages}

"""What this rank does when, on its monotonic clock. It costs next to nothing unless it is switched on."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.distributed import Work


class Span(NamedTuple):
    name: str
    track: str
    start: float
    end: float
    args: dict[str, Any]


class Timeline:
    def __init__(self) -> None:
        self.spans: list[Span] | None = None
        """A list while it records."""
        self.observers: list[Callable[[str, dict[str, Any]], None]] = []
        """Told of the end of each span of work."""

    @contextlib.contextmanager
    def span(self, name: str, **args: Any) -> Iterator[None]:
        start = time.monotonic()
        yield
        if self.spans is not None:
            self.spans.append(Span(name, "passes", start, time.monotonic(), args))
        for observer in self.observers:
            observer(name, args)

    def waited(self, start: float, end: float) -> None:
        if self.spans is not None:
            self.spans.append(Span("wait", "waits", start, end, {}))

    def transfer(self, lane: str, collective: str, work: Work, size_bytes: int) -> None:
        """One that has just been started, and to which this rank brings so many bytes."""
        if (spans := self.spans) is not None and size_bytes:
            start, args = time.monotonic(), {"lane": lane, "bytes": size_bytes}
            work.get_future().add_done_callback(
                lambda _: spans.append(Span(collective, "transfers", start, time.monotonic(), args))
            )

"""Where a step of PyTorch's strategies goes. On a GPU the marks are events, so that taking them stalls nothing."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from oddfleet.bench.entrants.arena import Arena
from oddfleet.timer import PhaseTimer, Timeline


class PeerTimer(PhaseTimer):
    def __init__(self, arena: Arena) -> None:
        super().__init__(arena.device)
        self._arena = arena
        self.timeline = Timeline()
        """Replaced by one that records, for a trace."""

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        with super().during(phase), contextlib.nullcontext() if phase == "wait" else self.timeline.span(phase):
            yield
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

"""Turns SIGTERM and Ctrl-C, on any rank, into a stop that all ranks make at the same step."""

import contextlib
import itertools
import multiprocessing
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from oddfleet.comm.group import Group

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # A terminal and a launcher may both deliver the same Ctrl-C.
_VOTE_SECONDS = (0.25, 5.0)  # The least and the most time between votes.
_VOTE_COST = 0.01


class Stop:
    """Catches the signals while it is entered. A second Ctrl-C doesn't wait."""

    def __init__(self, group: Group) -> None:
        self.signal: signal.Signals | None = None
        """The one that the ranks have agreed to stop for."""
        self._group = group
        self._caught, self._caught_at = 0, 0.0
        self._restore = contextlib.ExitStack()
        self._interval = self._countdown = 1
        self._voted_at, self._waited_seconds = time.monotonic(), 0.0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                self._restore.callback(signal.signal, number, signal.signal(number, self._catch))
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def poll(self) -> bool:
        """Whether to stop. Every rank calls it after every batch.

        A vote makes a fast rank wait for a slow one's optimizer, so votes are spaced to cost a hundredth of the time.
        """
        self._countdown -= 1
        if self.signal is None and (self._countdown == 0 or self._group.size == 1):
            self._vote()
        return self.signal is not None

    def _vote(self) -> None:
        start = time.monotonic()
        seconds = min(max(self._waited_seconds / _VOTE_COST, _VOTE_SECONDS[0]), _VOTE_SECONDS[1])
        wish = int(self._interval * seconds / max(start - self._voted_at, 1e-6))
        caught, wishes = zip(*self._group.exchange("the vote on stopping", [self._caught, wish]), strict=True)
        self.signal = signal.Signals(max(caught)) if any(caught) else None
        self._interval = self._countdown = max(1, min(max(wishes), 2 * self._interval))
        self._voted_at = time.monotonic()
        self._waited_seconds = self._voted_at - start

    def _catch(self, number: int, _frame: object) -> None:
        if not self._caught:
            self._caught, self._caught_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._caught_at + _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextlib.contextmanager
def sheltered(batches: Iterable[T]) -> Iterator[Iterator[T]]:
    """Batches whose workers are deaf to both signals. A worker that died of one would take its rank along, unsaved."""
    others = set(multiprocessing.active_children())
    rest = iter(batches)
    try:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            first = list(itertools.islice(rest, 1))  # The workers start here, and inherit the mask.
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield itertools.chain(first, rest)
    finally:
        getattr(rest, "close", list)()
        # After an error some may be left, and Python would wait for ever for them to obey its SIGTERM.
        for worker in set(multiprocessing.active_children()) - others:
            with contextlib.suppress(RuntimeError):  # torch raises one when a worker dies.
                worker.kill()
                worker.join()

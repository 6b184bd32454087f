"""Turns SIGTERM, Ctrl-C or divergence, on any rank, into a stop that all ranks make at the same step."""

import contextlib
import itertools
import multiprocessing
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, TypeVar

from oddfleet.comm.group import Group
from oddfleet.comm.mesh import Posted

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # A terminal and a launcher may both deliver the same Ctrl-C.
_VOTE_SECONDS = (0.25, 5.0)  # The least and the most time between votes.
_VOTE_COST = 0.01


class Signals:
    """Catches the signals while it is entered. A second Ctrl-C doesn't wait."""

    def __init__(self) -> None:
        self.caught, self._caught_at = 0, 0.0
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                self._restore.callback(signal.signal, number, signal.signal(number, self._catch))
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def _catch(self, number: int, _frame: object) -> None:
        if not self.caught:
            self.caught, self._caught_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._caught_at + _ECHO_SECONDS:
            raise KeyboardInterrupt


class Stop:
    """The ranks' votes. Each is counted when the next is cast, so only a rank that is that far ahead has to wait."""

    def __init__(self, group: Group, signals: Signals) -> None:
        self.signal: signal.Signals | None = None
        """The one that the ranks have agreed to stop for."""
        self._group, self._signals = group, signals
        self._cast: Posted | None = None
        self._interval = self._countdown = 1
        self._voted_at, self._waited_seconds = time.monotonic(), 0.0

    def poll(self, trouble: bool = False) -> bool:
        """Whether to stop, for a signal or for some rank's `trouble`. Every rank calls it after every batch."""
        self._countdown -= 1
        if self._group.size == 1:
            return self.settle() is not None or trouble
        return self.signal is not None or (self._countdown == 0 and self._vote(trouble))

    def settle(self) -> signal.Signals | None:
        """Wait for all ranks, and agree on any signal that has come so far."""
        self._agree(self._group.exchange("the signals", self._signals.caught))
        return self.signal

    def _vote(self, trouble: bool) -> bool:
        """Votes are spaced so that waiting for them costs a hundredth of the time."""
        start = time.monotonic()
        seconds = min(max(self._waited_seconds / _VOTE_COST, _VOTE_SECONDS[0]), _VOTE_SECONDS[1])
        wish = int(self._interval * seconds / max(start - self._voted_at, 1e-6))
        earlier, self._cast = self._cast, self._group.post("the vote", [self._signals.caught, trouble, wish], b"")
        votes = [message.head["value"] for message in self._group.collect(earlier)] if earlier else [[0, False, 1]]
        caught, troubles, wishes = zip(*votes, strict=True)
        self._agree(caught)
        self._interval = self._countdown = max(1, min(max(wishes), 2 * self._interval))
        self._voted_at = time.monotonic()
        self._waited_seconds = self._voted_at - start
        return self.signal is not None or any(troubles)

    def _agree(self, caught: Sequence[int]) -> None:
        self.signal = signal.Signals(max(caught)) if any(caught) else None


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

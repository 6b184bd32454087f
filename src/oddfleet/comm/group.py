"""`Group`: the ranks of one trainer, which act and fail together.

All talk happens inside a named `call`, and every message carries that name and a topic, so ranks that do different
things find out from the first message. A rank that fails posts one notice with its cause and aborts its lanes; every
other rank does the same when it reads that. The notices mark the same point in all streams of messages, so the
group can start afresh from there, to retry or for the next call.
"""

import contextlib
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import torch
from torch.distributed import Work

from oddfleet.comm.lane import Lane
from oddfleet.comm.lines import Line, Lines, Message
from oddfleet.spec.errors import Error, PeerError, Retry

T = TypeVar("T")

_GLANCE_SECONDS = 0.1  # How often a rank that waits for a tensor looks for bad news.
_ANSWER_SECONDS = 1  # A rank that is waiting answers a notice within this time. One that doesn't is the one at fault.
_NEWS_SECONDS = 5  # How long the reason for a broken transfer may take to arrive.
_LAST_TENSOR_SECONDS = 8  # A rank may leave once its own part is done, while its last tensor is still on the way.


class Member(NamedTuple):
    host: str
    device: str
    gpu_id: str
    backend: str


class Lanes(NamedTuple):
    """Two, since a pass's collectives may come before a bucket on one rank and after it on another."""

    blocking: Lane
    background: Lane


class Group:
    def __init__(
        self,
        rank: int,
        members: Sequence[Member],
        device: torch.device,
        backend: str,
        lines: Lines,
        open_lane: Callable[[str], Lane] | None,
        timeout_seconds: float,
    ) -> None:
        self.rank, self.size, self.members = rank, len(members), tuple(members)
        self.device, self.backend = device, backend
        self.bytes_sent = 0
        self.waited_seconds = 0.0
        self._lines, self._open_lane, self._timeout_seconds = lines, open_lane, timeout_seconds
        self._lanes: list[Lane] = []
        self._call: str | None = None
        self._round = 0
        self._aborted = False
        self._release = weakref.finalize(self, _release, lines, self._lanes)

    def name(self, rank: int) -> str:
        return f"{rank} ({self.members[rank].host})"

    @property
    def lanes(self) -> Lanes:
        return Lanes(*self._lanes)

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Something that all ranks do. If it raises on one, it raises on the others, with that cause."""
        if not self._release.alive:
            raise Error(f"{name} was called after close(). Make a new trainer.")
        if self._call is not None:
            raise Error(f"{name} was called inside {self._call}. Call it from the training loop.")
        self._call = name
        try:
            self._resume()
            yield
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self._call = None

    def retrying(self, attempt: Callable[[], T], recover: Callable[[set[str]], None]) -> T:
        """Repeat `attempt` on all ranks while any raises `Retry`. Between attempts, `recover` gets all reasons."""
        while True:
            try:
                return attempt()
            except Retry as retry:
                reasons = {retry.reason}
                self._abort(retry=retry.reason)
            self._await(lambda line: _notice(line) is not None)
            self._raise_known_cause(retries=False)
            recover(reasons | {notice["retry"] for notice in self._notices().values() if "retry" in notice})
            self._resume()

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's `value`, by rank. Other ranks' values have been through JSON."""
        return [message.head["value"] for message in self.exchange_bytes(topic, value, b"")]

    def exchange_bytes(self, topic: str, value: Any, body: bytes) -> list[Message]:
        """Like `exchange`, with a few kilobytes of raw data beside the value."""
        mine = Message({"call": self._call, "topic": topic, "value": value}, body)
        if self.size == 1:
            return [mine]
        self.bytes_sent += self._lines.post(mine)
        peers = self._lines.peers
        self._await(lambda line: bool(line.messages) and "topic" in line.messages[0].head and not line.unsent)
        messages = [mine if rank == self.rank else peers[rank].messages.popleft() for rank in range(self.size)]
        self._check_alike([message.head for message in messages])
        return messages

    def wait(self, work: Work) -> None:
        """Finish a collective of a lane, or raise with the rank that is at fault."""
        start = time.monotonic()
        while not _finished(work, self.backend):
            self._lines.pump(0)
            now = time.monotonic()
            lost = [line.lost_at for line in self._lines.peers.values() if line.lost_at is not None]
            if self._notices() or (lost and now > max(start, min(lost)) + _LAST_TENSOR_SECONDS):
                self._explain("A transfer was given up.", _NEWS_SECONDS)
            self._check_deadline(start)
        try:
            work.wait()
        except RuntimeError as error:
            self._explain(f"A transfer failed: {error}", _NEWS_SECONDS)
        self.waited_seconds += time.monotonic() - start

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks why this one will not go on."""
        if isinstance(error, PeerError):
            self._abort()
        else:
            cause = str(error) if isinstance(error, Error) else traceback.format_exception_only(error)[0].strip()
            self._abort(cause=f"failed in {self._call}: {cause}" if self._call else f"failed: {cause}")

    def close(self) -> None:
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _resume(self) -> None:
        """Pass the notices of a failure, if there was one, and open the lanes."""
        if self._aborted:
            self._await(lambda line: _notice(line) is not None)
            for line in self._lines.peers.values():
                while "topic" in line.messages.popleft().head:
                    pass
            self._aborted = False
            self._round += 1
        if self._open_lane is not None and not self._lanes:
            self.exchange("opening lanes")
            self._lanes += [self._open_lane(f"{name}/{self._round}") for name in Lanes._fields]

    def _abort(self, **notice: str) -> None:
        if self._aborted or not self._release.alive:
            return
        self._aborted = True
        self._lines.post(Message(notice))
        while self._lanes:
            self._lanes.pop().abort()

    def _await(self, ready: Callable[[Line], bool]) -> None:
        start = time.monotonic()
        while pending := [line for line in self._lines.peers.values() if not ready(line)]:
            if any(line.lost_at is not None or _notice(line) is not None for line in pending):
                self._explain("Another rank gave up.", _NEWS_SECONDS)
            self._check_deadline(start)
            self._lines.pump(_GLANCE_SECONDS)
        self.waited_seconds += time.monotonic() - start

    def _check_deadline(self, start: float) -> None:
        if time.monotonic() - start > self._timeout_seconds:
            self._explain(f"Rank {self.name(self.rank)} gave up after {self._timeout_seconds:g} s.", _ANSWER_SECONDS)

    def _check_alike(self, heads: Sequence[dict[str, Any]]) -> None:
        first = heads[0]
        for rank, head in enumerate(heads):
            if head["call"] != first["call"]:
                raise Error(
                    f"Rank {self.name(rank)} called {head['call']} while rank {self.name(0)} called {first['call']}. "
                    "Make every call to the trainer on every rank, in the same order."
                )
            if head["topic"] != first["topic"]:
                raise Error(
                    f"In {head['call']}, rank {self.name(rank)} reached {head['topic']} while rank {self.name(0)} "
                    f"reached {first['topic']}. Every rank must pass the same batch, train the same parameters, and "
                    "run the same BatchNorm layers and all_rows calls, whatever its rows."
                )

    def _notices(self) -> dict[int, dict[str, Any]]:
        return {rank: notice for rank, line in self._lines.peers.items() if (notice := _notice(line)) is not None}

    def _raise_known_cause(self, *, retries: bool) -> None:
        notices = self._notices()
        for rank, notice in notices.items():
            if "cause" in notice:
                raise PeerError(f"Rank {self.name(rank)} {notice['cause']}") from None
        for rank, line in self._lines.peers.items():
            if line.lost_at is not None and "symptom" not in notices.get(rank, {}):
                raise PeerError(
                    f"Rank {self.name(rank)} is gone, and rank {self.rank} needs it for {self._call}. Either its "
                    "process or its host died, or it finished without making this call, as every rank must."
                ) from None
        for notice in notices.values():
            if retries and "retry" in notice:
                raise Retry(notice["retry"]) from None

    def _explain(self, symptom: str, seconds: float) -> NoReturn:
        """Something went wrong elsewhere. Find out what, and raise it."""
        may_retry = not self._aborted
        self._abort(symptom=symptom)
        deadline = time.monotonic() + seconds
        while True:
            self._raise_known_cause(retries=may_retry)
            silent = [rank for rank in self._lines.peers if rank not in self._notices()]
            if not silent or time.monotonic() > deadline:
                break
            self._lines.pump(_GLANCE_SECONDS)
        if silent:
            raise PeerError(
                f"Rank {' and '.join(map(self.name, silent))} did not answer in {self._call}: it is frozen, or slower "
                f"than timeout={self._timeout_seconds:g} allows."
            ) from None
        symptoms = [symptom, *(notice.get("symptom", "") for notice in self._notices().values())]
        raise PeerError(f"The ranks lost each other in {self._call}. {' '.join(dict.fromkeys(symptoms))}") from None


def _notice(line: Line) -> dict[str, Any] | None:
    return next((message.head for message in line.messages if "topic" not in message.head), None)


def _finished(work: Work, backend: str) -> bool:
    """Wait for a moment at most."""
    if backend == "nccl":  # Its wait with a timeout would abort the communicator.
        time.sleep(0)
    else:
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=_GLANCE_SECONDS))
    return work.is_completed()


def _release(lines: Lines, lanes: list[Lane]) -> None:
    lines.close()
    while lanes:
        lanes.pop().close()

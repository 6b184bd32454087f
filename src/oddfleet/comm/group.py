"""`Group`: the ranks of one trainer, which act and fail together.

All talk happens inside a named `call`, and every message carries that name and a topic, so ranks that do different
things find out from the first message. A rank that fails posts one notice with its cause and aborts its lanes; every
other rank does the same when it reads that. The notices mark the same point in all streams of messages, so the
group can start afresh from there, to retry or for the next call.
"""

import contextlib
import json
import os
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import torch
from torch.distributed import Work

from oddfleet.comm.lane import Lane, abort_lanes
from oddfleet.comm.lines import Line, Lines, Message
from oddfleet.spec.errors import Error, PeerError, Retry

T = TypeVar("T")

_GLANCE_SECONDS = 0.1  # How often a rank that waits for a tensor looks for bad news.
_UNANNOUNCED_BYTES = 48_000
_LARGE = "\0 a large message follows"
_ADVANCE_SECONDS = 0.001
_ANSWER_SECONDS = 1  # A rank that is waiting answers a notice within this time. One that doesn't is the one at fault.
_NEWS_SECONDS = 5  # How long the reason for a broken transfer may take to arrive.
_LAST_TENSOR_SECONDS = 8  # A rank may leave once its own part is done, while its last tensor is still on the way.


class Member(NamedTuple):
    host: str
    device: str
    gpu_id: str
    backend: str


@dataclass
class Posted:
    """A message to all ranks, and once they have been collected, all of theirs."""

    mine: Message
    messages: list[Message] | None = None


# Two, since a pass's collectives may come before a bucket on one rank and after it on another.
BLOCKING, BACKGROUND = "blocking", "background"


class Group:
    def __init__(
        self,
        rank: int,
        members: Sequence[Member],
        device: torch.device,
        backend: str,
        lines: Lines,
        open_lane: Callable[[str, Sequence[int]], Lane] | None,
        timeout_seconds: float,
    ) -> None:
        self.rank, self.size, self.members = rank, len(members), tuple(members)
        self.device, self.backend = device, backend
        self.bytes_sent = self.messages_sent = 0
        self.waited_seconds = 0.0
        self.failures = 0
        """Each one ends all transfers that were under way."""
        self._lines, self._open_lane, self._timeout_seconds = lines, open_lane, timeout_seconds
        self._lane_ranks: dict[str, Sequence[int]] = dict.fromkeys((BLOCKING, BACKGROUND), range(self.size))
        self._lanes: dict[str, Lane] = {}
        self._posted: deque[Posted] = deque()
        self._meanwhile: Callable[[], None] | None = None
        self._call: str | None = None
        self._skipped: str | None = None
        self._aborted = False
        self._release = weakref.finalize(self, _release, lines, self._lanes, os.getpid())

    def alone(self) -> "Group":
        """A group of this rank only."""
        return Group(0, [self.members[self.rank]], self.device, self.backend, Lines({}), None, self._timeout_seconds)

    def name(self, rank: int) -> str:
        return f"{rank} ({self.members[rank].host})"

    def lane(self, name: str) -> Lane:
        return self._lanes[name]

    def open_lanes(self, ranks: Mapping[str, Sequence[int]]) -> None:
        """More lanes, each among some ranks. All ranks ask for the same ones."""
        self._lane_ranks |= ranks
        if self._open_lane is None:
            return
        self.exchange("opening lanes")
        try:
            for name, members in self._lane_ranks.items():
                if self.rank in members and name not in self._lanes:
                    self._lanes[name] = self._open_lane(f"{name}/{self.failures}", members)
        except RuntimeError as error:
            self._explain(f"The lanes could not be opened: {error}", _NEWS_SECONDS)
        # Or a rank that fails next would tear down a lane that another is still opening.
        self.exchange("the opened lanes")

    def working_seconds(self) -> float:
        """A clock that stands still while this rank waits for others."""
        return time.monotonic() - self.waited_seconds

    def count(self, bytes_sent: int) -> None:
        """Of one message or collective."""
        self.bytes_sent += bytes_sent
        self.messages_sent += bytes_sent > 0

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Something that all ranks do. If it raises on one, it raises on the others, with that cause."""
        if not self._release.alive:
            raise Error(f"{name} was called after close(). Make a new trainer.")
        if self._call is not None:
            raise Error(f"{name} was called inside {self._call}. Call it from the training loop.")
        self._call, self._skipped = name, None
        try:
            self._resume()
            self._lines.calls += 1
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
        """Like `exchange`, with raw data beside the value."""
        # What a busy rank's socket can't hold waits until that rank listens, or TCP would take it for dead.
        large = self.size > 1 and len(json.dumps(value)) + len(body) > _UNANNOUNCED_BYTES
        messages = self.collect(self.post(topic, _LARGE, b"") if large else self.post(topic, value, body))
        if any(isinstance(message.head["value"], str) and message.head["value"] == _LARGE for message in messages):
            messages = self.collect(self.post(topic, value, body))
        return messages

    def skip(self, topic: str) -> None:
        """This rank leaves out that exchange in this call, so one that waits in it would wait in vain."""
        self._skipped = topic

    def post(self, topic: str, value: Any, body: bytes) -> Posted:
        """The first half of an exchange, which doesn't wait. The second may come in a later call."""
        posted = Posted(Message({"call": self._call, "calls": self._lines.calls, "topic": topic, "value": value}, body))
        if self.size == 1:
            posted.messages = [posted.mine]
        else:
            self.count(self._lines.post(posted.mine))
            self._posted.append(posted)
        return posted

    def collect(self, posted: Posted) -> list[Message]:
        """Empty if a failure came in between."""
        peers = self._lines.peers
        while posted.messages is None and self._posted:
            self._await(lambda line: bool(line.messages) and "topic" in line.messages[0].head and not line.unsent)
            oldest = self._posted.popleft()
            messages = [
                oldest.mine if rank == self.rank else peers[rank].messages.popleft() for rank in range(self.size)
            ]
            for rank, message in enumerate(messages):
                self._check_alike(rank, message.head, 0, messages[0].head)
            oldest.messages = messages
        return posted.messages or []

    @contextlib.contextmanager
    def meanwhile(self, advance: Callable[[], None]) -> Iterator[None]:
        """Keep calling `advance` while an exchange waits, since other ranks may be waiting for what it starts."""
        self._meanwhile = advance
        try:
            yield
        finally:
            self._meanwhile = None

    def glance(self, since: float = 0) -> None:
        """Raise if another rank has failed, has been gone for a while `since` then, or waits in another call."""
        self._lines.pump(0)
        calls, now = self._lines.calls, time.monotonic()
        for rank, line in self._lines.peers.items():
            left_early = line.farewell is not None and line.farewell < calls
            died = line.farewell is None and line.lost_at and now > max(since, line.lost_at) + _LAST_TENSOR_SECONDS
            if left_early or died or _notice(line) is not None:
                self._explain("Another rank gave up.", _NEWS_SECONDS)
            if len(line.messages) > len(self._posted):
                head = line.messages[len(self._posted)].head
                astray = head["call"] != self._call or head["topic"] == self._skipped
                if head["calls"] < calls or (head["calls"] == calls and astray):
                    self._check_alike(rank, head, self.rank, {"call": self._call, "topic": "no such point"})

    def wait(self, work: Work) -> None:
        """Finish a collective of a lane, or raise with the rank that is at fault."""
        start = time.monotonic()
        while not _finished(work, self.backend):
            self.glance(start)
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
            self._lines.calls = 0
        if not self._lanes:
            self.open_lanes({})

    def _abort(self, **notice: str) -> None:
        if self._aborted or not self._release.alive:
            return
        self._aborted = True
        self.failures += 1
        self._posted.clear()
        self._lines.post(Message(notice))
        abort_lanes(list(self._lanes.values()))
        self._lanes.clear()

    def _await(self, ready: Callable[[Line], bool]) -> None:
        start = time.monotonic()
        while pending := [line for line in self._lines.peers.values() if not ready(line)]:
            if any(_has_left(line) or _notice(line) is not None for line in pending):
                self._explain("Another rank gave up.", _NEWS_SECONDS)
            self._check_deadline(start)
            if self._meanwhile:
                self._meanwhile()
            self._lines.pump(_ADVANCE_SECONDS if self._meanwhile else _GLANCE_SECONDS)
        self.waited_seconds += time.monotonic() - start

    def _check_deadline(self, start: float) -> None:
        if time.monotonic() - start > self._timeout_seconds:
            self._explain(f"Rank {self.name(self.rank)} gave up after {self._timeout_seconds:g} s.", _ANSWER_SECONDS)

    def _check_alike(self, rank: int, head: dict[str, Any], other_rank: int, other: dict[str, Any]) -> None:
        if head["call"] != other["call"]:
            raise Error(
                f"Rank {self.name(rank)} called {head['call']} while rank {self.name(other_rank)} called "
                f"{other['call']}. Make every call to the trainer on every rank, in the same order."
            )
        if head["topic"] != other["topic"]:
            raise Error(
                f"In {head['call']}, rank {self.name(rank)} reached {head['topic']} while rank {self.name(other_rank)} "
                f"reached {other['topic']}. Every rank must pass the same batch, train the same parameters, and run "
                "the same BatchNorm layers and all_rows calls, whatever its rows."
            )

    def _notices(self) -> dict[int, dict[str, Any]]:
        return {rank: notice for rank, line in self._lines.peers.items() if (notice := _notice(line)) is not None}

    def _raise_known_cause(self, *, retries: bool) -> None:
        notices = self._notices()
        for rank, notice in notices.items():
            if "cause" in notice:
                raise PeerError(f"Rank {self.name(rank)} {notice['cause']}") from None
        for rank, line in self._lines.peers.items():
            if _has_left(line) and "symptom" not in notices.get(rank, {}):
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


def _has_left(line: Line) -> bool:
    return line.lost_at is not None or line.farewell is not None


def _finished(work: Work, backend: str) -> bool:
    """Wait for a moment at most."""
    if backend == "nccl":  # Its wait with a timeout would abort the communicator.
        time.sleep(0)
    else:
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=_GLANCE_SECONDS))
    return work.is_completed()


def _release(lines: Lines, lanes: dict[str, Lane], owner: int) -> None:
    if os.getpid() != owner:  # A forked data worker shares the sockets, and must not speak on them.
        return
    lines.close()
    while lanes:
        lanes.popitem()[1].close()

"""`Communicator`: this rank's connections to all ranks of one trainer, which act and fail together.

All talk happens inside a named `call`, and every message carries that name and a topic, so ranks that do different
things find out from the first message. A rank that fails posts one notice with its cause and aborts its process groups;
every other rank does the same when it reads that. The notices mark the same point in all streams of messages, so the
ranks can start afresh from there, to retry or for the next call.
"""

import contextlib
import os
import time
import traceback
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch.distributed import HashStore, Work

from oddfleet import accelerator
from oddfleet.comm.connections import Connection, Connections, Endpoint, Message, NoConnection, open_connections
from oddfleet.comm.process_group import NoNCCL, ProcessGroups, Route
from oddfleet.config.errors import Cause, Error, PeerError, Replan, decode_cause, encode_cause
from oddfleet.config.fleet import Member
from oddfleet.timer import Timeline

_GLANCE_SECONDS = 0.1  # How often a rank that waits for a tensor looks for bad news.
_ADVANCE_SECONDS = 0.001
_ANSWER_SECONDS = 1  # A rank that is waiting answers a notice within this time. One that doesn't is the one at fault.
_NEWS_SECONDS = 5  # How long the reason for a broken transfer may take to arrive.
_LAST_TENSOR_SECONDS = 8  # A rank may leave once its own part is done, while its last tensor is still on the way.


@dataclass
class Posted:
    """A message to some ranks, and once they have been collected, all of theirs."""

    ranks: tuple[int, ...]
    mine: Message
    messages: list[Message] | None = None


class Communicator:
    def __init__(
        self,
        rank: int,
        members: Sequence[Member],
        device: torch.device,
        connections: Connections,
        process_groups: ProcessGroups,
        timeout_seconds: float,
    ) -> None:
        self.rank = rank
        self.members = tuple(members)
        self.connections = connections
        self.timeout_seconds = timeout_seconds
        self.device = device
        self.process_groups = process_groups
        self.bytes_sent = self.messages_sent = 0
        self.waited_seconds = 0.0
        """For which the device had nothing to do, since this rank waited for others."""
        self.failures = 0
        """Each one ends all transfers that were under way."""
        self.timeline = Timeline()
        self.routes: dict[str, Route] = {}
        """Of the process groups that are opened at the first call, and again after a failure."""
        self.current_call: str | None = None
        self.skipped: set[tuple[str, str]] = set()
        self.meanwhile: Callable[[], None] | None = None
        self._everyone = tuple(range(len(members)))
        self._posted: defaultdict[str, deque[Posted]] = defaultdict(deque)
        self._aborted = False
        self._is_stuck = False
        """Whether a transfer has outlived an abort."""
        self.close = weakref.finalize(self, _release, connections, self.process_groups, os.getpid())

    def name(self, rank: int) -> str:
        return f"{rank} ({self.members[rank].host})"

    def twin(self) -> "Communicator":
        """Another of the same ranks, on the host alone. It acts and fails apart from this one."""
        if len(self.members) == 1:
            return self.alone(accelerator.CPU)
        endpoints: list[Endpoint] = []

        def meet(endpoint: Endpoint) -> list[Endpoint]:
            endpoints.extend(Endpoint(*entry) for entry in self._exchange(self._everyone, "more lines", endpoint))
            return endpoints

        try:
            connections = open_connections(self.rank, self.members[self.rank].address, meet)
        except NoConnection as error:
            caller, listener = map(self.name, error.args[:2])
            self._explain(f"Rank {caller} could not open another line to rank {listener}.", _NEWS_SECONDS)
        return Communicator(
            self.rank,
            self.members,
            accelerator.CPU,
            connections,
            self.process_groups.on_host(endpoints[0].token),
            self.timeout_seconds,
        )

    def alone(self, device: torch.device) -> "Communicator":
        return lone_communicator(self.members[self.rank], device, self.timeout_seconds)

    def audience(self, ranks: Sequence[int]) -> str:
        """What tells the messages and process groups of some ranks from those of others."""
        return "" if len(ranks) == len(self.members) else ",".join(map(str, ranks))

    def open_process_groups(self, ranks: tuple[int, ...], routes: Mapping[str, Route]) -> None:
        """All of `ranks` ask for the same ones."""
        self.routes |= routes
        if len(self.members) == 1:
            return
        known = self._exchange(
            ranks, "opening process groups", [name for name in self.routes if name not in self.process_groups]
        )
        for name, route in list(self.routes.items()):
            if self.rank not in route.ranks or name in self.process_groups or not set(route.ranks) <= set(ranks):
                continue
            if not all(name in known[ranks.index(rank)] for rank in route.ranks):
                del self.routes[name]  # A failure came before all its ranks had asked for it.
                continue
            try:
                self.process_groups.open(name, route, self.failures, self.timeline, self.glance)
            except NoNCCL as error:
                self._explain(
                    f"NCCL could not connect the GPUs of ranks {' and '.join(map(self.name, route.ranks))}: {error}. "
                    "NCCL_DEBUG=INFO shows why. To do without it, use --backend gloo, or ODDFLEET_BACKEND=gloo.",
                    _NEWS_SECONDS,
                )
            except RuntimeError as error:
                self._explain(f"The process groups could not be opened: {error}", _NEWS_SECONDS)
        # Or a rank that fails next would tear down a process group that another is still opening.
        self._exchange(ranks, "the opened process groups", None)

    def close_process_groups(self, ranks: tuple[int, ...], names: Collection[str]) -> None:
        """For good. All of `ranks` do so, which include every rank of these process groups."""
        self._exchange(ranks, "closing process groups", None)  # Then nobody still waits for a tensor on them.
        for name in names:
            del self.routes[name]
        self.process_groups.close(names)

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        if not self.close.alive:
            raise Error(f"{name} was called after close(). Make a new trainer.")
        if self.current_call is not None:
            raise Error(f"{name} was called inside {self.current_call}. Call it from the training loop.")
        self.current_call = name
        self.skipped = set()
        try:
            self._resume()
            self.connections.calls += 1
            yield
        except Replan as replan:  # From a rank that was a call ahead, and has ended this one's last transfers.
            late = PeerError(f"Another rank had to repeat a pass (for {replan.cause}) before this one ended {name}.")
            self.fail(late)
            raise late from None
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self.current_call = None

    def agree_on_causes(self, cause: Cause) -> set[Cause]:
        # Every other rank reads this notice wherever it waits, raises `Replan` too, and comes here.
        self._abort(retry=encode_cause(cause))
        self._await(self._everyone, lambda connection: _notice(connection) is not None)
        self._raise_known_cause(retries=False)
        return {cause} | {decode_cause(notice["retry"]) for notice in self._notices().values() if "retry" in notice}

    def restart(self, causes: Collection[Cause]) -> None:
        self._resume()
        if self._is_stuck:
            raise Error(
                f"A pass has to be repeated (for {', '.join(map(str, causes))}), but Gloo on this system can't cancel "
                "the transfers that are under way, as it can on Linux. If memory ran out, set a smaller "
                "microbatch_size, and start again."
            )

    def post(self, ranks: tuple[int, ...], topic: str, value: Any, body: bytes) -> Posted:
        audience = self.audience(ranks)
        head = {
            "call": self.current_call,
            "calls": self.connections.calls,
            "topic": topic,
            "to": audience,
            "value": value,
        }
        posted = Posted(ranks, Message(head, body))
        if len(ranks) == 1:
            posted.messages = [posted.mine]
        else:
            self.bytes_sent += self.connections.post(posted.mine, ranks)
            self.messages_sent += 1
            self._posted[audience].append(posted)
        return posted

    def collect(self, posted: Posted) -> list[Message]:
        ranks = posted.ranks
        audience = posted.mine.head["to"]
        waiting = self._posted[audience]
        while posted.messages is None and waiting:
            self._await(ranks, lambda connection: _place(connection, audience) is not None and not connection.unsent)
            oldest = waiting.popleft()
            messages = [
                oldest.mine if rank == self.rank else _take(self.connections.peers[rank], audience) for rank in ranks
            ]
            for rank, message in zip(ranks, messages, strict=True):
                self._check_alike(rank, message.head, ranks[0], messages[0].head)
            oldest.messages = messages
        return posted.messages or []

    def glance(self, since: float = 0) -> None:
        self.connections.pump(0)
        self.timeline.poll()
        now = time.monotonic()
        for connection in self.connections.peers.values():
            left_early = connection.farewell is not None and connection.farewell < self.connections.calls
            died = (
                connection.farewell is None
                and connection.lost_at
                and now > max(since, connection.lost_at) + _LAST_TENSOR_SECONDS
            )
            if left_early or died or _notice(connection) is not None:
                self._explain("Another rank gave up.", _NEWS_SECONDS)
        self._check_unanswered()

    def wait(self, work: Work) -> None:
        start = accelerator.mark(self.device)
        while not _finished(work):
            self.glance(start.on_host)
            self._check_deadline(start.on_host)
        try:
            work.wait()
        except RuntimeError as error:
            self._explain(f"A transfer failed: {error}", _NEWS_SECONDS)
        self._waited(start)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, PeerError):
            self._abort()
        else:
            cause = str(error) if isinstance(error, Error) else traceback.format_exception_only(error)[0].strip()
            self._abort(cause=f"failed in {self.current_call}: {cause}" if self.current_call else f"failed: {cause}")

    def _exchange(self, ranks: tuple[int, ...], topic: str, value: Any) -> list[Any]:
        return [message.head["value"] for message in self.collect(self.post(ranks, topic, value, b""))]

    def _resume(self) -> None:
        """Pass the notices of a failure, if there was one, and open the process groups."""
        if self._aborted:
            self._await(self._everyone, lambda connection: _notice(connection) is not None)
            for connection in self.connections.peers.values():
                while "topic" in connection.messages.popleft().head:
                    pass
            self._aborted = False
            self.connections.calls = 0
        if not self.process_groups:
            self.open_process_groups(self._everyone, {})

    def _abort(self, **notice: object) -> None:
        if self._aborted or not self.close.alive:
            return
        self._aborted = True
        self.failures += 1
        self._posted.clear()
        self.connections.post(Message(notice))
        self._is_stuck |= not self.process_groups.abort()

    def _await(self, ranks: Sequence[int], ready: Callable[[Connection], bool]) -> None:
        start = accelerator.mark(self.device)
        connections = [self.connections.peers[rank] for rank in ranks if rank != self.rank]
        while pending := [connection for connection in connections if not ready(connection)]:
            if any(_has_left(connection) or _notice(connection) is not None for connection in pending):
                self._explain("Another rank gave up.", _NEWS_SECONDS)
            if not self._aborted:
                self._check_unanswered()
            self._check_deadline(start.on_host)
            if self.meanwhile:
                self.meanwhile()
            self.connections.pump(_ADVANCE_SECONDS if self.meanwhile else _GLANCE_SECONDS)
        self._waited(start)

    def _waited(self, start: accelerator.Moment) -> None:
        """The host runs ahead of a GPU. Until that has done what was queued before the wait, the rank still works."""
        with contextlib.suppress(RuntimeError):  # After an error on the GPU, which this must not replace.
            if start.is_past():
                end = accelerator.mark(self.device)
                seconds = end.seconds_since(start)
                self.waited_seconds += seconds
                self.timeline.waited(max(start.on_host, end.on_host - seconds), end.on_host)

    def _check_deadline(self, start: float) -> None:
        if time.monotonic() - start > self.timeout_seconds:
            self._explain(f"Rank {self.name(self.rank)} gave up after {self.timeout_seconds:g} s.", _ANSWER_SECONDS)

    def _check_unanswered(self) -> None:
        """Raise if a rank waits for a message that this one will never send."""
        calls = self.connections.calls
        for rank, connection in self.connections.peers.items():
            seen = Counter[str]()
            for head in _heads(connection):
                seen[head["to"]] += 1
                astray = head["call"] != self.current_call or (head["to"], head["topic"]) in self.skipped
                past = head["calls"] < calls or (head["calls"] == calls and astray)
                if past and seen[head["to"]] > len(self._posted[head["to"]]):
                    self._check_alike(rank, head, self.rank, {"call": self.current_call, "topic": "no such point"})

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
        return {
            rank: notice
            for rank, connection in self.connections.peers.items()
            if (notice := _notice(connection)) is not None
        }

    def _raise_known_cause(self, *, retries: bool) -> None:
        notices = self._notices()
        for rank, notice in notices.items():
            if "cause" in notice:
                raise PeerError(f"Rank {self.name(rank)} {notice['cause']}") from None
        for rank, connection in self.connections.peers.items():
            if _has_left(connection) and "symptom" not in notices.get(rank, {}):
                raise PeerError(
                    f"Rank {self.name(rank)} is gone, and rank {self.rank} needs it for {self.current_call}. Either "
                    "its process or its host died, or it finished without making this call, as every rank must."
                ) from None
        for notice in notices.values():
            if retries and "retry" in notice:
                raise Replan(decode_cause(notice["retry"])) from None

    def _explain(self, symptom: str, seconds: float) -> NoReturn:
        """Something went wrong elsewhere. Find out what, and raise it."""
        may_retry = not self._aborted
        self._abort(symptom=symptom)
        deadline = time.monotonic() + seconds
        while True:
            self._raise_known_cause(retries=may_retry)
            silent = [rank for rank in self.connections.peers if rank not in self._notices()]
            if not silent or time.monotonic() > deadline:
                break
            self.connections.pump(_GLANCE_SECONDS)
        if silent:
            raise PeerError(
                f"Rank {' and '.join(map(self.name, silent))} did not answer in {self.current_call}: it is frozen, or "
                f"slower than timeout={self.timeout_seconds:g} allows."
            ) from None
        symptoms = dict.fromkeys([symptom, *(notice.get("symptom", "") for notice in self._notices().values())])
        raise PeerError(f"The ranks lost each other in {self.current_call}. {' '.join(symptoms)}") from None


def lone_communicator(member: Member, device: torch.device, timeout_seconds: float) -> Communicator:
    """Of one rank, which never opens a process group."""
    return Communicator(
        0,
        [member],
        device,
        Connections({}),
        ProcessGroups(HashStore(), 0, [member], device, timeout_seconds),
        timeout_seconds,
    )


def _heads(connection: Connection) -> Iterator[dict[str, Any]]:
    """Of the messages before any notice."""
    for message in connection.messages:
        if "topic" not in message.head:
            return
        yield message.head


def _place(connection: Connection, audience: str) -> int | None:
    return next((place for place, head in enumerate(_heads(connection)) if head["to"] == audience), None)


def _take(connection: Connection, audience: str) -> Message:
    place = _place(connection, audience)
    assert place is not None
    message = connection.messages[place]
    del connection.messages[place]
    return message


def _notice(connection: Connection) -> dict[str, Any] | None:
    return next((message.head for message in connection.messages if "topic" not in message.head), None)


def _has_left(connection: Connection) -> bool:
    return connection.lost_at is not None or connection.farewell is not None


def _finished(work: Work) -> bool:
    """Wait for a moment at most."""
    if not work.is_completed():
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=_GLANCE_SECONDS))
    return work.is_completed()


def _release(connections: Connections, process_groups: ProcessGroups, owner: int) -> None:
    if os.getpid() != owner:  # A forked data worker shares the sockets, and must not speak on them.
        return
    connections.close()
    process_groups.close(process_groups.keys())

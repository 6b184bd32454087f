"""A contender's workers, one on each rank. The ranks give them the same orders, and end them all if one fails.

While the workers work, each rank watches its own for death, for a hang and for its memory, and a few times a second the
ranks tell each other how things stand. So a failure can't leave a worker waiting on another host.
"""

import contextlib
import json
import secrets
import socket
import time
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from oddfleet.comm.group import Group
from oddfleet.config.units import format_bytes
from oddfleet.launch.failure import Failure, first_cause, from_exit
from oddfleet.launch.fork_server import ForkServer
from oddfleet.system.limits import host_memory
from oddfleet.tools.bench.options import Setup

_GLANCE_SECONDS = 0.05
_GLANCES_A_MEETING = 5
_CAUSE_SECONDS = 2  # How long a failure that only follows from another waits for that one.
_SPARE_MEMORY = 0.03  # Of the machine. A worker is ended before less is left.


class Child(NamedTuple):
    pid: int
    connection: Connection


class Lost(Exception):
    """Raised on every rank, once the workers have been ended."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class WorkerPool:
    def __init__(
        self,
        group: Group,
        fork_server: ForkServer,
        setup: Setup,
        host_budget: int | None = None,
        *,
        apart: bool = False,
    ) -> None:
        """`host_budget` is what this rank's worker may add to its resident memory. Workers that are `apart` don't need
        each other, so the others go on if one fails."""
        self._group = group
        self._fork_server = fork_server
        self._setup = setup
        self._host_budget = host_budget
        self._apart = apart
        ours, theirs = socket.socketpair()
        with theirs:
            pid = fork_server.fork(setup.model, [theirs.fileno()])
        self._child: Child | None = Child(pid, Connection(ours.detach()))
        self._process = psutil.Process(pid)
        self._first_bytes = 0
        self._failure: Failure | None = None
        self.failures: list[Failure] = []
        """Of workers that are apart."""

    def begin(self) -> None:
        world = f"bench/{self._group.exchange('the name of the world', secrets.token_hex(8))[0]}"
        self._first_bytes = self._own_bytes()
        self.order("begin", setup=asdict(self._setup), world=world, rank=self._group.rank, size=self._group.size)

    def order(self, name: str, steps: int = 1, **arguments: Any) -> list[Any]:
        """Every worker's answer, by rank. It is None for one that is apart and has failed."""
        if self._child:
            with contextlib.suppress(OSError):  # Listening finds out why.
                self._child.connection.send_bytes(json.dumps([name, arguments]).encode())
        deadline = time.monotonic() + self._setup.timeout_seconds * steps
        answer = None
        lost_at = None
        while True:
            if answer is None and not self._failure:
                answer = self._listen(deadline)
            overdue = lost_at is not None and time.monotonic() > lost_at + _CAUSE_SECONDS
            states = self._group.exchange(name, [answer, self._failure and asdict(self._failure), overdue])
            self.failures = [Failure(**failure) for _, failure, _ in states if failure]
            settled = all(answer or failure for answer, failure, _ in states)
            cause = first_cause(self.failures)
            if cause and (not self._apart or len(self.failures) == len(states)):
                lost_at = lost_at or time.monotonic()
                if settled or not cause.secondary or any(overdue for _, _, overdue in states):
                    self.dismiss()
                    raise Lost(cause)
            elif settled:
                return [answer and answer["value"] for answer, _, _ in states]

    def give_up(self, reason: str, *, own: bool = True) -> None:
        """End this rank's worker. The reason names the rank if it is its `own`."""
        self._failure = Failure(self._group.rank if own else None, 1, reason, time.time())
        self.dismiss()

    def dismiss(self) -> int:
        child = self._child
        self._child = None
        if child is None:
            return 0
        with child.connection:
            return self._fork_server.end(child.pid)

    def _listen(self, deadline: float) -> dict[str, Any] | None:
        """For a moment."""
        assert self._child is not None
        for _ in range(_GLANCES_A_MEETING):
            if self._child.connection.poll(_GLANCE_SECONDS):
                return self._receive(self._child)
            reason = self._check_memory()
            if reason:
                self.give_up(reason)
                return None
        if time.monotonic() > deadline:
            reason = f"It hung, or is slower than --timeout {self._setup.timeout_seconds:g} allows."
            self.give_up(reason, own=self._apart)  # A worker that waits looks like the one that it waits for.
        return None

    def _receive(self, child: Child) -> dict[str, Any] | None:
        try:
            answer: dict[str, Any] = json.loads(child.connection.recv_bytes())
        except (EOFError, OSError):
            self._failure = from_exit(self._group.rank, self.dismiss())
            return None
        if "failure" in answer:
            self._failure = replace(Failure(**answer["failure"]), rank=self._group.rank)
            if self._apart:
                self.dismiss()
        elif reason := self._check_memory():
            self.give_up(reason)
        return None if self._failure else answer

    def _check_memory(self) -> str | None:
        taken = self._own_bytes() - self._first_bytes
        if self._host_budget and taken > self._host_budget:
            return f"It took {format_bytes(taken)} of memory, and the budget is {format_bytes(self._host_budget)}."
        total, free = host_memory()
        if free < min(_SPARE_MEMORY * total, taken):
            return f"It was stopped at {format_bytes(taken)}, with {format_bytes(free)} of the machine's memory left."
        return None

    def _own_bytes(self) -> int:
        """Without the libraries' code, which all workers share."""
        with contextlib.suppress(psutil.Error):
            memory = self._process.memory_info()
            return memory.rss - getattr(memory, "shared", 0)
        return 0

"""Exchanges of weights that go on beside training: the timetable of gossip, DiLoCo and SparseLoCo.

A method exchanges the model in fragments. One is under way at a time, for `delay` steps. When it lands, a replica takes
the method's result, and keeps what it has learnt since the fragment left.

If another replica is late with it, this one goes on for up to `patience` more steps, and the next fragments queue up.
So all ranks send the same ones in the same order, each rank at steps of its own.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from oddfleet.comm.coroutines import Job
from oddfleet.comm.group import Group
from oddfleet.state.shard import Shard
from oddfleet.sync.local import LocalSync
from oddfleet.sync.reducers.base import widened


@dataclass
class Flight:
    due: int
    left_at: dict[str, Tensor]
    """This replica's weights when the fragment left."""
    change: dict[str, Tensor] = field(default_factory=dict)
    """The method's result, once it has arrived."""
    figures: dict[str, float] = field(default_factory=dict)
    """Of its compression."""


class StreamingSync(LocalSync):
    def __init__(
        self, group: Group, *, delay: int, patience: int, check_every: int, check_delay: int, site: Sequence[int] = ()
    ) -> None:
        super().__init__(group, check_every, check_delay, patience, site)
        self._delay = delay
        self._queue: deque[tuple[int, int]] = deque()
        """The fragments that are to leave, each with the step at which it is due to land."""
        self._flight: Flight | None = None
        self._job: Job[dict[str, Tensor]] | None = None
        self._arrivals = 0
        self._failures = group.failures
        self._figures: dict[str, float] = {}

    @abstractmethod
    def leaving(self, count: float) -> Iterable[int]:
        """The numbers of the fragments whose turn it is, after a step on terms of this weight."""

    def fragment(self, number: int) -> Sequence[Shard]:
        return self.shards

    @abstractmethod
    async def exchange(self, number: int, flight: Flight) -> dict[str, Tensor]:
        """The fragment's result. What it changes in the method's state counts only on `commit`."""

    @abstractmethod
    def commit(self) -> dict[str, float]:
        """The latest exchange has arrived. Returns its figures."""

    def landed(self, name: str, result: Tensor) -> Tensor:
        """The weight of a replica that has learnt nothing since the fragment left."""
        return result

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        self._recover()
        if self._queue and list(shards) != list(self.shards):  # Other ranks have sent these as they were cut then.
            self.settle()
        super().begin(shards, factor, seed)

    def add(self, shard: Shard, last_pass: bool) -> None:
        super().add(shard, last_pass)
        if self._job:
            self._job.advance()

    def exchange_weights(self, count: float) -> None:
        self._figures = {}
        self._queue.extend((number, self.round + self._delay) for number in self.leaving(count))
        while self._can_land():
            self._land()
            if not self._queue:
                break
            self._send()

    def settle(self) -> None:
        """Catch up with the ranks that have sent more. A fragment that arrives early still lands at its own step."""
        self._recover()
        self._receive()
        while self._queue:
            self._land()
            self._send()
            self._receive()
        if self._flight and self._flight.due <= self.round:
            self._land()

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        compression = {name: value for name, value in self._figures.items() if detailed or "/" not in name}
        return compression | super().diagnostics(detailed)

    def method_state(self) -> dict[str, Any]:
        self.settle()
        return {"flight": self._flight and vars(self._flight)}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        self._drop_if_failed()
        self._receive()
        while self._queue:  # Or the ranks would have started different numbers of collectives.
            self._send()
            self._receive()
        self._arrivals = 0
        self._flight = Flight(**state["flight"]) if state.get("flight") else None

    def _send(self) -> None:
        number, due = self._queue.popleft()
        left_at = {shard.name: widened(shard.tensor).clone() for shard in self.fragment(number) if shard.tensor.numel()}
        if left_at:
            flight = Flight(due, left_at)
            self._job = Job(self.group, self.exchange(number, flight))
            self._flight = flight

    def _can_land(self) -> bool:
        """Whether the fragment under way, if any, is due, and is either here or can't be put off any longer."""
        if self._job:
            self._job.advance()
        late_steps = self.round - self._flight.due if self._flight else self._patience
        if not 0 <= late_steps < self._patience:
            return late_steps >= 0
        # Waiting for up to a step's time keeps a slightly faster replica from running ever further ahead.
        is_here = self._job is None or self._job.ends_within(self.step_seconds)
        return all(self.peers.exchange("the arrival of a fragment", is_here))  # A site lands it as one.

    def _receive(self) -> None:
        if self._job and self._flight:
            self._flight.change = self._job.finish()
            self._job = None
            self._arrivals += 1
            self._flight.figures = self.commit()

    def _land(self) -> None:
        self._receive()
        flight = self._flight
        if flight is None:
            return
        self._flight = None
        self._figures = self._figures | flight.figures
        tensors = {shard.name: shard.tensor.detach() for shard in self.state}
        for name, result in flight.change.items():
            learnt = widened(tensors[name]) - flight.left_at[name]
            tensors[name].copy_(learnt.add_(self.landed(name, result.reshape(learnt.shape))))

    def _drop_if_failed(self) -> bool:
        """A failure ends a flight, which then leaves no trace."""
        if self._failures == self.group.failures:
            return False
        self._failures = self.group.failures
        self._queue.clear()
        if self._job:
            self._job = self._flight = None
        return True

    def _recover(self) -> None:
        """If a failure has ended a flight that some replicas had received, their states differ for good."""
        if not (self._drop_if_failed() and self._patience):
            return
        if len(set(self.group.exchange("the fragments that have arrived", self._arrivals))) > 1:
            self.load_method_state({})
            self.is_apart = True

"""DiLoCo: replicas take H steps alone, and an outer optimizer applies their mean change. Douillard et al. 2023.

With Δ = Σ cᵢ (anchor − xᵢ) / Σ cᵢ:  m ← β m + Δ, and anchor ← anchor − η (Δ + β m), or − η m without Nesterov.

The model goes in fragments that take turns, and each travels while training goes on for a few steps (Douillard et
al. 2025). When it lands, a replica moves to the new anchor and keeps what it has learnt since the fragment left.

One fragment is under way at a time. If another replica is late with it, this one goes on for some more steps, and the
next fragments queue up. So all ranks send the same ones in the same order, each rank at steps of its own.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import Job, open_process_group, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.config.local_syncs import DiLoCo, OuterStep
from oddfleet.state.shard import Shard, in_parts
from oddfleet.sync.local import LocalSync
from oddfleet.sync.reducers.base import widened
from oddfleet.sync.reducers.error_feedback import Feedback
from oddfleet.sync.reducers.registry import make_reducer


@dataclass
class _Flight:
    due: int
    left_at: dict[str, Tensor]
    """This replica's weights when the fragment left."""
    change: dict[str, Tensor] = field(default_factory=dict)
    """The mean over the replicas, once it has arrived."""
    figures: dict[str, float] = field(default_factory=dict)
    """Of its compression."""


class OuterSync(LocalSync):
    """The fragments' timetable, and their anchors. A method says how the replicas' changes become one."""

    def __init__(
        self, options: OuterStep, group: Group, feedback: Feedback | None, site: Sequence[int], replicas: int
    ) -> None:
        """The ranks of this one's `site` are one of the `replicas`."""
        self._timetable = options
        self._delay = options.timetable()[1]
        super().__init__(group, options.check_every(), self._delay, options.patience or 0, site)
        self._replicas = replicas
        self._feedback = feedback
        self._anchors: dict[str, Tensor] = {}
        self._momentum: dict[str, Tensor] = {}
        self._counts: list[float] = []
        """For each fragment, the weight of this replica's terms since it last left."""
        self._queue: deque[tuple[int, int]] = deque()
        """The fragments that are to leave, each with the step at which it is due to land."""
        self._flight: _Flight | None = None
        self._job: Job[dict[str, Tensor]] | None = None
        self._arrivals = 0
        self._failures = group.failures
        self._figures: dict[str, float] = {}

    @abstractmethod
    async def mean_change(self, changes: dict[str, Tensor], count: float) -> dict[str, Tensor]:
        """From each anchor − x, which it may edit, and the weight of this replica's terms."""

    def outer_step(self, name: str, change: Tensor) -> Tensor:
        """What the outer rate multiplies."""
        return change

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        self._recover()
        super().begin(shards, factor, seed)
        for shard in shards:
            if shard.name not in self._anchors:
                self._anchors[shard.name] = widened(shard.tensor).clone()
        if not self._counts:
            entries = sum(shard.tensor.numel() for shard in shards)
            self._counts = [0.0] * self._timetable.fragments_for(entries, self._replicas)

    def add(self, shard: Shard, last_pass: bool) -> None:
        super().add(shard, last_pass)
        if self._job:
            self._job.advance()

    def exchange_weights(self, count: float) -> None:
        self._counts = [earlier + count for earlier in self._counts]
        self._figures = {}
        every = self._timetable.every
        for number in range(len(self._counts)):
            if (self.round - (number + 1) * every // len(self._counts)) % every == 0:
                self._queue.append((number, self.round + self._delay))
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

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        compression = {name: value for name, value in self._figures.items() if detailed or "/" not in name}
        return compression | super().diagnostics(detailed)

    def method_state(self) -> dict[str, Any]:
        self.settle()
        state = {"anchors": self._anchors, "momentum": self._momentum, "counts": self._counts}
        feedback = self._feedback.state_dict() if self._feedback else {}
        return state | {"flight": self._flight and vars(self._flight), "feedback": feedback}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        self._drop_if_failed()
        self._receive()
        while self._queue:  # Or the ranks would have started different numbers of collectives.
            self._send()
            self._receive()
        self._arrivals = 0
        self._anchors = state.get("anchors", {})
        self._momentum = state.get("momentum", {})
        self._counts = state.get("counts", [])
        self._flight = _Flight(**state["flight"]) if state.get("flight") else None
        if self._feedback:
            self._feedback.load_state_dict(state.get("feedback", {}))

    def _send(self) -> None:
        number, due = self._queue.popleft()
        ends = [(part + 1) / len(self._counts) for part in range(len(self._counts))]
        fragment = in_parts(self.shards, ends, keep_empty=True)[number]
        if left_at := {shard.name: widened(shard.tensor).clone() for shard in fragment if shard.tensor.numel()}:
            changes = {name: self._anchors[name] - tensor for name, tensor in left_at.items()}
            self._job = Job(self.group, self.mean_change(changes, self._counts[number]))
            self._flight = _Flight(due, left_at)
        self._counts[number] = 0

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
            if self._feedback:
                self._flight.figures = self._feedback.diagnostics(detailed=True)
                self._feedback.commit()
                self._feedback.discard()

    def _land(self) -> None:
        self._receive()
        flight = self._flight
        if flight is None:
            return
        self._flight = None
        self._figures = self._figures | flight.figures
        tensors = {shard.name: shard.tensor.detach() for shard in self.state}
        for name, mean in flight.change.items():
            anchor = self._anchors[name]
            anchor.sub_(self.outer_step(name, mean.reshape(anchor.shape)), alpha=self._timetable.outer_lr)
            tensors[name].copy_(anchor + (widened(tensors[name]) - flight.left_at[name]))

    def _drop_if_failed(self) -> bool:
        """A failure ends a flight. Its change is still between the anchor and the weights, for its next turn."""
        if self._failures == self.group.failures:
            return False
        self._failures = self.group.failures
        self._queue.clear()
        if self._job:
            self._job = self._flight = None
            if self._feedback:
                self._feedback.discard()
        return True

    def _recover(self) -> None:
        """If a failure has ended a flight that some replicas had received, their anchors differ for good."""
        if not (self._drop_if_failed() and self._patience):
            return
        if len(set(self.group.exchange("the fragments that have arrived", self._arrivals))) > 1:
            self.load_method_state({})
            self.is_apart = True


class DiLoCoSync(OuterSync):
    def __init__(self, options: DiLoCo, group: Group) -> None:
        self._options = options
        open_process_group(group)
        feedback = Feedback(options.reducer, make_reducer(options.reducer), group) if options.reducer else None
        super().__init__(options, group, feedback, [group.rank], group.size)

    async def mean_change(self, changes: dict[str, Tensor], count: float) -> dict[str, Tensor]:
        for change in changes.values():
            change.mul_(count)
        taken = {
            name: changes.pop(name) for name in list(changes) if self._feedback and self._feedback.takes(changes[name])
        }
        # What goes whole leaves at once, beside the count. Anything later has to wait for this rank to pass by.
        counted, *sums = await sum_tensors(
            self.group, [torch.tensor(count, dtype=torch.float64, device="cpu"), *changes.values()]
        )
        total = float(counted)
        if not total:
            return {}
        means = {name: summed.div_(total) for name, summed in zip(changes, sums, strict=True)}
        if self._feedback and taken:
            self._feedback.begin(self.seed, self.group.size * count / total)
            means |= await self._feedback.reduce({name: t.mul_(self.group.size / total) for name, t in taken.items()})
        return means

    def outer_step(self, name: str, change: Tensor) -> Tensor:
        beta = self._options.outer_momentum
        if not beta:
            return change
        momentum = self._momentum.setdefault(name, torch.zeros_like(change)).mul_(beta).add_(change)
        return change.add(momentum, alpha=beta) if self._options.nesterov else momentum

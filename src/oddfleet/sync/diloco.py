"""DiLoCo: replicas take H steps alone, and an outer optimizer applies their mean change. Douillard et al. 2023.

With Δ = Σ cᵢ (anchor − xᵢ) / Σ cᵢ:  m ← β m + Δ, and anchor ← anchor − η (Δ + β m), or − η m without Nesterov.

The model goes in fragments that take turns, and each travels while training goes on for a few steps (Douillard et
al. 2025). When it lands, a replica moves to the new anchor and keeps what it has learnt since the fragment left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import Job, open_process_group, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.config.local_syncs import DiLoCo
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


class DiLoCoSync(LocalSync):
    def __init__(self, options: DiLoCo, group: Group) -> None:
        self._options = options
        (self._fragments, self._delay) = options.timetable()
        super().__init__(group, options.every, self._delay)
        open_process_group(group)
        self._feedback = options.reducer and Feedback(options.reducer, make_reducer(options.reducer), group)
        self._anchors: dict[str, Tensor] = {}
        self._momentum: dict[str, Tensor] = {}
        self._counts = [0.0] * self._fragments
        """The weight of this rank's terms since each fragment last left."""
        self._flight: _Flight | None = None
        self._job: Job[dict[str, Tensor]] | None = None
        self._failures = 0
        self._figures: dict[str, float] = {}

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        super().begin(shards, factor, seed)
        for shard in shards:
            if shard.name not in self._anchors:
                self._anchors[shard.name] = widened(shard.tensor).clone()

    def add(self, shard: Shard, last_pass: bool) -> None:
        if job := self._under_way():
            job.advance()

    def exchange_weights(self, count: float) -> None:
        self._counts = [earlier + count for earlier in self._counts]
        self._figures = {}
        self._land_if_due()
        every = self._options.every
        for number in range(self._fragments):
            if (self.round - (number + 1) * every // self._fragments) % every == 0:
                self._send(number)
                self._land_if_due()

    def settle(self) -> None:
        """A fragment that arrives early still lands at its own step."""
        job = self._under_way()
        if job and self._flight:
            self._flight.change = job.finish()
            self._job = None
            if self._feedback:
                self._flight.figures = self._feedback.diagnostics(detailed=True)
                self._feedback.commit()
                self._feedback.discard()

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        compression = {name: value for name, value in self._figures.items() if detailed or "/" not in name}
        return compression | super().diagnostics(detailed)

    def method_state(self) -> dict[str, Any]:
        self.settle()
        state = {"anchors": self._anchors, "momentum": self._momentum, "counts": self._counts}
        feedback = self._feedback.state_dict() if self._feedback else {}
        return state | {"flight": self._flight and vars(self._flight), "feedback": feedback}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        self.settle()  # Or the ranks would have started different numbers of collectives.
        self._anchors = state.get("anchors", {})
        self._momentum = state.get("momentum", {})
        self._counts = state.get("counts", [0.0] * self._fragments)
        self._flight = _Flight(**state["flight"]) if state.get("flight") else None
        if self._feedback:
            self._feedback.load_state_dict(state.get("feedback", {}))

    def _under_way(self) -> Job[dict[str, Tensor]] | None:
        """A failure ends a flight. Its change is still between the anchor and the weights, for its next turn."""
        if self._job and self._failures != self.group.failures:
            self._job = self._flight = None
            if self._feedback:
                self._feedback.discard()
        return self._job

    def _send(self, number: int) -> None:
        ends = [(part + 1) / self._fragments for part in range(self._fragments)]
        if fragment := in_parts(self.shards, ends, keep_empty=True)[number]:
            left_at = {shard.name: widened(shard.tensor).clone() for shard in fragment}
            self._job = Job(self.group, self._mean_change(left_at, self._counts[number]))
            self._flight = _Flight(self.round + self._delay, left_at)
            self._failures = self.group.failures
        self._counts[number] = 0

    async def _mean_change(self, weights: dict[str, Tensor], count: float) -> dict[str, Tensor]:
        changes = {name: (self._anchors[name] - tensor).mul_(count) for name, tensor in weights.items()}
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

    def _land_if_due(self) -> None:
        if job := self._under_way():
            job.advance()
        flight = self._flight
        if flight is None or flight.due > self.round:
            return
        self.settle()
        self._flight = None
        self._figures = self._figures | flight.figures
        tensors = {shard.name: shard.tensor.detach() for shard in self.state}
        beta = self._options.outer_momentum
        for name, mean in flight.change.items():
            anchor = self._anchors[name]
            step = change = mean.reshape(anchor.shape)
            if beta:
                momentum = self._momentum.setdefault(name, torch.zeros_like(anchor)).mul_(beta).add_(change)
                step = change.add(momentum, alpha=beta) if self._options.nesterov else momentum
            anchor.sub_(step, alpha=self._options.outer_lr)
            tensors[name].copy_(anchor + (widened(tensors[name]) - flight.left_at[name]))

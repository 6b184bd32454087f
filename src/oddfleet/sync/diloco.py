"""DiLoCo: replicas take H steps alone, and an outer optimizer applies their mean change. Douillard et al. 2023.

With Δ = Σ cᵢ (anchor − xᵢ) / Σ cᵢ:  m ← β m + Δ, and anchor ← anchor − η (Δ + β m), or − η m without Nesterov.

The model goes in fragments that take turns, and each travels while training goes on (Douillard et al. 2025).
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import open_process_group, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.config.local_syncs import DiLoCo, OuterStep
from oddfleet.state.shard import Shard, in_parts
from oddfleet.sync.reducers.base import widened
from oddfleet.sync.reducers.error_feedback import Feedback
from oddfleet.sync.reducers.registry import make_reducer
from oddfleet.sync.streaming import Flight, StreamingSync


class OuterSync(StreamingSync):
    """The fragments' turns, and their anchors. A method says how the replicas' changes become one.

    If a failure ends a flight, its change is still between the anchor and the weights, for its next turn.
    """

    def __init__(
        self, options: OuterStep, group: Group, feedback: Feedback | None, site: Sequence[int], replicas: int
    ) -> None:
        """The ranks of this one's `site` are one of the `replicas`."""
        delay = options.timetable()[1]
        patience = options.patience or 0
        super().__init__(
            group, delay=delay, patience=patience, check_every=options.check_every(), check_delay=delay, site=site
        )
        self._timetable = options
        self._replicas = replicas
        self._feedback = feedback
        self._anchors: dict[str, Tensor] = {}
        self._counts: list[float] = []
        """For each fragment, the weight of this replica's terms since it last left."""

    @abstractmethod
    async def mean_change(self, changes: dict[str, Tensor], count: float) -> dict[str, Tensor]:
        """From each anchor − x, which it may edit, and the weight of this replica's terms."""

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        super().begin(shards, factor, seed)
        for shard in shards:
            if shard.name not in self._anchors:
                self._anchors[shard.name] = widened(shard.tensor).clone()
        if not self._counts:
            entries = sum(shard.tensor.numel() for shard in shards)
            self._counts = [0.0] * self._timetable.fragments_for(entries, self._replicas)

    def leaving(self, count: float) -> Iterable[int]:
        self._counts = [earlier + count for earlier in self._counts]
        every = self._timetable.every
        fragments = len(self._counts)
        return [number for number in range(fragments) if (self.round - (number + 1) * every // fragments) % every == 0]

    def fragment(self, number: int) -> Sequence[Shard]:
        ends = [(part + 1) / len(self._counts) for part in range(len(self._counts))]
        return in_parts(self.shards, ends, keep_empty=True)[number]

    async def exchange(self, number: int, flight: Flight) -> dict[str, Tensor]:
        if self._feedback:
            self._feedback.discard()  # What a failure has left.
        count = self._counts[number]
        self._counts[number] = 0
        return await self.mean_change({name: self._anchors[name] - x for name, x in flight.left_at.items()}, count)

    def commit(self) -> dict[str, float]:
        if self._feedback is None:
            return {}
        figures = self._feedback.diagnostics(detailed=True)
        self._feedback.commit()
        self._feedback.discard()
        return figures

    def landed(self, name: str, result: Tensor) -> Tensor:
        return self._anchors[name].sub_(result, alpha=self._timetable.outer_lr)

    def method_state(self) -> dict[str, Any]:
        state = super().method_state()
        feedback = self._feedback.state_dict() if self._feedback else {}
        return state | {"anchors": self._anchors, "counts": self._counts, "feedback": feedback}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        super().load_method_state(state)
        self._anchors = state.get("anchors", {})
        self._counts = state.get("counts", [])
        if self._feedback:
            self._feedback.load_state_dict(state.get("feedback", {}))


class DiLoCoSync(OuterSync):
    def __init__(self, options: DiLoCo, group: Group) -> None:
        self._options = options
        self._momentum: dict[str, Tensor] = {}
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

    def landed(self, name: str, result: Tensor) -> Tensor:
        beta = self._options.outer_momentum
        if beta:
            momentum = self._momentum.setdefault(name, torch.zeros_like(result)).mul_(beta).add_(result)
            result = result.add(momentum, alpha=beta) if self._options.nesterov else momentum
        return super().landed(name, result)

    def method_state(self) -> dict[str, Any]:
        return super().method_state() | {"momentum": self._momentum}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        super().load_method_state(state)
        self._momentum = state.get("momentum", {})

"""DiLoCo: replicas take H steps alone, and an outer optimizer applies their mean change. Douillard et al. 2023.

With Δ = Σ cᵢ (anchor − xᵢ) / Σ cᵢ:  m ← β m + Δ, and anchor ← anchor − η (Δ + β m), or − η m without Nesterov.

The model goes in fragments that take turns, and each travels while training goes on for a few steps (Douillard et
al. 2025). When it lands, a replica moves to the new anchor and keeps what it has learnt since the fragment left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import LANE, Job, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece, in_parts
from oddfleet.reducers.choose import make_reducer
from oddfleet.reducers.feedback import Feedback
from oddfleet.reducers.matrices import widened
from oddfleet.spec.local_syncs import DiLoCo
from oddfleet.sync.local import LocalSync


@dataclass(frozen=True)
class _Flight:
    due: int
    left_at: dict[str, Tensor]
    """This replica's weights when the fragment left."""
    job: Job[dict[str, Tensor]]
    failures: int


class DiLoCoSync(LocalSync):
    def __init__(self, options: DiLoCo, group: Group) -> None:
        self._options, (self._fragments, self._delay) = options, options.timetable()
        super().__init__(group, options.every, self._delay)
        group.open_lanes({LANE: range(group.size)})
        self._feedback = options.reducer and Feedback(options.reducer, make_reducer(options.reducer), group)
        self._anchors: dict[str, Tensor] = {}
        self._momentum: dict[str, Tensor] = {}
        self._counts = [0.0] * self._fragments
        """The weight of this rank's terms since each fragment last left."""
        self._flight: _Flight | None = None
        self._landed = False

    def begin(self, pieces: Sequence[Piece], factor: float, seed: int) -> None:
        super().begin(pieces, factor, seed)
        for piece in pieces:
            if piece.name not in self._anchors:
                self._anchors[piece.name] = widened(piece.tensor).clone()

    def add(self, piece: Piece, last_pass: bool) -> None:
        if flight := self._under_way():
            flight.job.advance()

    def exchange_weights(self, count: float) -> None:
        self._counts = [earlier + count for earlier in self._counts]
        self._landed = False
        self._land_if_due()
        every = self._options.every
        for number in range(self._fragments):
            if (self.round - (number + 1) * every // self._fragments) % every == 0:
                self._send(number)
                self._land_if_due()

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        compression = self._feedback.diagnostics(detailed) if self._feedback and self._landed else {}
        return compression | super().diagnostics(detailed)

    def method_state(self) -> dict[str, Any]:
        flight = self._under_way()
        # A fragment under way is stored as it arrives, and still lands at its own step.
        stored = flight and {"due": flight.due, "left_at": flight.left_at, "change": flight.job.finish()}
        state = {"anchors": self._anchors, "momentum": self._momentum, "counts": self._counts, "flight": stored}
        return state | {"feedback": self._feedback.state_dict() if self._feedback else {}}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        async def arrived(change: dict[str, Tensor]) -> dict[str, Tensor]:
            return change

        if flight := self._under_way():
            flight.job.finish()  # Or the ranks would have started different numbers of collectives.
        self._anchors, self._momentum = state.get("anchors", {}), state.get("momentum", {})
        self._counts, self._flight = state.get("counts", [0.0] * self._fragments), None
        if stored := state.get("flight"):
            job = Job(self.group, arrived(stored["change"]))
            self._flight = _Flight(stored["due"], stored["left_at"], job, self.group.failures)
        if self._feedback:
            self._feedback.load_state_dict(state.get("feedback", {}))

    def _under_way(self) -> _Flight | None:
        """A failure ends a flight. Its change is still between the anchor and the weights, for its next turn."""
        return self._flight if self._flight and self._flight.failures == self.group.failures else None

    def _send(self, number: int) -> None:
        ends = [(part + 1) / self._fragments for part in range(self._fragments)]
        if fragment := in_parts(self.pieces, ends, keep_empty=True)[number]:
            left_at = {piece.name: widened(piece.tensor).clone() for piece in fragment}
            job = Job(self.group, self._mean_change(left_at, self._counts[number]))
            self._flight = _Flight(self.round + self._delay, left_at, job, self.group.failures)
        self._counts[number] = 0

    async def _mean_change(self, weights: dict[str, Tensor], count: float) -> dict[str, Tensor]:
        (total,) = await sum_tensors(self.group, [torch.tensor(count, dtype=torch.float64)])
        if not float(total):
            return {}
        weight = self.group.size * count / float(total)
        changes = {name: (self._anchors[name] - tensor).mul_(weight) for name, tensor in weights.items()}
        taken = {
            name: changes.pop(name) for name in list(changes) if self._feedback and self._feedback.takes(changes[name])
        }
        sums = await sum_tensors(self.group, list(changes.values()))
        means = {name: summed.div_(self.group.size) for name, summed in zip(changes, sums, strict=True)}
        if self._feedback and taken:
            self._feedback.begin(self.seed, weight)
            means |= await self._feedback.reduce(taken)
            self._feedback.commit()
        return means

    def _land_if_due(self) -> None:
        if (flight := self._under_way()) is None:
            return
        if flight.due > self.round:
            flight.job.advance()
            return
        self._flight, self._landed = None, True
        tensors, beta = {piece.name: piece.tensor.detach() for piece in self.pieces}, self._options.outer_momentum
        for name, mean in flight.job.finish().items():
            anchor = self._anchors[name]
            step = change = mean.reshape(anchor.shape)
            if beta:
                momentum = self._momentum.setdefault(name, torch.zeros_like(anchor)).mul_(beta).add_(change)
                step = change.add(momentum, alpha=beta) if self._options.nesterov else momentum
            anchor.sub_(step, alpha=self._options.outer_lr)
            if name in tensors:
                tensors[name].copy_(anchor + (widened(tensors[name]) - flight.left_at[name]))

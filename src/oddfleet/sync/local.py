"""What gossip and DiLoCo share: each replica steps alone, and no step waits for the whole fleet.

Ranks still compare their batches and speeds. Each posts its latest tallies at a check, and reads the others' some
steps later, when the method's own transfers have made sure that all have posted.
"""

import contextlib
import dataclasses
import math
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.mesh import Posted
from oddfleet.comm.raw import from_bytes, host_bytes
from oddfleet.pieces.piece import Piece
from oddfleet.reducers.feedback import on_device
from oddfleet.rows.fingerprint import require_same_batch
from oddfleet.spec.tally import Tally, mean_loss, mean_metrics, total_count
from oddfleet.sync.consensus import averaged, sketch, sketched_distances
from oddfleet.sync.protocol import Sync

_CHECKED_STEPS = 6
_TRAINED = "the parameters that they train"


class LocalSync(Sync):
    local = True

    def __init__(self, group: Group, check_every: int, check_delay: int) -> None:
        self.group, self.peers = group, group.alone()
        self.pieces: Sequence[Piece] = ()
        self.seed = 0
        self.round = 0
        """Steps so far, skipped ones too."""
        self._check_every, self._check_delay = check_every, check_delay
        self._count = 0.0
        self._moving: set[str] = set()
        self._recent: deque[Tally] = deque(maxlen=_CHECKED_STEPS)
        self._checks: dict[int, Posted] = {}
        self._fleet: list[Tally] = []
        self._distances: dict[str, float] = {}
        self.state: Sequence[Piece] = ()
        """All parameters and buffers."""
        self._exchanging = self._apart = False
        group.sum_by_sites(BLOCKING, on_host=True)  # For the average model.

    @abstractmethod
    def exchange_weights(self, count: float) -> None:
        """The method's own work after a step, in which this rank trained on terms of this weight."""

    @abstractmethod
    def method_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_method_state(self, state: Mapping[str, Any]) -> None: ...

    def gradient_weight(self, share: float) -> float:
        return float(share > 0)

    def parameter_weight(self, share: float) -> float:
        """This replica's weight in the agreed model, given its share of all terms so far."""
        return share

    def begin(self, pieces: Sequence[Piece], factor: float, seed: int) -> None:
        self.group.glance()
        if list(pieces) != list(self.pieces):
            facts = dict.fromkeys((piece.name for piece in pieces), "trained")
            require_same(self.group, _TRAINED, facts, "Freeze and thaw the same ones on all.")
            self._moving |= facts.keys()
        else:
            self.group.skip(_TRAINED)
        self.pieces, self.seed = pieces, seed
        if self._apart:
            with self.agreed(pieces):
                means = [piece.tensor.detach() for piece in pieces]
            for piece, mean in zip(pieces, means, strict=True):
                piece.tensor.detach().copy_(mean)
            self._apart = False

    def finish(self, tally: Tally) -> list[Tally]:
        if not self._fleet:  # The ranks have only just met, so this one check can come before the update.
            fleet = [Tally(**fields) for fields in self.group.exchange("the end of the passes", vars(tally))]
            require_same_batch(self.group, [each.fingerprint for each in fleet], "at the first step")
            self._fleet = fleet
        self._recent.append(tally)
        if tally.rows:
            return [tally]
        # With no rows there is no loss of its own, so it reports the fleet's at the last check.
        metrics = {name: [mean, 1] for name, mean in mean_metrics(self._fleet).items()}
        return [dataclasses.replace(tally, count=1, loss_sum=mean_loss(self._fleet), metrics=metrics)]

    def conclude(
        self, tallies: list[Tally], updated: bool, state: Sequence[Piece], unstepped: Collection[str]
    ) -> list[list[Tally]]:
        count = total_count(tallies) if updated and tallies[0].rows else 0
        self.round, self._count, self.state, self._distances = self.round + 1, self._count + count, state, {}
        self._exchanging = True
        with torch.autocast(self.group.device.type, enabled=False):
            self.exchange_weights(count)
        self._exchanging = False
        if self.round % self._check_every == 0:
            body = bytes(host_bytes(sketch(self._changing(state))))
            self._checks[self.round + self._check_delay] = self.group.post("a check", [*map(vars, self._recent)], body)
            self._recent.clear()
        if self.round not in self._checks or not (messages := self.group.collect(self._checks.pop(self.round))):
            return []
        by_rank = [[Tally(**fields) for fields in message.head["value"]] for message in messages]
        steps = [list(step) for step in zip(*map(reversed, by_rank), strict=False)][::-1]
        for step in steps:
            require_same_batch(self.group, [tally.fingerprint for tally in step], f"shortly before step {self.round}")
        self._fleet = next((step for step in reversed(steps) if math.isfinite(mean_loss(step))), self._fleet)
        self._distances = sketched_distances(
            [from_bytes(m.body, torch.float32, (2, -1)) for m in messages], self.group.rank
        )
        return steps

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        if not detailed:
            return self._distances
        with self.agreed(self.state) as distances:
            return distances

    @contextlib.contextmanager
    def agreed(self, state: Sequence[Piece]) -> Iterator[dict[str, float]]:
        total = sum(self.group.exchange("the average model", self._count))
        share = self._count / total if total else 1 / self.group.size
        with averaged(self.group, self._changing(state), self.parameter_weight(share), share) as distances:
            yield distances

    def state_dict(self) -> dict[str, Any]:
        state = {"count": self._count, "moving": sorted(self._moving)}
        # A failure stops each rank wherever it is, and then their states don't fit together.
        rounds = self.group.exchange("the round", None if self._exchanging or self._apart else self.round)
        if None in rounds or len(set(rounds)) > 1:
            return state | {"apart": True}
        return state | {"round": self.round, **self.method_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.round, self._count = state.get("round", 0), state.get("count", 0.0)
        self.pieces, self._moving, self._checks, self._fleet = (), set(state.get("moving", ())), {}, []
        self._exchanging, self._apart = False, state.get("apart", False)
        if self._apart and self.group.rank == 0:
            warnings.warn(
                "The checkpoint was saved after a failure, with the ranks at different steps. The sync starts afresh, "
                "from the replicas' average model.",
                stacklevel=5,
            )
        self.load_method_state(on_device(state, self.group.device))

    def _changing(self, state: Sequence[Piece]) -> list[Piece]:
        """Frozen weights are alike on all ranks, and must stay so to the bit."""
        return [
            p
            for p in state
            if p.name in self._moving or p.tensor.requires_grad or not isinstance(p.tensor, nn.Parameter)
        ]

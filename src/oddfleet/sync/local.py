"""What gossip and DiLoCo share: each replica steps alone, and no step waits for the whole fleet.

Ranks still compare their batches and speeds. Each posts its latest statistics at a check, and reads the others' some
steps later, when the method's own transfers have made sure that all have posted.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet.accelerator import CPU, widest_float
from oddfleet.comm.collectives import make_buckets, require_same, summed
from oddfleet.comm.communicator import Posted
from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import checksum, from_bytes, host_bytes
from oddfleet.data.fingerprint import require_same_batch
from oddfleet.data.stats import StepStats, mean_loss, mean_metrics, total_count
from oddfleet.state.shard import Shard
from oddfleet.sync.base import Sync
from oddfleet.sync.reducers.base import in_chunks, widened
from oddfleet.sync.reducers.error_feedback import on_device

# The mean of the replicas' models, and a replica's distance from it, in the parameters and in the whole state.

_BUCKET_BYTES = 16_000_000
_INFINITE = 1e18
_SKETCH_SIZE = 127  # A prime, so that it has no period in common with a matrix. A distance comes out within about 6%.


@contextlib.contextmanager
def averaged(
    group: Group, state: Sequence[Shard], parameter_weight: float, buffer_weight: float
) -> Iterator[dict[str, float]]:
    """Put the weighted mean in place of each tensor, and give the distances. The weights sum to 1 over the ranks."""
    # What is alike already, such as a mask or a table of constants, must stay so to the bit.
    marks = zip(*group.exchange("what differs", [checksum(shard.tensor) for shard in state]), strict=True)
    tensors = {index: state[index].tensor for index, mark in enumerate(marks) if len(set(mark)) > 1}
    own = {index: tensor.data for index, tensor in tensors.items()}
    on_host = {index: tensor.cpu() for index, tensor in own.items()}  # Where they are summed, and float64 exists.
    wide = {
        index: widened(t) if t.is_floating_point() or t.is_complex() else t.double() for index, t in on_host.items()
    }
    squares = {True: 0.0, False: 0.0}
    try:
        for bucket in make_buckets(wide, _BUCKET_BYTES):
            for index, view in bucket.views.items():
                # With no weight it adds nothing, even if it is infinite, as a running minimum is at first.
                if weight := parameter_weight if isinstance(tensors[index], nn.Parameter) else buffer_weight:
                    torch.mul(wide[index], weight, out=view)
            bucket.flat.copy_(summed(group, "the average model", bucket.flat))
            for index, mean in bucket.views.items():
                if tensors[index].is_floating_point() or tensors[index].is_complex():
                    distance = _measurable(mean - wide[index], tensors[index]).norm()
                    squares[isinstance(tensors[index], nn.Parameter)] += float(distance) ** 2
                else:
                    mean.round_()
                tensors[index].data = mean.to(own[index].dtype, copy=True).to(own[index].device)
        yield _distances(squares[True], squares[False])
    finally:
        for index, tensor in tensors.items():
            tensor.data = own[index]


def sketch(state: Sequence[Shard]) -> Tensor:
    """A few random sums of the parameters, and of the buffers, whose distances are about those of the models."""
    device = state[0].tensor.device if state else CPU
    sums = torch.zeros(2, _SKETCH_SIZE, dtype=widest_float(device), device=device)
    for number, shard in enumerate(state):
        if shard.tensor.is_floating_point() and shard.tensor.numel():
            chunks = in_chunks(_measurable(widened(shard.tensor), shard.tensor), _SKETCH_SIZE)
            signs = _signs(len(chunks), number, chunks.device).to(chunks.dtype)
            with torch.autocast(chunks.device.type, enabled=False):
                sums[int(not isinstance(shard.tensor, nn.Parameter))] += (signs @ chunks).roll(number).to(sums.device)
    return sums.float().cpu()


def sketched_distances(sketches: Sequence[Tensor], rank: int) -> dict[str, float]:
    stacked = torch.stack(list(sketches)).double()
    return _distances(*(stacked[rank] - stacked.mean(0)).square().sum(1).tolist())


def _measurable(values: Tensor, of: Tensor) -> Tensor:
    """A buffer may rightly hold infinities, or numbers that stand for them."""
    return values if isinstance(of, nn.Parameter) else values.where(values.abs() < _INFINITE, 0)


@functools.cache
def _signs(count: int, seed: int, device: torch.device) -> Tensor:
    return (2 * torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed), device=CPU) - 1).to(
        device, torch.int8
    )


def _distances(of_parameters: float, of_buffers: float) -> dict[str, float]:
    return {
        "consensus_distance": math.sqrt(of_parameters),
        "state_consensus_distance": math.sqrt(of_parameters + of_buffers),
    }


_CHECKED_STEPS = 6
_TRAINED = "the parameters that they train"


class LocalSync(Sync):
    local = True

    def __init__(self, group: Group, check_every: int, check_delay: int) -> None:
        self.group = group
        self.peers = group.alone()
        self.shards: Sequence[Shard] = ()
        self.seed = 0
        self.round = 0
        """Steps so far, skipped ones too."""
        self._check_every = check_every
        self._check_delay = check_delay
        self._count = 0.0
        self._moving: set[str] = set()
        self._recent: deque[StepStats] = deque(maxlen=_CHECKED_STEPS)
        self._checks: dict[int, Posted] = {}
        self._fleet: list[StepStats] = []
        self._distances: dict[str, float] = {}
        self.state: Sequence[Shard] = ()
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

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        self.group.glance()
        if list(shards) != list(self.shards):
            facts = dict.fromkeys((shard.name for shard in shards), "trained")
            require_same(self.group, _TRAINED, facts, "Freeze and thaw the same ones on all.")
            self._moving |= facts.keys()
        else:
            self.group.skip(_TRAINED)
        self.shards = shards
        self.seed = seed
        if self._apart:
            with self.agreed(shards):
                means = [shard.tensor.detach() for shard in shards]
            for shard, mean in zip(shards, means, strict=True):
                shard.tensor.detach().copy_(mean)
            self._apart = False

    def finish(self, stats: StepStats) -> list[StepStats]:
        if not self._fleet:  # The ranks have only just met, so this one check can come before the update.
            fleet = [StepStats(**fields) for fields in self.group.exchange("the end of the passes", vars(stats))]
            require_same_batch(self.group, [each.fingerprint for each in fleet], "at the first step")
            self._fleet = fleet
        self._recent.append(stats)
        if stats.samples:
            return [stats]
        # With no samples there is no loss of its own, so it reports the fleet's at the last check.
        metrics = {name: [mean, 1] for name, mean in mean_metrics(self._fleet).items()}
        return [dataclasses.replace(stats, count=1, loss_sum=mean_loss(self._fleet), metrics=metrics)]

    def conclude(
        self, rank_stats: list[StepStats], updated: bool, state: Sequence[Shard], unstepped: Collection[str]
    ) -> list[list[StepStats]]:
        count = total_count(rank_stats) if updated and rank_stats[0].samples else 0
        self.round = self.round + 1
        self._count = self._count + count
        self.state = state
        self._distances = {}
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
        by_rank = [[StepStats(**fields) for fields in message.head["value"]] for message in messages]
        steps = [list(step) for step in zip(*map(reversed, by_rank), strict=False)][::-1]
        for step in steps:
            require_same_batch(self.group, [stats.fingerprint for stats in step], f"shortly before step {self.round}")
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
    def agreed(self, state: Sequence[Shard]) -> Iterator[dict[str, float]]:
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
        self.round = state.get("round", 0)
        self._count = state.get("count", 0.0)
        self.shards = ()
        self._moving = set(state.get("moving", ()))
        self._checks = {}
        self._fleet = []
        self._exchanging = False
        self._apart = state.get("apart", False)
        if self._apart and self.group.rank == 0:
            warnings.warn(
                "The checkpoint was saved after a failure, with the ranks at different steps. The sync starts afresh, "
                "from the replicas' average model.",
                stacklevel=5,
            )
        self.load_method_state(on_device(state, self.group.device))

    def _changing(self, state: Sequence[Shard]) -> list[Shard]:
        """Frozen weights are alike on all ranks, and must stay so to the bit."""
        return [
            p
            for p in state
            if p.name in self._moving or p.tensor.requires_grad or not isinstance(p.tensor, nn.Parameter)
        ]

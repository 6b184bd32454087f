"""What gossip, DiLoCo and SparseLoCo share: each replica steps alone, and no step waits for the whole fleet.

Ranks still compare their batches and speeds. Each posts its latest statistics at a check, and reads the others' some
steps later, when the method's own transfers have made sure that all have posted.
"""

import contextlib
import dataclasses
import functools
import json
import math
import warnings
import zlib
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
from oddfleet.comm.packing import in_chunks
from oddfleet.comm.raw import checksum, from_bytes, host_bytes
from oddfleet.config.fleet import Collective
from oddfleet.config.profile import Profile
from oddfleet.config.syncs import Exact
from oddfleet.data.fingerprint import require_same_batch
from oddfleet.data.stats import StepStats, mean_loss, mean_metrics, total_count
from oddfleet.state.shard import Shard
from oddfleet.sync.base import Sync
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.reducers.base import widened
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
_EARLY_CHECKS = (4, 8, 16, 32)  # The first shares are a guess, so checks that are rare come sooner at first.
_TRAINED = "the parameters that they train"


class LocalSync(Sync):
    local = True

    def __init__(
        self, group: Group, check_every: int, check_delay: int, patience: int = 0, site: Sequence[int] = ()
    ) -> None:
        """A rank may be `patience` steps ahead, beyond `check_delay`. Those of its `site` sum their gradients."""
        self.group = group
        self.peers = group.among(site) if len(site) > 1 else group.alone()
        self._inside = ExactSync(Exact(), self.peers) if len(site) > 1 else None
        self.step_seconds = 0.0
        """For which this rank computed in the latest step."""
        self.shards: Sequence[Shard] = ()
        self.seed = 0
        self.round = 0
        """Steps so far, skipped ones too."""
        self._check_every = check_every
        self._check_delay = check_delay
        self._patience = patience
        self._count = 0.0
        self._moving: set[str] = set()
        self._recent: deque[StepStats] = deque(maxlen=_CHECKED_STEPS)
        self._checks: dict[int, Posted] = {}
        self._fleet: list[StepStats] = []
        self._distances: dict[str, float] = {}
        self.state: Sequence[Shard] = ()
        """All parameters and buffers."""
        self._exchanging = False
        self.is_apart = False
        """Whether a failure has left the replicas with states that don't fit. The next step starts from their mean."""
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

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        if self._inside:
            self._inside.prepare(profile, None)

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
        if self.is_apart:
            with self.agreed(shards):
                means = [shard.tensor.detach() for shard in shards]
            for shard, mean in zip(shards, means, strict=True):
                shard.tensor.detach().copy_(mean)
            self.is_apart = False
        if self._inside:
            self._inside.begin(shards, factor, seed)

    def add(self, shard: Shard, last_pass: bool) -> None:
        if self._inside:
            self._inside.add(shard, last_pass)

    def finish(self, stats: StepStats) -> list[StepStats]:
        if not self._fleet:  # The ranks have only just met, so this one check can come before the update.
            fleet = [StepStats(**fields) for fields in self.group.exchange("the end of the passes", vars(stats))]
            require_same_batch(self.group, [each.fingerprint for each in fleet], "at the first step")
            self._fleet = fleet
        self._recent.append(stats)
        self.step_seconds = stats.busy_seconds
        rank_stats = self._inside.finish(stats) if self._inside else [stats]
        if any(each.samples for each in rank_stats):
            return rank_stats
        # With no samples there is no loss of its own, so it reports the fleet's at the last check.
        metrics = {name: [mean, 1] for name, mean in mean_metrics(self._fleet).items()}
        loss = mean_loss(self._fleet)
        return [dataclasses.replace(each, count=1, loss_sum=loss, metrics=metrics) for each in rank_stats]

    def conclude(
        self, rank_stats: list[StepStats], updated: bool, state: Sequence[Shard], unstepped: Collection[str]
    ) -> list[list[StepStats]]:
        count = total_count(rank_stats) if updated and any(stats.samples for stats in rank_stats) else 0
        self.round = self.round + 1
        self._count = self._count + count / self.peers.size
        self.state = state
        self._distances = {}
        self._exchanging = True
        with torch.autocast(self.group.device.type, enabled=False):
            self.exchange_weights(count)
        self._exchanging = False
        if self.round % self._check_every == 0 or (self.round in _EARLY_CHECKS and 2 * self.round < self._check_every):
            self._post_check()
        return self._read_check(self._checks.pop(self.round)) if self.round in self._checks else []

    def _post_check(self) -> None:
        """Compressed, or under the sparsest syncs the checks would be much of the traffic."""
        recent = json.dumps([*map(vars, self._recent)]).encode()
        self._recent.clear()
        body = zlib.compress(recent + bytes(host_bytes(sketch(self._changing(self.state)))))
        lead = min(self._patience, self.round // 4)  # The first shares are worth a wait.
        self._checks[self.round + self._check_delay + lead] = self.group.post("a check", len(recent), body)

    def _read_check(self, posted: Posted) -> list[list[StepStats]]:
        by_rank = []
        sketches = []
        for message in self.group.collect(posted):
            body = zlib.decompress(message.body)
            by_rank.append([StepStats(**fields) for fields in json.loads(body[: message.head["value"]])])
            sketches.append(from_bytes(body[message.head["value"] :], torch.float32, (2, -1)))
        if not by_rank:  # A failure came in between.
            return []
        steps = [list(step) for step in zip(*map(reversed, by_rank), strict=False)][::-1]
        for step in steps:
            require_same_batch(self.group, [stats.fingerprint for stats in step], f"shortly before step {self.round}")
        self._fleet = next((step for step in reversed(steps) if math.isfinite(mean_loss(step))), self._fleet)
        self._distances = sketched_distances(sketches, self.group.rank)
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
        rounds = self.group.exchange("the round", None if self._exchanging or self.is_apart else self.round)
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
        self.is_apart = state.get("apart", False)
        if self.is_apart and self.group.rank == 0:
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

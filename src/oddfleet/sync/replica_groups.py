"""`ReplicaGroups`, which wraps every sync. A shard is synced by its replica group: its holder in each replica.

Several ranks of one replica may hold a shard too. If they work on different samples, they are replicas of it like any
others, and its replica group is the whole fleet. Otherwise their gradients are parts of one, and are first summed
exactly.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from oddfleet.comm.group import Group
from oddfleet.config.fleet import Collective
from oddfleet.config.local_syncs import DiLoCo, Gossip
from oddfleet.config.profile import Profile
from oddfleet.config.syncs import Exact, ReducerOptions, SyncOptions
from oddfleet.data.stats import StepStats, merged
from oddfleet.state.shard import Shard
from oddfleet.sync.base import Sync
from oddfleet.sync.compressed import CompressedSync
from oddfleet.sync.diloco import DiLoCoSync
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.gossip import GossipSync


class ShardTraits(Protocol):
    """What a layout says of its shards, and of those that several ranks of one replica hold."""

    data_parallel: bool
    already_summed: Collection[str]
    offloaded: bool


class _ReplicaGroup:
    """A sync among some ranks, to which it seems that they are all, and that each shard has a name of its own."""

    def __init__(self, sync: Sync, size: int) -> None:
        self.sync = sync
        self._ranks = tuple(range(size))
        self.trained: dict[Shard, Shard] = {}
        self.rank_stats: list[StepStats] = []

    def seen(self, shard: Shard) -> Shard:
        return self.trained.get(shard) or dataclasses.replace(shard, name=shard.label, ranks=self._ranks)

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        self.trained = {shard: self.seen(shard) for shard in shards}
        self.sync.begin(list(self.trained.values()), factor, seed)


class ReplicaGroups(Sync):
    def __init__(self, make: Callable[[Group], Sync], group: Group, replica: Group, traits: ShardTraits) -> None:
        self._traits = traits
        self._replica = replica
        self._replicas = group.size // replica.size
        counterparts = group.among(range(replica.rank, group.size, replica.size))
        alone = counterparts.size == 1 < group.size  # Then there is nothing to save by a lossy sync.
        self._across = _ReplicaGroup(
            ExactSync(Exact(), counterparts) if alone else make(counterparts), counterparts.size
        )
        self._fleet = _ReplicaGroup(make(group), group.size) if traits.data_parallel and replica.size > 1 else None
        self._inside = _ReplicaGroup(ExactSync(Exact(), replica), replica.size)
        self._replica_groups = [self._across, *([self._fleet] if self._fleet else [])]
        self.local = any(replica_group.sync.local for replica_group in self._replica_groups)
        self.sends_gradients = any(replica_group.sync.sends_gradients for replica_group in self._replica_groups)
        self.peers = replica if self.local else group
        # A gradient is complete at other points of the passes on other ranks. NCCL needs one order for all that the
        # layout and the replica groups launch, so there the replica groups send only once the passes are over, one
        # after the other.
        self._overlaps = replica.size == 1 or not group.uses_nccl

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        for replica_group in [*self._replica_groups, self._inside]:
            replica_group.sync.prepare(profile, link)

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        for replica_group in self._replica_groups:
            replica_group.begin(
                [shard for shard in shards if self._replica_group_of(shard) is replica_group], factor, seed
            )
        summed = self._traits.already_summed
        inside = [shard for shard in self._across.trained if self._is_repeated(shard) and shard.name not in summed]
        if inside or self._inside.trained:
            self._inside.begin(inside, factor, seed)

    def counted(self, count: float) -> None:
        if self._fleet or self._replica.size == 1:
            (self._fleet or self._across).sync.counted(count)

    def add(self, shard: Shard, last_pass: bool) -> None:
        replica_group = self._inside if shard in self._inside.trained else self._replica_group_of(shard)
        if shard in replica_group.trained:
            replica_group.sync.add(replica_group.trained[shard], last_pass and self._overlaps)

    def finish(self, stats: StepStats) -> list[StepStats]:
        across = self._across
        if self._replica.size == 1:
            across.rank_stats = across.sync.finish(stats)
            return across.rank_stats
        if self._fleet:  # First, since other ranks may be waiting for what its last gradients start.
            self._fleet.rank_stats = self._fleet.sync.finish(dataclasses.replace(stats))
        if self._inside.trained:
            self._inside.sync.finish(StepStats(samples=1))
            for shard in self._inside.trained:
                across.sync.add(across.trained[shard], True)
        whole = merged([StepStats(**fields) for fields in self._replica.exchange("the end of its passes", vars(stats))])
        if self._fleet and self._fleet.sync.local:
            self._to_own_mean(self._fleet, stats, whole)
        across.rank_stats = across.sync.finish(whole)
        return across.rank_stats if self.local and not whole.samples else _by_rank(across.rank_stats)

    def gradient_weight(self, share: float) -> float:
        return self._across.sync.gradient_weight(share)

    def conclude(
        self, rank_stats: list[StepStats], updated: bool, state: Sequence[Shard], unstepped: Collection[str]
    ) -> list[list[StepStats]]:
        known = [
            replica_group.sync.conclude(
                replica_group.rank_stats, updated, self._seen_by(replica_group, state), unstepped
            )
            for replica_group in self._replica_groups
        ]
        return [_by_rank(step) for step in known[0]]

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        return {
            name: value
            for replica_group in self._replica_groups
            for name, value in replica_group.sync.diagnostics(detailed).items()
        }

    def settle(self) -> None:
        for replica_group in self._replica_groups:
            replica_group.sync.settle()

    @contextlib.contextmanager
    def agreed(self, state: Sequence[Shard]) -> Iterator[dict[str, float]]:
        with contextlib.ExitStack() as stack:
            distances = [
                stack.enter_context(replica_group.sync.agreed(self._seen_by(replica_group, state)))
                for replica_group in self._replica_groups
            ]
            yield {name: value for found in distances for name, value in found.items()}

    def state_dict(self) -> dict[str, Any]:
        state = self._across.sync.state_dict()
        more = self._fleet and self._fleet.sync.state_dict()
        return state | {"of the fleet": more} if more else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._across.sync.load_state_dict(state)
        if self._fleet:
            self._fleet.sync.load_state_dict(state.get("of the fleet", {}))

    def _is_repeated(self, shard: Shard) -> bool:
        return len(shard.ranks) > self._replicas

    def _replica_group_of(self, shard: Shard) -> _ReplicaGroup:
        return self._fleet if self._fleet and self._is_repeated(shard) else self._across

    def _seen_by(self, replica_group: _ReplicaGroup, shards: Sequence[Shard]) -> list[Shard]:
        if not replica_group.sync.local:  # Only those look at the weights.
            return []
        return [replica_group.seen(shard) for shard in shards if self._replica_group_of(shard) is replica_group]

    def _to_own_mean(self, replica_group: _ReplicaGroup, own: StepStats, whole: StepStats) -> None:
        """The trainer divides by the replica's count, and these shards step by the mean over this rank's samples."""
        weight = replica_group.sync.gradient_weight(own.samples / (whole.samples or 1)) / self.gradient_weight(1)
        for shard in replica_group.trained:
            if shard.tensor.grad is not None:
                shard.tensor.grad = shard.tensor.grad * (own.count and weight * whole.count / own.count)


def _by_rank(rank_stats: list[StepStats]) -> list[StepStats]:
    return [StepStats(**fields) for stats in rank_stats for fields in stats.parts] or rank_stats


_SYNCS: dict[type[SyncOptions], Callable[[Any, Group], Sync]] = {
    Exact: ExactSync,
    ReducerOptions: CompressedSync,
    Gossip: GossipSync,
    DiLoCo: DiLoCoSync,
}


def make_sync(options: SyncOptions, group: Group, replica: Group, traits: ShardTraits) -> Sync:
    """From a sync's options to the sync: the one that is entered for their class, or else for its nearest base."""
    make = next(_SYNCS[kind] for kind in type(options).__mro__ if kind in _SYNCS)

    def make_among(replica_group: Group) -> Sync:
        """A sync keeps its state on its group's device, which must be that of the shards."""
        return make(options, replica_group.on_host() if traits.offloaded else replica_group)

    sync = ReplicaGroups(make_among, group, replica, traits)
    has_replicas = group.size > (1 if traits.data_parallel else replica.size)
    if not has_replicas and not isinstance(options, Exact) and group.rank == 0:
        advice = "Start more ranks" if group.size == 1 else "Give the layout replicas=2 or more"
        warnings.warn(
            f"The sync {options} has no replicas to act on, so it saves nothing and may cost accuracy. {advice}, or "
            "use exact.",
            stacklevel=3,
        )
    return sync

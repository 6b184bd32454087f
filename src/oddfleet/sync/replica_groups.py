"""`ReplicaGroups`, which wraps every sync. A shard is synced by its replica group: its holder in each replica.

Several ranks of one replica may hold a shard too. If they work on different samples, they are replicas of it like any
others, and its replica group is all its holders. Otherwise their gradients are parts of one, and are first summed
exactly. So are those of a pipeline's stage under a local sync, since such ranks must step as one.

Where replicas are cut differently, a rank is in one group for each set of ranks with which it has shards in common.
All ranks go through their groups in one order, so none waits for another in a circle.
"""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.fleet import Collective
from oddfleet.config.local_syncs import DiLoCo, Gossip, SparseLoCo
from oddfleet.config.profile import Profile
from oddfleet.config.syncs import Exact, ReducerOptions, SyncOptions
from oddfleet.data.stats import StepStats, merged
from oddfleet.state.shard import Shard
from oddfleet.sync.base import Sync
from oddfleet.sync.compressed import CompressedSync
from oddfleet.sync.diloco import DiLoCoSync
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.gossip import GossipSync
from oddfleet.sync.sparseloco import SparseLoCoSync


class ShardTraits(Protocol):
    """What a layout says of its shards, and of those that several ranks of one replica hold."""

    data_parallel: bool
    already_summed: Collection[str]
    offloaded: bool
    holders: Mapping[str, tuple[int, ...]] | None


Ranks = tuple[int, ...]
"""Of the workers, replica by replica."""


class _ReplicaGroup:
    """A sync among some ranks, to which it seems that they are all, and that each shard has a name of its own."""

    def __init__(self, sync: Sync, ranks: Ranks) -> None:
        self.sync = sync
        self.ranks = ranks
        self.trained: dict[Shard, Shard] = {}
        self.rank_stats: list[StepStats] = []

    def seen(self, shard: Shard) -> Shard:
        ranks = tuple(range(len(self.ranks)))
        return self.trained.get(shard) or dataclasses.replace(shard, name=shard.label, ranks=ranks)

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        if shards != list(self.trained):
            self.trained = {shard: self.seen(shard) for shard in shards}
        self.sync.begin(list(self.trained.values()), factor, seed)


class _Way(NamedTuple):
    """Of a gradient: an exact sum inside its replica, if that needs one, and then its replica group."""

    inside: _ReplicaGroup | None
    across: _ReplicaGroup


class ReplicaGroups(Sync):
    """All ranks call each method, and the layout has placed its shards alike on all when they do."""

    def __init__(
        self, options: SyncOptions, group: Group, replica: Group, replicas: Sequence[Ranks], traits: ShardTraits
    ) -> None:
        self._options = options
        self._group = group
        self._replica = replica
        self._replicas = replicas
        self._traits = traits
        self._own = next(ranks for ranks in replicas if group.rank in ranks)
        self._made: dict[tuple[Ranks, bool], _ReplicaGroup] = {}
        self._prepared: tuple[Profile, Collective | None] = Profile(), None
        self._holders: object = None
        self._ways: dict[Ranks, _Way] = {}
        """By the holders, where the layout names them."""
        self._of_trained: dict[Shard, _Way] = {}
        self._inside: list[_ReplicaGroup] = []
        self._across: list[_ReplicaGroup] = []
        self._fleet: _ReplicaGroup | None = None
        has_replicas = len(replicas) > 1 or traits.data_parallel or group.size == 1
        self.local = options.steps_apart and has_replicas
        if traits.holders is None:
            self._across = [self._among(tuple(ranks[replica.rank] for ranks in replicas))]
            if replica.size > 1 and traits.data_parallel:
                self._fleet = self._among(tuple(range(group.size)))
            elif replica.size > 1:
                self._inside = [self._among(self._own, is_exact=True)]
        self.sends_gradients = any(each.sync.sends_gradients for each in [*self._across, self._fleet] if each)
        self.peers = replica if self.local else group
        if self.local and len(replicas) == group.size and self._across:  # The sync may join the ranks of a site.
            self.peers = self._across[0].sync.peers if self._across[0].sync.peers.size > 1 else replica
        # A gradient is complete at other points of the passes on other ranks. NCCL needs one order for all that the
        # layout and the replica groups launch, so there the replica groups send only once the passes are over, one
        # after the other.
        self._overlaps = len(replicas) == group.size or not group.uses_nccl

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        self._prepared = profile, link
        for replica_group in self._made.values():
            replica_group.sync.prepare(profile, link)

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        synced = self._synced()
        self._of_trained = {shard: self._way_of(shard) for shard in shards}
        for each in synced:
            each.begin([shard for shard, way in self._of_trained.items() if way.across is each], factor, seed)
        for each in self._inside:
            inside = [shard for shard, way in self._of_trained.items() if way.inside is each]
            if inside or each.trained:
                each.begin(inside, factor, seed)

    def counted(self, count: float) -> None:
        if self._traits.holders is None and (self._fleet or self._replica.size == 1):
            (self._fleet or self._across[0]).sync.counted(count)

    def add(self, shard: Shard, last_pass: bool) -> None:
        if way := self._of_trained.get(shard):
            first = way.inside or way.across
            first.sync.add(first.trained[shard], last_pass and self._overlaps)

    def finish(self, stats: StepStats) -> list[StepStats]:
        if self._replica.size == 1 and self._traits.holders is None:
            self._across[0].rank_stats = self._across[0].sync.finish(stats)
            return self._across[0].rank_stats
        if self._fleet:  # First, since other ranks may be waiting for what its last gradients start.
            self._fleet.rank_stats = self._fleet.sync.finish(dataclasses.replace(stats))
        for inside in self._inside:
            if inside.trained:
                inside.sync.finish(StepStats(samples=1))
            for shard in inside.trained:
                across = self._of_trained[shard].across
                across.sync.add(across.trained[shard], True)
        if self._traits.holders is not None and not self.local:
            return self._finish_by_holders(stats)
        whole = merged([StepStats(**fields) for fields in self._replica.exchange("the end of its passes", vars(stats))])
        if self._fleet and self._fleet.sync.local:
            self._to_own_mean(self._fleet, stats, whole)
        for across in self._across:
            across.rank_stats = across.sync.finish(dataclasses.replace(whole))
        rank_stats = self._across[0].rank_stats
        return rank_stats if self.local and not whole.samples else self._by_rank(rank_stats)

    def gradient_weight(self, share: float) -> float:
        return self._across[0].sync.gradient_weight(share) if self._across else 1

    def conclude(
        self, rank_stats: list[StepStats], updated: bool, state: Sequence[Shard], unstepped: Collection[str]
    ) -> list[list[StepStats]]:
        known = [
            replica_group.sync.conclude(replica_group.rank_stats, updated, seen, unstepped)
            for replica_group, seen in self._with_shards(state)
        ]
        return [self._by_rank(step) for step in known[0]] if self.local else [rank_stats]

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        return {name: value for each in self._synced() for name, value in each.sync.diagnostics(detailed).items()}

    def settle(self) -> None:
        for replica_group in self._synced():
            replica_group.sync.settle()

    @contextlib.contextmanager
    def agreed(self, state: Sequence[Shard]) -> Iterator[dict[str, float]]:
        with contextlib.ExitStack() as stack:
            distances = [stack.enter_context(each.sync.agreed(seen)) for each, seen in self._with_shards(state)]
            yield {name: value for found in distances for name, value in found.items()}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for replica_group in self._synced():
            key = self._key_of(replica_group)
            own = replica_group.sync.state_dict()
            state |= {key: own} if key and own else own
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for replica_group in self._synced():
            key = self._key_of(replica_group)
            replica_group.sync.load_state_dict(state.get(key, {}) if key else state)

    def _key_of(self, replica_group: _ReplicaGroup) -> str:
        """Under which checkpoints store its state."""
        if self._traits.holders is not None:
            return f"of ranks {' '.join(map(str, replica_group.ranks))}"
        return "of the fleet" * (replica_group is self._fleet)

    def _among(self, ranks: Ranks, *, is_exact: bool = False) -> _ReplicaGroup:
        """Those ranks all ask at once, the first time."""
        if (ranks, is_exact) not in self._made:
            group = self._replica if ranks == self._own else self._group.among(ranks)
            is_alone = len(ranks) == 1 < self._group.size  # Then there is nothing to save by a lossy sync.
            options = Exact() if is_exact or is_alone else self._options
            make = next(_SYNCS[kind] for kind in type(options).__mro__ if kind in _SYNCS)
            # A sync keeps its state on its group's device, which must be that of the shards.
            sync = make(options, group.on_host() if self._traits.offloaded else group)
            sync.prepare(*self._prepared)
            self._made[ranks, is_exact] = _ReplicaGroup(sync, ranks)
        return self._made[ranks, is_exact]

    def _synced(self) -> list[_ReplicaGroup]:
        """This rank's replica groups, for the shards that it has now."""
        holders = self._traits.holders
        if holders is not None and holders is not self._holders:
            ways = {ranks: self._ranks_on_the_way(ranks) for ranks in set(holders.values())}
            ways = {ranks: way for ranks, way in ways.items() if self._group.rank in ranks}
            inside = {
                ranks: self._among(ranks, is_exact=True) for ranks in sorted({w[0] for w in ways.values()} - {()})
            }
            across = {ranks: self._among(ranks) for ranks in sorted({way[1] for way in ways.values()})}
            self._ways = {ranks: _Way(inside.get(first), across[then]) for ranks, (first, then) in ways.items()}
            self._inside = list(inside.values())
            self._across = list(across.values())
            self._holders = holders
        return [*self._across, *filter(None, [self._fleet])]

    def _ranks_on_the_way(self, holders: Ranks) -> tuple[Ranks, Ranks]:
        """For a gradient of this rank, if it is among the holders: those of the exact sum, and the replica group."""
        by_replica = [tuple(rank for rank in ranks if rank in holders) for ranks in self._replicas]
        if not self._options.steps_apart:
            return (), tuple(itertools.chain(*by_replica))
        if len(set(map(len, by_replica))) > 1:
            raise Error(
                f"Under {self._options.name} each rank of a stage has a partner in every other replica, and a layer "
                "lies on more ranks in one replica than in another. Give all stages equally many ranks, or use a sync "
                "under which all ranks step together."
            )
        own = by_replica[self._replicas.index(self._own)]
        place = own.index(self._group.rank) if self._group.rank in own else 0
        return own if len(own) > 1 else (), tuple(ranks[place] for ranks in by_replica)

    def _way_of(self, shard: Shard) -> _Way:
        holders = self._traits.holders
        if holders is not None:
            return self._ways[holders[shard.name]]
        is_repeated = len(shard.ranks) > len(self._replicas)
        if is_repeated and self._fleet:
            return _Way(None, self._fleet)
        is_in_parts = is_repeated and shard.name not in self._traits.already_summed
        return _Way(self._inside[0] if is_in_parts else None, self._across[0])

    def _with_shards(self, state: Sequence[Shard]) -> list[tuple[_ReplicaGroup, list[Shard]]]:
        """Each replica group, with what it is to see of the model. Only local syncs look at that."""
        seen: dict[_ReplicaGroup, list[Shard]] = {replica_group: [] for replica_group in self._synced()}
        for shard in state if self.local and seen else ():
            if self._traits.holders is None or isinstance(shard.tensor, nn.Parameter):
                replica_group = self._way_of(shard).across
                seen[replica_group].append(replica_group.seen(shard))
                continue
            # Every rank has the buffers, so each group mixes them, and all to the same values. One may write them.
            for number, replica_group in enumerate(seen):
                tensor = shard.tensor.clone() if number else shard.tensor
                seen[replica_group].append(replica_group.seen(dataclasses.replace(shard, tensor=tensor)))
        return list(seen.items())

    def _finish_by_holders(self, stats: StepStats) -> list[StepStats]:
        """No one group has all replicas' statistics here, or each just once."""
        rank_stats = [StepStats(**fields) for fields in self._group.exchange("the end of all passes", vars(stats))]
        whole = merged([rank_stats[rank] for rank in self._own])
        for across in self._across:
            # Only a replica's last stage knows its count. The ranks of a stage take it to be theirs in equal parts.
            count = whole.count / sum(rank in self._own for rank in across.ranks)
            across.rank_stats = across.sync.finish(StepStats(samples=whole.samples, count=count))
        return rank_stats

    def _to_own_mean(self, replica_group: _ReplicaGroup, own: StepStats, whole: StepStats) -> None:
        """The trainer divides by the replica's count, and these shards step by the mean over this rank's samples."""
        weight = replica_group.sync.gradient_weight(own.samples / (whole.samples or 1)) / self.gradient_weight(1)
        for shard in replica_group.trained:
            if shard.tensor.grad is not None:
                shard.tensor.grad = shard.tensor.grad * (own.count and weight * whole.count / own.count)

    def _by_rank(self, of_replicas: list[StepStats]) -> list[StepStats]:
        """From the statistics of this rank's replica, or of all."""
        parts = [part for stats in of_replicas for part in [StepStats(**each) for each in stats.parts] or [stats]]
        if len(parts) < self._group.size or len(of_replicas) == self._group.size:
            return parts
        by_rank = dict(zip(itertools.chain(*self._replicas), parts, strict=True))
        return [by_rank[rank] for rank in range(self._group.size)]


_SYNCS: dict[type[SyncOptions], Callable[[Any, Group], Sync]] = {
    Exact: ExactSync,
    ReducerOptions: CompressedSync,
    Gossip: GossipSync,
    DiLoCo: DiLoCoSync,
    SparseLoCo: SparseLoCoSync,
}
"""A sync is made by the entry for its options' class, or else for their nearest base."""


def make_sync(
    options: SyncOptions, group: Group, replica: Group, replicas: Sequence[Ranks], traits: ShardTraits
) -> Sync:
    sync = ReplicaGroups(options, group, replica, replicas, traits)
    acts_on_stages = traits.holders is not None and not options.steps_apart
    has_replicas = len(replicas) > 1 or acts_on_stages or (traits.data_parallel and group.size > 1)
    if not has_replicas and not isinstance(options, Exact) and group.rank == 0:
        advice = "Start more ranks" if group.size == 1 else "Give the layout replicas=2 or more"
        warnings.warn(
            f"The sync {options} has no replicas to act on, so it saves nothing and may cost accuracy. {advice}, or "
            "use exact.",
            stacklevel=3,
        )
    return sync

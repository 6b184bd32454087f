"""From a sync's options to the sync."""

import warnings
from collections.abc import Callable
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.spec.local_syncs import DiLoCo, Gossip
from oddfleet.spec.syncs import Exact, ReducerOptions, SyncOptions
from oddfleet.sync.compressed import CompressedSync
from oddfleet.sync.diloco import DiLoCoSync
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.gossip.sync import GossipSync
from oddfleet.sync.protocol import Sync
from oddfleet.sync.teams import Repeats, Teams

_SYNCS: dict[type[SyncOptions], Callable[[Any, Group], Sync]] = {
    Exact: ExactSync,
    ReducerOptions: CompressedSync,
    Gossip: GossipSync,
    DiLoCo: DiLoCoSync,
}


def make_sync(options: SyncOptions, group: Group, replica: Group, repeats: Repeats) -> Sync:
    make = next(make for kind, make in _SYNCS.items() if isinstance(options, kind))

    def make_among(team: Group) -> Sync:
        """A sync keeps its state on its group's device, which must be that of the pieces."""
        return make(options, team.on_host() if repeats.offloaded else team)

    sync = Teams(make_among, group, replica, repeats)
    has_replicas = group.size > (1 if repeats.data_parallel else replica.size)
    if not has_replicas and not isinstance(options, Exact) and group.rank == 0:
        advice = "Start more ranks" if group.size == 1 else "Give the layout replicas=2 or more"
        warnings.warn(
            f"The sync {options} has no replicas to act on, so it saves nothing and may cost accuracy. {advice}, or "
            "use exact.",
            stacklevel=3,
        )
    return sync

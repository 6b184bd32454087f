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

_SYNCS: dict[type[SyncOptions], Callable[[Any, Group], Sync]] = {
    Exact: ExactSync,
    ReducerOptions: CompressedSync,
    Gossip: GossipSync,
    DiLoCo: DiLoCoSync,
}


def make_sync(options: SyncOptions, group: Group) -> Sync:
    sync = next(make for kind, make in _SYNCS.items() if isinstance(options, kind))(options, group)
    if group.size == 1 and not isinstance(options, Exact):
        warnings.warn(
            f"The sync {options} has no replicas to act on, so it saves nothing and may cost accuracy. Start more "
            "ranks, or use exact.",
            stacklevel=3,
        )
    return sync

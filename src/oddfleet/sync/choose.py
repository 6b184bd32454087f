"""From a sync's options to the sync."""

from collections.abc import Callable
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.spec.options import Exact, Options
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.protocol import Sync

_SYNCS: dict[str, Callable[[Any, Group], Sync]] = {Exact.name: ExactSync}


def make_sync(options: Options, group: Group) -> Sync:
    return _SYNCS[options.name](options, group)

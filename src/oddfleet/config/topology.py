"""`Topology`: which ranks work, how they are grouped into replicas of the model, their layout and their shares."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from oddfleet.config.errors import Error
from oddfleet.config.options import Data, LayoutOptions
from oddfleet.config.settings import parse_layout, parse_sync
from oddfleet.config.syncs import SyncOptions

_WITH_SHARES = " with shares "
_WITH_SYNC = " with sync "


@dataclass(frozen=True)
class Topology:
    """A rank that is in no replica is a spare: it holds nothing, and only hears how each step went."""

    world_size: int
    layout: LayoutOptions
    shares: tuple[float, ...] | None = None
    """Each worker's fraction of the work, if the user fixed it."""
    sync: SyncOptions | None = None
    """What `sync="auto"` has chosen with it."""

    @classmethod
    def of(
        cls,
        layout: LayoutOptions,
        world_size: int,
        shares: tuple[float, ...] | None = None,
        sync: SyncOptions | None = None,
    ) -> Self:
        """From a trainer's arguments, or a plan's."""
        workers = layout.working_ranks(world_size)
        if shares and any(share for rank, share in enumerate(shares) if rank not in workers):
            listed = "/".join(map(str, workers))
            raise Error(f"A rank outside ranks={listed} has a share above 0. Add it to ranks, or set its share to 0.")
        layout.replicas_among(len(workers))
        return cls(world_size, layout, shares and tuple(shares[rank] for rank in workers), sync)

    @functools.cached_property
    def workers(self) -> tuple[int, ...]:
        return self.layout.working_ranks(self.world_size)

    @functools.cached_property
    def replicas(self) -> tuple[tuple[int, ...], ...]:
        """The workers that hold each copy of the model between them. Workers are numbered from 0 here."""
        return self.layout.replicas_among(len(self.workers))

    @property
    def has_spares(self) -> bool:
        return len(self.workers) < self.world_size

    @property
    def splits_model(self) -> bool:
        return len(self.replicas) < len(self.workers)

    def by_rank(self, shares: Sequence[float]) -> tuple[float, ...]:
        """The workers' shares, with a 0 for each spare."""
        of_workers = dict(zip(self.workers, shares, strict=True))
        return tuple(of_workers.get(rank, 0.0) for rank in range(self.world_size))

    def without_shares(self) -> Self:
        return replace(self, shares=None)

    @property
    def name(self) -> str:
        """As checkpoints store it. Runs on equally many ranks that agree in this can have the same shards on each."""
        chosen = f"{_WITH_SYNC}{self.sync}" if self.sync else ""
        if isinstance(self.layout, Data) and not self.layout.ranks:
            return Data.name + chosen
        return f"{self.layout}{_WITH_SHARES}{self.shares and self.by_rank(self.shares)}{chosen}"


def choices_in(topology_name: str) -> tuple[LayoutOptions, SyncOptions | None]:
    placement, _, sync = topology_name.partition(_WITH_SYNC)
    return parse_layout(placement.partition(_WITH_SHARES)[0]), parse_sync(sync) if sync else None

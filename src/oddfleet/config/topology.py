"""`Topology`: which ranks work, how they are grouped into replicas of the model, and each one's layout and share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from oddfleet.config.errors import Error
from oddfleet.config.options import Data, LayoutOptions
from oddfleet.config.settings import parse_layout

_WITH_SHARES = " with shares "


@dataclass(frozen=True)
class Replica:
    """Some ranks that hold one copy of the model between them."""

    ranks: tuple[int, ...]
    layout: LayoutOptions
    shares: tuple[float, ...] | None = None
    """Each rank's fraction of the fleet's work, if the user fixed it."""


@dataclass(frozen=True)
class Topology:
    """A rank that is in no replica is a spare: it holds nothing, and only hears how each step went."""

    world_size: int
    replicas: tuple[Replica, ...]

    @classmethod
    def of(cls, layout: LayoutOptions, world_size: int, shares: tuple[float, ...] | None = None) -> Self:
        """From a trainer's arguments, or a plan's: equal replicas, each on a run of the layout's `ranks`."""
        workers = layout.working_ranks(world_size)
        if shares and any(share for rank, share in enumerate(shares) if rank not in workers):
            listed = "/".join(map(str, workers))
            raise Error(f"A rank outside ranks={listed} has a share above 0. Add it to ranks, or set its share to 0.")
        size = layout.replica_size(len(workers))
        replicas = []
        for first in range(0, len(workers), size):
            ranks = workers[first : first + size]
            replicas.append(Replica(ranks, layout, shares and tuple(shares[rank] for rank in ranks)))
        return cls(world_size, tuple(replicas))

    @property
    def workers(self) -> tuple[int, ...]:
        return tuple(rank for replica in self.replicas for rank in replica.ranks)

    @property
    def has_spares(self) -> bool:
        return len(self.workers) < self.world_size

    @property
    def is_uniform(self) -> bool:
        """Whether all replicas are laid out alike, on runs of ranks in order."""
        kinds = {(replica.layout, len(replica.ranks)) for replica in self.replicas}
        return len(kinds) == 1 and list(self.workers) == sorted(self.workers)

    @property
    def layout(self) -> LayoutOptions:
        """That of the first replica."""
        return self.replicas[0].layout

    @property
    def replica_size(self) -> int:
        """That of the first replica."""
        return len(self.replicas[0].ranks)

    @property
    def shares(self) -> tuple[float, ...] | None:
        """Of each worker, if they are fixed."""
        return tuple(share for replica in self.replicas for share in replica.shares or ()) or None

    def by_rank(self, shares: Sequence[float]) -> tuple[float, ...]:
        """The workers' shares, with a 0 for each spare."""
        of_workers = dict(zip(self.workers, shares, strict=True))
        return tuple(of_workers.get(rank, 0.0) for rank in range(self.world_size))

    def without_shares(self) -> Self:
        return replace(self, replicas=tuple(replace(replica, shares=None) for replica in self.replicas))

    @property
    def name(self) -> str:
        """As checkpoints store it. Runs on equally many ranks that agree in this can have the same shards on each."""
        if isinstance(self.layout, Data) and not self.layout.ranks:
            return Data.name
        return f"{self.layout}{_WITH_SHARES}{self.shares and self.by_rank(self.shares)}"


def layout_in(topology_name: str) -> LayoutOptions:
    return parse_layout(topology_name.partition(_WITH_SHARES)[0])

"""`Shard`: the one type in which layouts meet syncs, the optimizer and checkpoints."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from oddfleet.comm.collectives import send
from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named

Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""


@dataclass(frozen=True, eq=False)
class Shard:
    """A box of a named tensor. A rank may hold several shards of one, or none; different boxes never overlap."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    box: Box
    ranks: tuple[int, ...]
    """Those that keep a replica of this box."""
    tensor: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor, ranks: Iterable[int]) -> Self:
        return cls(name, tuple(tensor.shape), whole_box(tensor.shape), tuple(ranks), tensor)

    @property
    def label(self) -> str:
        """Tells it from a rank's other shards: the name, with the box unless that is the whole."""
        if self.box == whole_box(self.shape):
            return self.name
        return f"{self.name}[{','.join(f'{start}:{stop}' for start, stop in self.box)}]"


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What stands for a tensor that is elsewhere. It takes no memory, and whatever reads it gets NaN."""
    value = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full((), value, dtype=dtype, device=device).expand(tuple(shape))


def in_parts(shards: Sequence[Shard], ends: Sequence[float], *, keep_empty: bool = False) -> list[list[Shard]]:
    """The shards in order, in parts that end near these fractions of their bytes."""
    total = sum(shard.tensor.nbytes for shard in shards)
    done = 0
    parts: list[list[Shard]] = [[] for _ in ends]
    for shard in shards:
        parts[bisect.bisect_left(ends, (done + shard.tensor.nbytes / 2) / (total or 1))].append(shard)
        done += shard.tensor.nbytes
    return [part for part in parts if part or keep_empty]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def overlap(a: Box, b: Box) -> Box | None:
    common = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return common if all(start < stop for start, stop in common) else None


def inside(tensor: Tensor, box: Box, part: Box) -> Tensor:
    """The view of `part` in a tensor that holds `box`."""
    return tensor[
        tuple(slice(start - first, stop - first) for (first, _), (start, stop) in zip(box, part, strict=True))
    ]


# Moving a tensor from one set of shards to another. It serves starting, gathering, saving and loading.

Places = Mapping[Box, tuple[int, ...]]
"""The ranks that hold each box of one tensor."""


@dataclass(frozen=True)
class Distribution:
    """Where one tensor lies in the fleet. All ranks know this, also those that hold none of it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    places: dict[Box, tuple[int, ...]]


def survey_shards(group: Group, shards: Sequence[Shard]) -> dict[str, Distribution]:
    """The spread of every tensor of which some rank holds a shard, in the same order on all ranks."""
    mine = [[p.name, p.shape, dtype_name(p.tensor.dtype), p.box, p.ranks] for p in shards if p.ranks[0] == group.rank]
    spreads: dict[str, Distribution] = {}
    for listed in group.exchange("the survey of shards", mine):
        for name, shape, dtype, box, ranks in listed:
            spread = spreads.setdefault(name, Distribution(tuple(shape), dtype_named(dtype), {}))
            spread.places[tuple((start, stop) for start, stop in box)] = tuple(ranks)
    return spreads


def by_name(shards: Sequence[Shard]) -> dict[str, dict[Box, Tensor]]:
    held: dict[str, dict[Box, Tensor]] = {}
    for shard in shards:
        held.setdefault(shard.name, {})[shard.box] = shard.tensor.detach()
    return held


def move(group: Group, spread: Distribution, held: Mapping[Box, Tensor], targets: Places) -> dict[Box, Tensor]:
    """This rank's boxes of `targets`, filled from `spread`, of which it holds `held`. All ranks call it alike.

    A box that is here already is returned as it is, and any other is made on the CPU.
    """
    result = {}
    for target, receivers in targets.items():
        if group.rank in receivers:
            result[target] = (
                held[target] if target in held else torch.empty(box_shape(target), dtype=spread.dtype, device="cpu")
            )
        for source, owners in spread.places.items():
            part = overlap(source, target)
            if part is None:
                continue
            have = inside(held[source], source, part) if source in held else None
            want = inside(result[target], target, part) if group.rank in receivers else None
            if have is not None and want is not None and target not in held:
                want.copy_(have)
            lacking = [rank for rank in receivers if rank not in owners]
            mine = have if group.rank == owners[0] else want if group.rank in lacking else None
            send(group, mine, owners[0], lacking)
    return result


def gather(group: Group, spread: Distribution, held: Mapping[Box, Tensor], rank: int = 0) -> Tensor | None:
    """The whole tensor on `rank`, and None elsewhere."""
    box = whole_box(spread.shape)
    return move(group, spread, held, {box: (rank,)}).get(box)


def scatter(group: Group, whole: Tensor | None, rank: int, spread: Distribution) -> dict[Box, Tensor]:
    """This rank's boxes of `spread`, from the whole tensor that `rank` holds."""
    box = whole_box(spread.shape)
    source = Distribution(spread.shape, spread.dtype, {box: (rank,)})
    return move(group, source, {} if whole is None else {box: whole}, spread.places)

"""Moving a tensor from one set of pieces to another. It serves starting, gathering, saving and loading."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oddfleet.comm.collectives import send
from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named
from oddfleet.pieces.piece import Box, Piece, box_shape, inside, overlap, whole_box

Places = Mapping[Box, tuple[int, ...]]
"""The ranks that hold each box of one tensor."""


@dataclass(frozen=True)
class Spread:
    """Where one tensor lies in the fleet. All ranks know this, also those that hold none of it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    places: dict[Box, tuple[int, ...]]


def survey(group: Group, pieces: Sequence[Piece]) -> dict[str, Spread]:
    """The spread of every tensor of which some rank holds a piece, in the same order on all ranks."""
    mine = [[p.name, p.shape, dtype_name(p.tensor.dtype), p.box, p.ranks] for p in pieces if p.ranks[0] == group.rank]
    spreads: dict[str, Spread] = {}
    for listed in group.exchange("the survey of pieces", mine):
        for name, shape, dtype, box, ranks in listed:
            spread = spreads.setdefault(name, Spread(tuple(shape), dtype_named(dtype), {}))
            spread.places[tuple((start, stop) for start, stop in box)] = tuple(ranks)
    return spreads


def by_name(pieces: Sequence[Piece]) -> dict[str, dict[Box, Tensor]]:
    held: dict[str, dict[Box, Tensor]] = {}
    for piece in pieces:
        held.setdefault(piece.name, {})[piece.box] = piece.tensor.detach()
    return held


def move(group: Group, spread: Spread, held: Mapping[Box, Tensor], targets: Places) -> dict[Box, Tensor]:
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
            if (part := overlap(source, target)) is None:
                continue
            have = inside(held[source], source, part) if source in held else None
            want = inside(result[target], target, part) if group.rank in receivers else None
            if have is not None and want is not None and target not in held:
                want.copy_(have)
            lacking = [rank for rank in receivers if rank not in owners]
            mine = have if group.rank == owners[0] else want if group.rank in lacking else None
            send(group, mine, owners[0], lacking)
    return result


def gather(group: Group, spread: Spread, held: Mapping[Box, Tensor], rank: int = 0) -> Tensor | None:
    """The whole tensor on `rank`, and None elsewhere."""
    box = whole_box(spread.shape)
    return move(group, spread, held, {box: (rank,)}).get(box)


def scatter(group: Group, whole: Tensor | None, rank: int, spread: Spread) -> dict[Box, Tensor]:
    """This rank's boxes of `spread`, from the whole tensor that `rank` holds."""
    box = whole_box(spread.shape)
    source = Spread(spread.shape, spread.dtype, {box: (rank,)})
    return move(group, source, {} if whole is None else {box: whole}, spread.places)

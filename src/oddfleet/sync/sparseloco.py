"""SparseLoCo: DiLoCo that sends only the largest entries of the change, in two bits each. Sarfi et al. 2025.

Each replica keeps what it has not sent:  e ← β e + Δ,  s = quantise(top k of each tile of e),  e ← e − s.
Then  anchor ← anchor − η Σ cᵢ sᵢ / max(Σ of cᵢ over those that sent the entry, Σ cᵢ / 3).

The paper divides by all replicas, and then a rare entry moves too little. Dividing by its senders alone overshoots
where the replicas are many, hence the floor.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.accelerator import CPU
from oddfleet.comm.coroutines import SiteGather
from oddfleet.comm.group import Group
from oddfleet.comm.packing import in_chunks, pack, unpack
from oddfleet.config.local_syncs import TILE, TILE_SIDE, SparseLoCo, low_bits
from oddfleet.config.syncs import ReducerOptions
from oddfleet.sync.diloco import OuterSync
from oddfleet.sync.reducers.base import Reduced, Reducer, Reduction
from oddfleet.sync.reducers.error_feedback import Feedback

_LEAST_SENDERS = 1 / 3
_SCALES_AN_OCTAVE = 8
_SCALES = [*(2 ** (-code / _SCALES_AN_OCTAVE) for code in range(255)), 0]  # Of a tile, over the largest tile's.
_LLOYD_ROUNDS = 3


class Tiling:
    """Matrices as rows of tiles. Those that divide into squares come first, and the others follow end to end."""

    def __init__(self, matrices: dict[str, Tensor]) -> None:
        self._like = dict(sorted(matrices.items(), key=lambda item: not _has_squares(item[1])))
        self.entries = sum(matrix.numel() for matrix in matrices.values())

    def cut(self, matrices: dict[str, Tensor]) -> Tensor:
        """[tile, entry], with zeros after the last."""
        flat = torch.cat([_in_squares(matrices[name]).reshape(-1) for name in self._like])
        return in_chunks(flat, min(self.entries, TILE))

    def join(self, tiles: Tensor) -> dict[str, Tensor]:
        parts = tiles.view(-1)[: self.entries].split([like.numel() for like in self._like.values()])
        matrices = {}
        for (name, like), part in zip(self._like.items(), parts, strict=True):
            if _has_squares(like):
                part = part.view(len(like) // TILE_SIDE, -1, TILE_SIDE, TILE_SIDE).transpose(1, 2)
            matrices[name] = part.reshape(like.shape).to(like.dtype)
        return matrices


def _has_squares(matrix: Tensor) -> bool:
    return not any(side % TILE_SIDE for side in matrix.shape)


def _in_squares(matrix: Tensor) -> Tensor:
    if not _has_squares(matrix):
        return matrix
    return matrix.view(len(matrix) // TILE_SIDE, TILE_SIDE, -1, TILE_SIDE).transpose(1, 2)


def encode_indices(indices: Tensor, tile: int) -> list[Tensor]:
    """Sorted ones, [tile, kept], in the Elias-Fano code: the low bits as they are, and the high ones' steps in unary.

    That is about half a bit above their entropy. Unlike Rice's code of the gaps, its length is known beforehand, so no
    sizes have to travel first, and it has no loop.
    """
    kept = indices.shape[1]
    bits = low_bits(kept, tile)
    unary = indices.new_zeros(len(indices), kept + ((tile - 1) >> bits), dtype=torch.uint8)
    unary.scatter_(1, (indices >> bits) + torch.arange(kept, device=indices.device), 1)
    return [pack((indices & (1 << bits) - 1).short(), bits), pack(unary, 1)]


def decode_indices(payload: Sequence[Tensor], tiles: int, kept: int, tile: int) -> Tensor:
    bits = low_bits(kept, tile)
    unary = unpack(payload[1], 1, tiles * (kept + ((tile - 1) >> bits))).view(tiles, -1)
    places = torch.arange(kept, device=unary.device)
    ones = torch.searchsorted(unary.cumsum(1), (places + 1).repeat(tiles, 1))
    return (ones - places) << bits | unpack(payload[0], bits, tiles * kept).view(tiles, kept)


def encode_values(values: Tensor) -> list[Tensor]:
    """Each is a sign and one of two magnitudes, times its tile's scale. Lloyd's algorithm finds the magnitudes."""
    sizes = values.abs().float()
    means = sizes.mean(1, keepdim=True)
    exponents = (-_SCALES_AN_OCTAVE * (means / means.max()).log2()).nan_to_num(math.inf)
    scale_codes = exponents.round().clamp(max=len(_SCALES) - 1).to(torch.uint8)
    scales = _scales(scale_codes)
    counts = (scales > 0).expand_as(sizes)
    sizes = (sizes / scales).where(counts, 0)
    threshold = means.max()
    for _ in range(_LLOYD_ROUNDS):
        is_large = sizes > threshold
        bins = [counts & ~is_large, is_large]
        codebook = torch.stack([(sizes * members).sum() / members.sum().clamp(min=1) for members in bins])
        threshold = (codebook[0] + codebook.max()) / 2
    return [pack(2 * is_large.to(torch.uint8) + (values < 0), 2), scale_codes, codebook]


def decode_values(payload: Sequence[Tensor], kept: int) -> Tensor:
    packed, scale_codes, codebook = payload
    codes = unpack(packed, 2, len(scale_codes) * kept).view(-1, kept).long()
    return codebook[codes >> 1] * _scales(scale_codes) * (1 - 2 * (codes & 1))


def _scales(codes: Tensor) -> Tensor:
    return _table_of_scales(codes.device)[codes.long()]


@functools.cache
def _table_of_scales(device: torch.device) -> Tensor:
    """Every device reads a table alike, which doesn't hold for a power."""
    return torch.tensor(_SCALES, dtype=torch.float32, device=device)


class SparseMean(Reducer):
    """The mean over the senders of each entry. The matrices are not weighted, and the weights travel beside them."""

    def __init__(self, options: SparseLoCo, gather: SiteGather, replicas: int) -> None:
        self._options = options
        self._gather = gather
        self._replicas = replicas

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        tiling = Tiling(matrices)
        tiles = tiling.cut(matrices)
        count, tile = tiles.shape
        kept = self._options.kept(tiling.entries, self._replicas)
        if self._gather.is_first:
            indices = tiles.abs().topk(kept, sorted=False).indices.sort().values
        else:
            indices = torch.arange(kept, device=tiles.device).expand(count, kept)
        weight = torch.tensor(step.weight, dtype=torch.float64, device=CPU)
        mine = [weight, *encode_indices(indices, tile), *encode_values(tiles.gather(1, indices) * bool(step.weight))]
        messages = await self._gather(mine)

        total_weight = sum(float(message[0]) for message in messages) or 1
        sent = tiles.zero_()
        sums = torch.zeros_like(tiles)
        senders = torch.zeros_like(tiles)
        for number, message in enumerate(messages):
            share = float(message[0]) / total_weight
            indices = decode_indices(message[1:3], count, kept, tile)
            values = decode_values(message[3:], kept).to(tiles.dtype)
            sums.scatter_add_(1, indices, values * share)
            senders.scatter_add_(1, indices, torch.full_like(values, share))
            if number == self._gather.number:
                sent.scatter_(1, indices, values)
        means = tiling.join(sums.div_(senders.clamp_(min=_LEAST_SENDERS)))
        return {name: (means[name], own) for name, own in tiling.join(sent).items()}


class SparseLoCoSync(OuterSync):
    def __init__(self, options: SparseLoCo, group: Group) -> None:
        sites = options.replicas_among(group.sites)
        gather = SiteGather(group, sites)
        reducer = SparseMean(options, gather, len(sites))
        self._sparse = Feedback(ReducerOptions(error_decay=options.decay(len(sites))), reducer, group)
        super().__init__(options, group, self._sparse, sites[gather.number], len(sites))

    async def mean_change(self, changes: dict[str, Tensor], count: float) -> dict[str, Tensor]:
        """Vectors are compressed too: whole, they would outweigh all the rest."""
        real = {name: torch.view_as_real(x) if x.is_complex() else x for name, x in changes.items()}
        self._sparse.begin(self.seed, count)
        means = await self._sparse.reduce({name: torch.atleast_1d(x) for name, x in real.items()})
        return {
            name: torch.view_as_complex(mean.reshape(-1, 2).clone()) if changes[name].is_complex() else mean
            for name, mean in means.items()
        }

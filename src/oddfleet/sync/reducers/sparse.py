"""Reducers that send only some entries."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.comm.packing import bits_for, from_chunks, in_chunks, pack, unpack
from oddfleet.config.syncs import GlobalTopK, RandomBlock, RandomK, TopK
from oddfleet.sync.reducers.base import Codec, Reduced, Reducer, Reduction


class TopKCodec(Codec):
    """The largest entries of each matrix, with their indices. Aji and Heafield 2017."""

    def __init__(self, options: TopK) -> None:
        self._options = options

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        chunk, k = self._sizes(matrix)
        chunks = in_chunks(matrix, chunk)
        indices = chunks.abs().topk(k, sorted=False).indices
        values = chunks.gather(1, indices)
        if self._options.bits is None:
            return [pack(indices, bits_for(chunk)), values]
        # A sign, and one of some equal steps between the chunk's smallest and largest magnitude.
        steps = 2 ** (self._options.bits - 1)
        low, high = values.abs().aminmax(dim=1, keepdim=True)
        if steps == 1:
            low = high = values.abs().mean(1, keepdim=True)
        levels = ((values.abs() - low) / (high - low) * steps).nan_to_num(0).clamp(0, steps - 1).long()
        codes = pack(2 * levels + (values < 0), self._options.bits)
        return [pack(indices, bits_for(chunk)), codes, torch.cat([low, high], 1).float()]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        (chunk, k) = self._sizes(like)
        values = payload[1]
        chunks = like.new_zeros(math.ceil(like.numel() / chunk), chunk)
        indices = unpack(payload[0], bits_for(chunk), len(chunks) * k).view(-1, k).long()
        if self._options.bits is not None:
            codes = unpack(payload[1], self._options.bits, indices.numel()).view(-1, k).long()
            low, high = payload[2].to(like.dtype).split(1, dim=1)
            values = (low + (codes // 2 + 0.5) / 2 ** (self._options.bits - 1) * (high - low)) * (1 - 2 * (codes % 2))
        return from_chunks(chunks.scatter_(1, indices, values), like)

    def _sizes(self, matrix: Tensor) -> tuple[int, int]:
        chunk = min(self._options.chunk or matrix.numel(), matrix.numel())
        return chunk, max(1, round((self._options.fraction or 0.05) * chunk))


class GlobalTopKReducer(Reducer):
    """The largest entries of all matrices together, with their indices."""

    overlaps = False

    def __init__(self, options: GlobalTopK) -> None:
        self._codec = TopKCodec(TopK(fraction=options.fraction))

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        joined = torch.cat([matrix.view(1, -1) for matrix in matrices.values()], dim=1)
        sizes = [matrix.numel() for matrix in matrices.values()]
        means, sents = (whole[0].split(sizes) for whole in (await self._codec.reduce({"": joined}, step))[""])
        return {
            name: (mean.view_as(matrix), sent.view_as(matrix))
            for (name, matrix), mean, sent in zip(matrices.items(), means, sents, strict=True)
        }


class RandomKReducer(Reducer):
    """Random entries, drawn alike on all ranks, so that they are summed with no indices. Stich et al. 2018."""

    error_feedback = False

    def __init__(self, options: RandomK | RandomBlock) -> None:
        self._fraction = options.fraction or 0.25
        self._unbiased = not options.error_feedback

    def choose(self, size: int, k: int, generator: torch.Generator) -> Tensor:
        return torch.randperm(size, generator=generator, device="cpu")[:k]

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        chosen = []
        own = []
        for matrix in matrices.values():
            k = max(1, round(self._fraction * matrix.numel()))
            chosen.append(self.choose(matrix.numel(), k, step.shared_generator).to(matrix.device))
            own.append(matrix.take(chosen[-1]) * (matrix.numel() / k if self._unbiased else 1))
        means = await step.mean(own)
        return {
            name: (torch.zeros_like(matrix).put_(indices, mean), torch.zeros_like(matrix).put_(indices, sent))
            for (name, matrix), indices, mean, sent in zip(matrices.items(), chosen, means, own, strict=True)
        }


class RandomBlockReducer(RandomKReducer):
    """One random run of entries, the same on all ranks. It wraps round, so every entry is equally likely."""

    def choose(self, size: int, k: int, generator: torch.Generator) -> Tensor:
        return (torch.randint(size, (), generator=generator, device="cpu") + torch.arange(k, device="cpu")) % size

"""The largest entries of each matrix, with their indices. Aji and Heafield 2017.

With `chunk=4096,fraction=0.015625,bits=2` it is the compressor of SparseLoCo (Sarfi et al. 2025).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.reducers.bits import bits_for, pack, unpack
from oddfleet.reducers.codec import Codec
from oddfleet.reducers.matrices import from_chunks, in_chunks
from oddfleet.spec.syncs import TopK


class TopKCodec(Codec):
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
        (chunk, k), values = self._sizes(like), payload[1]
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

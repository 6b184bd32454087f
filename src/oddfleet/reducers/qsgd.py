"""QSGD: each entry is rounded at random to a multiple of ‖v‖ / s, where v is its chunk. Alistarh et al. 2017."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.reducers.bits import bits_for, pack, round_randomly, unpack
from oddfleet.reducers.codec import Codec
from oddfleet.reducers.matrices import from_chunks, in_chunks
from oddfleet.spec.syncs import QSGD


class QSGDCodec(Codec):
    error_feedback = False

    def __init__(self, options: QSGD) -> None:
        self._levels, self._chunk, self._bits = options.levels, options.chunk, bits_for(2 * options.levels + 1)

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        chunks = in_chunks(matrix, min(self._chunk, matrix.numel()))
        units = chunks.norm(dim=1, keepdim=True) / self._levels
        steps = round_randomly(chunks / units.where(units > 0, 1), generator).clamp_(-self._levels, self._levels)
        return [pack(steps.add_(self._levels).int(), self._bits), units]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        packed, units = payload
        steps = unpack(packed, self._bits, len(units) * min(self._chunk, like.numel())).view(len(units), -1)
        return from_chunks(steps.to(like.dtype).sub_(self._levels).mul_(units), like)

"""The gradient in 16 bits, summed in 16 bits."""

import torch
from torch import Tensor

from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.spec.syncs import Half


class HalfReducer(Reducer):
    error_feedback = False

    def __init__(self, options: Half) -> None:
        self._dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float16

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        most = torch.finfo(self._dtype).max / (2 * step.ranks)  # So that no sum overflows.
        halves = [matrix.clamp(-most, most).to(self._dtype) for matrix in matrices.values()]
        return {
            name: (total.to(matrix.dtype).div_(step.ranks), half)
            for (name, matrix), half, total in zip(matrices.items(), halves, await step.sum(halves), strict=True)
        }

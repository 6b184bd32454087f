"""Random entries, drawn alike on all ranks, so that they are summed with no indices. Stich et al. 2018."""

import torch
from torch import Tensor

from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.spec.syncs import RandomBlock, RandomK


class RandomKReducer(Reducer):
    error_feedback = False

    def __init__(self, options: RandomK | RandomBlock) -> None:
        self._fraction, self._unbiased = options.fraction or 0.25, not options.error_feedback

    def choose(self, size: int, k: int, generator: torch.Generator) -> Tensor:
        return torch.randperm(size, generator=generator, device="cpu")[:k]

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        chosen, own = [], []
        for matrix in matrices.values():
            k = max(1, round(self._fraction * matrix.numel()))
            chosen.append(self.choose(matrix.numel(), k, step.shared_generator).to(matrix.device))
            own.append(matrix.take(chosen[-1]) * (matrix.numel() / k if self._unbiased else 1))
        means = await step.mean(own)
        return {
            name: (torch.zeros_like(matrix).put_(indices, mean), torch.zeros_like(matrix).put_(indices, sent))
            for (name, matrix), indices, mean, sent in zip(matrices.items(), chosen, means, own, strict=True)
        }

"""A random projection: ĝ = mean(M U) Uᵀ, with a shared U for which E[U Uᵀ] = I. Unbiased. Vogels et al. 2019."""

import math

from torch import Tensor

from oddfleet.reducers.matrices import gaussian, orthonormal
from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.spec.syncs import RandomRank


class RandomRankReducer(Reducer):
    error_feedback = False

    def __init__(self, options: RandomRank) -> None:
        self._rank = options.rank or 32

    def compresses(self, rows: int, columns: int) -> bool:
        return self._rank < columns

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        # Orthogonal columns have less variance than independent ones.
        bases = orthonormal([gaussian(m.shape[1], self._rank, step.shared_generator, m) for m in matrices.values()])
        us = [basis * math.sqrt(len(basis) / self._rank) for basis in bases]
        own = [m @ u for m, u in zip(matrices.values(), us, strict=True)]
        means = await step.mean(own)
        return {name: (mean @ u.T, p @ u.T) for name, mean, p, u in zip(matrices, means, own, us, strict=True)}

"""PowerSGD: P = orthonormalise(Σ M Q), Q = mean(Mᵀ P), ĝ = P Qᵀ, and Q carries over. Vogels et al. 2019.

It is linear in M, so any number of ranks gets what one gets from the whole batch. A rank keeps M − P Pᵀ M as its
residual. The paper's M − ĝ has the same mean over ranks, but grows without bound when their shares are unequal.
"""

from typing import Any

from torch import Tensor

from oddfleet.reducers.matrices import factors_are_smaller, orthonormal, revived
from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.spec.syncs import PowerSGD


class PowerSGDReducer(Reducer):
    def __init__(self, options: PowerSGD) -> None:
        self._options = options

    def compresses(self, rows: int, columns: int) -> bool:
        return factors_are_smaller(rows, columns, self._options.rank)

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        ms = list(matrices.values())
        qs: list[Any] = [step.state.get(name) for name in matrices]
        for _ in range(self._options.iterations):
            qs = [
                revived(q, m.shape[1], self._options.rank, step.shared_generator, m)
                for m, q in zip(ms, qs, strict=True)
            ]
            ps = orthonormal(await step.sum([m @ q for m, q in zip(ms, qs, strict=True)]))
            own = [m.T @ p for m, p in zip(ms, ps, strict=True)]
            qs = await step.mean(own)
        if self._options.warm_start:
            step.state |= zip(matrices, qs, strict=True)
        return {name: (p @ q.T, p @ mine.T) for name, p, q, mine in zip(matrices, ps, qs, own, strict=True)}

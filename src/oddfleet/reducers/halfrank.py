"""Half of PowerSGD's iteration a step, in one message. Vogels et al. 2019.

Even steps orthonormalise Q and send P = M Q. Odd ones orthonormalise P and send Q = Mᵀ P. Either way ĝ = P Qᵀ.
"""

from torch import Tensor

from oddfleet.reducers.matrices import factors_are_smaller, orthonormal, revived
from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.spec.syncs import HalfRank


class HalfRankReducer(Reducer):
    def __init__(self, options: HalfRank) -> None:
        self._rank = options.rank

    def compresses(self, rows: int, columns: int) -> bool:
        return factors_are_smaller(rows, columns, self._rank)

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        states = [step.state.get(name, {"factor": None, "odd": False}) for name in matrices]
        ms = [m.T if state["odd"] else m for m, state in zip(matrices.values(), states, strict=True)]
        starts = [
            revived(s["factor"], m.shape[1], self._rank, step.shared_generator, m)
            for m, s in zip(ms, states, strict=True)
        ]
        bases = orthonormal(starts)
        own = [m @ basis for m, basis in zip(ms, bases, strict=True)]
        factors = await step.mean(own)
        reduced = {}
        for name, state, basis, factor, mine in zip(matrices, states, bases, factors, own, strict=True):
            mean, sent = (basis @ each.T if state["odd"] else each @ basis.T for each in (factor, mine))
            reduced[name], step.state[name] = (mean, sent), {"factor": factor, "odd": not state["odd"]}
        return reduced

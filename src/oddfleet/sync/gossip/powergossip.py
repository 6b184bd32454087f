"""PowerGossip: each edge runs a power iteration on the difference D of its two models. Vogels et al. 2020.

By turns, the ends orthonormalise q and exchange X q, which gives p = D q; or they orthonormalise p and exchange
Xᵀ p, which gives q = Dᵀ p. Then they move toward each other by γ w p qᵀ.
"""

import torch
from torch import Tensor

from oddfleet.reducers.matrices import factors_are_smaller, orthonormal, revived
from oddfleet.rows.generators import derive_seed
from oddfleet.spec.local_syncs import PowerGossip
from oddfleet.sync.gossip.mixing import Mixer, Round


class PowerMixer(Mixer):
    def __init__(self, options: PowerGossip) -> None:
        super().__init__(options)
        self._rank, self._iterations = options.rank, options.iterations

    def compresses(self, rows: int, columns: int) -> bool:
        return factors_are_smaller(rows, columns, self._rank)

    def mix(self, matrices: dict[str, Tensor], this: Round) -> None:
        me, peers = this.neighbours.rank, this.neighbours.weights
        generators = {
            peer: torch.Generator().manual_seed(derive_seed(this.seed, *sorted((me, peer)))) for peer in peers
        }
        states = [this.state.setdefault(name, {"odd": False, "factors": {}}) for name in matrices]
        for _ in range(self._iterations):
            xs = [x.T if state["odd"] else x for x, state in zip(matrices.values(), states, strict=True)]
            bases = {
                peer: self._bases(xs, [s["factors"].get(peer) for s in states], generators[peer]) for peer in peers
            }
            mine = {peer: [x @ basis for x, basis in zip(xs, bases[peer], strict=True)] for peer in peers}
            theirs = this.neighbours.swap(mine)
            for index, state in enumerate(states):
                # The higher rank's minus the lower's, so that both ends hold the same factor.
                state["factors"] = {p: (theirs[p][index] - mine[p][index]) * (1 if p > me else -1) for p in peers}
                state["odd"] = not state["odd"]
        for index, x in enumerate(xs):
            differences = {peer: (theirs[peer][index] - mine[peer][index]) @ bases[peer][index].T for peer in peers}
            self.pull(x, differences, this.neighbours)

    def _bases(self, xs: list[Tensor], factors: list[Tensor | None], generator: torch.Generator) -> list[Tensor]:
        return orthonormal([revived(f, x.shape[1], self._rank, generator, x) for x, f in zip(xs, factors, strict=True)])

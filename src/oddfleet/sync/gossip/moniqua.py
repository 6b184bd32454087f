"""Moniqua: neighbours differ by less than θ, so x modulo a little over 2θ tells them enough. Lu and De Sa 2020.

Weights are rounded at random to a grid, and sent modulo 2ᵇ of its steps. The difference of two such codes, taken
the short way round, is that of the rounded weights.
"""

from torch import Tensor

from oddfleet.reducers.bits import pack, round_randomly, unpack
from oddfleet.spec.local_syncs import Moniqua
from oddfleet.sync.gossip.mixing import Mixer, Round


class MoniquaMixer(Mixer):
    def __init__(self, options: Moniqua) -> None:
        super().__init__(options)
        self._bits, self._half = options.bits, 2 ** (options.bits - 1)
        self._unit = options.bound / (self._half - 1)  # Rounding adds up to one step to a difference.

    def compresses(self, rows: int, columns: int) -> bool:
        return True

    def mix(self, matrices: dict[str, Tensor], this: Round) -> None:
        xs = list(matrices.values())
        generator = this.own_generator(xs[0].device)
        codes = [round_randomly(x / self._unit, generator).remainder_(2 * self._half).int() for x in xs]
        theirs = this.neighbours.share([pack(each, self._bits) for each in codes])
        for index, x in enumerate(xs):
            differences = {}
            for peer, message in theirs.items():
                steps = unpack(message[index], self._bits, x.numel()).view_as(x).int() - codes[index]
                steps = (steps + self._half) % (2 * self._half) - self._half
                # Half way round has no direction, and both ends would take the same one.
                differences[peer] = steps.masked_fill_(steps == -self._half, 0).to(x.dtype) * self._unit
            self.pull(x, differences, this.neighbours)

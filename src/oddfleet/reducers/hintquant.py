"""Integers with α = ⌊(2ᵇ⁻¹ − 1) / W⌋ / 2^⌈log₂ max ‖g‖∞⌉, so that nothing is ever clipped. Sapio et al. 2021."""

import math

from torch import Tensor

from oddfleet.reducers.integers import IntegerReducer
from oddfleet.reducers.protocol import Reduced, Reduction


class HintQuantReducer(IntegerReducer):
    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        largest = await self.largest(matrices, step) or 1
        return await self.sum_scaled(matrices, self.limit(step) / 2 ** math.ceil(math.log2(largest)), step)

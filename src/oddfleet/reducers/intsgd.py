"""IntSGD: α = √d / √(2 W (s + ε)), where s ← 0.9 s + 0.1 ‖ĝ‖². The first step is exact. Mishchenko et al. 2022.

All ranks know s, so they agree on α with no message.
"""

import math

import torch
from torch import Tensor

from oddfleet.reducers.integers import IntegerReducer
from oddfleet.reducers.protocol import Reduced, Reduction
from oddfleet.spec.syncs import IntSGD

_MEMORY, _EPSILON = 0.9, 1e-16


class IntSGDReducer(IntegerReducer):
    def __init__(self, options: IntSGD) -> None:
        super().__init__(options)
        self._rescales = options.overflow == "rescale"

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        squares: dict[str, list[float]] = step.state.setdefault("squares", {})  # Each matrix's part of s, and of d.
        if step.state.get("number") != step.number:  # Before this step's first call changes s.
            s, d = (sum(entry[column] for entry in squares.values()) for column in (0, 1))
            step.state |= {"number": step.number, "scale": math.sqrt(d / (2 * step.ranks * (s + _EPSILON))) if s else 0}

        if not (scale := step.state["scale"]) or matrices.keys() - squares.keys():
            means = await step.mean(list(matrices.values()))
            reduced = {name: (mean, matrix) for (name, matrix), mean in zip(matrices.items(), means, strict=True)}
        else:
            if self._rescales and (largest := await self.largest(matrices, step)):
                scale = min(scale, self.limit(step) / largest)
            reduced = await self.sum_scaled(matrices, scale, step)

        norms = torch.stack([torch.linalg.vector_norm(mean) for mean, _ in reduced.values()]).tolist()
        for (name, matrix), norm in zip(matrices.items(), norms, strict=True):
            last = squares[name][0] if name in squares else norm**2
            squares[name] = [_MEMORY * last + (1 - _MEMORY) * norm**2, matrix.numel()]
        return reduced

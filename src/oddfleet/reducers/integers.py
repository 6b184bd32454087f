"""Summing gradients as integers: z = clip(round(α g)) and ĝ = Σ z / (W α). The methods differ in how they find α."""

import torch
from torch import Tensor

from oddfleet.accelerator import widest_float
from oddfleet.reducers.bits import round_randomly
from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.spec.errors import Error
from oddfleet.spec.syncs import HintQuant

_LARGEST_SCALE = 2.0**100  # That of a vanishing gradient would be infinite in float32.


class IntegerReducer(Reducer):
    error_feedback = False

    def __init__(self, options: HintQuant) -> None:
        self._bits, self._rounding = options.bits, options.rounding

    def limit(self, step: Reduction) -> int:
        """The most that a rank may send, so that no sum overflows."""
        if not (limit := int(2 ** (self._bits - 1) - 1) // step.ranks):
            raise Error(f"The sum of {step.ranks} ranks doesn't fit in {self._bits} bits. Use bits=32.")
        return limit

    async def largest(self, matrices: dict[str, Tensor], step: Reduction) -> float:
        """The largest magnitude on any rank."""
        own = torch.stack([matrix.abs().max() for matrix in matrices.values()]).max().cpu().double()
        return max(float(value) for (value,) in await step.gather([own]))

    async def sum_scaled(self, matrices: dict[str, Tensor], scale: float, step: Reduction) -> Reduced:
        limit, sizes = self.limit(step), [matrix.numel() for matrix in matrices.values()]
        scale = min(scale, _LARGEST_SCALE)
        flat = torch.cat([matrix.view(-1) for matrix in matrices.values()])
        dtype = flat.dtype  # That of the means, which must be alike on devices with and without float64.
        if self._bits == 32:
            flat = flat.to(widest_float(flat.device))
            if flat.dtype != torch.float64:  # float32 would round the limit up, and the sum could overflow.
                limit -= limit % 2 ** max(limit.bit_length() - 24, 0)
        scaled = flat.mul_(scale)
        rounded = round_randomly(scaled, step.own_generator) if self._rounding == "random" else scaled.round_()
        clipped = float((rounded.abs() > limit).sum())
        (total,) = await step.sum([rounded.clamp_(-limit, limit).to(torch.int8 if self._bits == 8 else torch.int32)])

        entries = step.diagnostics.get("integer_entries", 0)  # Of this step's earlier calls.
        fraction = (step.diagnostics.get("clipped_fraction", 0) * entries + clipped) / (entries + len(flat))
        step.diagnostics |= {
            "integer_scale": scale,
            "clipped_fraction": fraction,
            "integer_entries": entries + len(flat),
        }
        means, sents = total.to(dtype).div_(scale * step.ranks).split(sizes), rounded.div_(scale).split(sizes)
        return {
            name: (mean.view_as(matrix).to(matrix.dtype), sent.view_as(matrix))
            for (name, matrix), mean, sent in zip(matrices.items(), means, sents, strict=True)
        }

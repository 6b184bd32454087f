"""Spectral ATOMO: triplet i is sent with probability pᵢ = min(1, c σᵢ), and the weight σᵢ / pᵢ. Wang et al. 2018.

c makes the probabilities sum to the rank. Systematic sampling then picks exactly so many, so messages have one size.
"""

import torch
from torch import Tensor

from oddfleet.accelerator import widest_float
from oddfleet.reducers.svd import SVDCodec


class AtomoCodec(SVDCodec):
    error_feedback = False

    def choose(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        sigma, places = values.to(widest_float(values.device)) + 1e-30, torch.arange(self._rank, device=values.device)
        # If the k largest are certain, c = (rank − k) / Σ of the rest. The right k is the one that makes c largest.
        c = ((self._rank - places) / sigma.flip(0).cumsum(0).flip(0)[: self._rank]).max()
        probabilities = (c * sigma).clamp(max=1)
        points = places + torch.rand((), generator=generator, dtype=sigma.dtype, device=values.device)
        chosen = torch.searchsorted(probabilities.cumsum(0), points, right=True).clamp(max=len(values) - 1)
        return chosen, (values / probabilities)[chosen].to(values.dtype)

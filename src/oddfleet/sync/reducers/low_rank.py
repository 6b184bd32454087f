"""Reducers that send a few vectors in place of each matrix."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.accelerator import widest_float
from oddfleet.config.syncs import SVD, Atomo, HalfRank, PowerSGD, RandomRank
from oddfleet.sync.reducers.base import (
    Codec,
    Reduced,
    Reducer,
    Reduction,
    factors_are_smaller,
    gaussian,
    orthonormal,
    revived,
)


class PowerSGDReducer(Reducer):
    """PowerSGD: P = orthonormalise(Σ M Q), Q = mean(Mᵀ P), ĝ = P Qᵀ, and Q carries over. Vogels et al. 2019.

    It is linear in M, so any number of ranks gets what one gets from the whole batch. A rank keeps M − P Pᵀ M as its
    residual. The paper's M − ĝ has the same mean over ranks, but grows without bound when their shares are unequal.
    """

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


class HalfRankReducer(Reducer):
    """Half of PowerSGD's iteration a step, in one message. Vogels et al. 2019.

    Even steps orthonormalise Q and send P = M Q. Odd ones orthonormalise P and send Q = Mᵀ P. Either way ĝ = P Qᵀ.
    """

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
            reduced[name] = (mean, sent)
            step.state[name] = {"factor": factor, "odd": not state["odd"]}
        return reduced


class RandomRankReducer(Reducer):
    """A random projection: ĝ = mean(M U) Uᵀ, with a shared U for which E[U Uᵀ] = I. Unbiased. Vogels et al. 2019."""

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


class SVDCodec(Codec):
    """Each rank's best approximation of a given rank: its largest singular triplets."""

    def __init__(self, options: SVD | Atomo) -> None:
        self._rank = options.rank

    def compresses(self, rows: int, columns: int) -> bool:
        return factors_are_smaller(rows, columns, self._rank)

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
        chosen, weights = self.choose(values, generator)
        return [u[:, chosen] * weights, vh[chosen]]

    def choose(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The triplets to send, and the weight of each."""
        return torch.arange(self._rank, device=values.device), values[: self._rank]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        return payload[0] @ payload[1]


class AtomoCodec(SVDCodec):
    """Spectral ATOMO: triplet i is sent with probability pᵢ = min(1, c σᵢ), and the weight σᵢ / pᵢ. Wang et al. 2018.

    c makes the probabilities sum to the rank. Systematic sampling then picks exactly so many, so messages have one
    size.
    """

    error_feedback = False

    def choose(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        sigma = values.to(widest_float(values.device)) + 1e-30
        places = torch.arange(self._rank, device=values.device)
        # If the k largest are certain, c = (rank − k) / Σ of the rest. The right k is the one that makes c largest.
        c = ((self._rank - places) / sigma.flip(0).cumsum(0).flip(0)[: self._rank]).max()
        probabilities = (c * sigma).clamp(max=1)
        points = places + torch.rand((), generator=generator, dtype=sigma.dtype, device=values.device)
        chosen = torch.searchsorted(probabilities.cumsum(0), points, right=True).clamp(max=len(values) - 1)
        return chosen, (values / probabilities)[chosen].to(values.dtype)

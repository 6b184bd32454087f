"""Signs, times ‖M‖₁ / d. Karimireddy et al. 2019."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.reducers.codec import Codec
from oddfleet.reducers.protocol import Reduced, Reduction
from oddfleet.reducers.sign import pack_signs, unpack_signs
from oddfleet.spec.syncs import SignNorm


class SignNormCodec(Codec):
    error_feedback = False  # One scale never catches up with the large entries of a real gradient.

    def __init__(self, options: SignNorm) -> None:
        pass

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        return [pack_signs(matrix, generator), matrix.abs().mean()]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        return unpack_signs(payload[0], like).mul_(payload[1])

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        if not step.weight:  # A rank with no rows abstains, and keeps its residual for later.
            matrices = {name: torch.zeros_like(matrix) for name, matrix in matrices.items()}
        return await super().reduce(matrices, step)

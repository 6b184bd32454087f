"""Natural compression: each entry is rounded at random to one of the two nearest powers of two. Horváth et al. 2019.

A byte holds the sign and the exponent, counted down from the matrix's largest. What lies 2¹²⁶ below that is zero.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.reducers.bits import round_randomly
from oddfleet.reducers.codec import Codec
from oddfleet.spec.syncs import Natural

_TOP = 127


class NaturalCodec(Codec):
    error_feedback = False

    def __init__(self, options: Natural) -> None:
        pass

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        # |x| = m · 2ᵉ with m in [½, 1), so it lies a fraction 2m − 1 of the way from 2ᵉ⁻¹ to 2ᵉ.
        mantissas, exponents = matrix.abs().frexp()
        exponents += round_randomly(2 * mantissas - 1, generator).clamp_(0, 1).int() - 1
        largest = matrix.abs().max().frexp().exponent
        codes = (exponents - largest + _TOP).clamp_(0, _TOP) * matrix.sign().int()
        return [codes.to(torch.int8), largest]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        codes, largest = payload
        return (codes.abs().int() + largest - _TOP).to(like.dtype).exp2_().mul_(codes.sign())

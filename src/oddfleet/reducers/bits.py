"""Small integers, packed without a spare bit."""

import math

import torch
from torch import Tensor

from oddfleet.reducers.matrices import in_chunks


def bits_for(values: int) -> int:
    """The bits that tell so many values apart."""
    return max(1, (values - 1).bit_length())


def pack(codes: Tensor, bits: int) -> Tensor:
    """Integers from 0 to below 2^bits, as ⌈n · bits / 8⌉ bytes."""
    width = math.gcd(bits, 8)
    digits = codes.reshape(-1, 1)
    if width < bits:
        digits = digits >> _shifts(bits, width, codes) & (1 << width) - 1
    digits = in_chunks(digits.to(torch.uint8), 8 // width)
    return (digits << _shifts(8, width, digits)).sum(1, dtype=torch.uint8)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` integers: int64 if they have several digits, else uint8."""
    width = math.gcd(bits, 8)
    digits = (packed[:, None] >> _shifts(8, width, packed) & (1 << width) - 1).view(-1)[: count * bits // width]
    if width == bits:
        return digits
    wide = digits.view(count, -1).long()
    return (wide << _shifts(bits, width, wide)).sum(1)


def round_randomly(values: Tensor, generator: torch.Generator) -> Tensor:
    """To one of the two nearest integers, so that the expectation is the value."""
    noise = torch.rand(values.shape, generator=generator, dtype=values.dtype, device=values.device)
    return noise.add_(values).floor_()


def _shifts(bits: int, width: int, like: Tensor) -> Tensor:
    return torch.arange(0, bits, width, dtype=like.dtype, device=like.device)

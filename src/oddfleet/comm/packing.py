"""Small integers, packed without a spare bit, and tensors cut into runs of one length."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def in_chunks(tensor: Tensor, chunk: int) -> Tensor:
    """Rows of `chunk` entries, the last filled up with zeros."""
    flat = tensor.reshape(-1)
    return (F.pad(flat, (0, -len(flat) % chunk)) if len(flat) % chunk else flat).view(-1, chunk)


def from_chunks(chunks: Tensor, like: Tensor) -> Tensor:
    return chunks.reshape(-1)[: like.numel()].view(like.shape)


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


def _shifts(bits: int, width: int, like: Tensor) -> Tensor:
    return torch.arange(0, bits, width, dtype=like.dtype, device=like.device)

"""Activations and their gradients in 8 or 4 bits, for a cut on a slow link. After TAH-Quant, He et al. 2025.

A tensor goes in tiles of 64 neighbouring entries. Each is rotated by a Hadamard matrix, which spreads an outlier over
the tile, and rounded to equal steps between ± its largest magnitude. That leaves errors of about 0.6% and 10%.

Gradients always take 8 bits. In 4 they cost a small language model a tenth of its loss.
"""

import functools
import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from oddfleet.comm.packing import from_chunks, in_chunks, pack, unpack
from oddfleet.comm.raw import as_bytes, dtype_name, dtype_named
from oddfleet.comm.transfer import Kinds, Message
from oddfleet.config.errors import Error

GRADIENT_BITS = 8
_TILE = 64
_SCALE = torch.bfloat16
_MASKED = -1e8
_LEAST_PART = 1 / 4  # Of the largest tensor of a message. Smaller ones, such as rotary tables, gain little.


def compression(bits: int | None, element_bytes: int, places: Sequence[Hashable]) -> list[list[float]]:
    """From each rank to each, by how much a cut's traffic shrinks. Between ranks of one place it doesn't."""
    if bits is None:
        return []
    factor = element_bytes / ((bits + GRADIENT_BITS) / 16 + _SCALE.itemsize / _TILE)
    return [[1 if one == other else factor for other in places] for one in places]


def quantize(tensor: Tensor, bits: int) -> Tensor:
    """The tiles' scales and then their codes, as bytes. What is not finite arrives as NaN."""
    with torch.autocast(tensor.device.type, enabled=False):
        tiles = in_chunks(tensor.detach().to_dense().float(), _TILE) @ _rotation(tensor.device)
    scales = (torch.linalg.vector_norm(tiles, math.inf, dim=1, keepdim=True) / 2 ** (bits - 1)).to(_SCALE)
    steps = tiles.div_(scales).nan_to_num_(0).add_(2 ** (bits - 1)).clamp_(0, 2**bits - 1)
    codes = steps.to(torch.uint8)  # The cast rounds down, and a code stands for the middle of its step.
    return torch.cat([as_bytes(scales), codes.view(-1) if bits == 8 else pack(codes, bits)])


def dequantize(message: Tensor, bits: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    count = math.ceil(math.prod(shape) / _TILE)
    scales, packed = message.tensor_split([count * _SCALE.itemsize])
    codes = packed if bits == 8 else unpack(packed, bits, count * _TILE)
    tiles = codes.view(count, _TILE).float().sub_(2 ** (bits - 1) - 0.5).mul_(scales.view(_SCALE)[:, None])
    with torch.autocast(message.device.type, enabled=False):
        return from_chunks(tiles @ _rotation(message.device), torch.empty(shape, device="meta")).to(dtype)


@functools.cache
def _rotation(device: torch.device) -> Tensor:
    """It is its own inverse."""
    from scipy.linalg import hadamard

    return torch.tensor(hadamard(_TILE) / math.sqrt(_TILE), dtype=torch.float32, device=device)


class Quantizer:
    """For the messages of one step, in one direction."""

    def __init__(self, bits: int, *, is_forward: bool = True) -> None:
        self._is_forward = is_forward
        self._bits = bits
        self._masks: list[Tensor] = []

    def on_the_wire(self, kinds: Kinds) -> Kinds:
        tile_bytes = _TILE * self._bits // 8 + _SCALE.itemsize
        return [
            ((math.ceil(math.prod(kind[0]) / _TILE) * tile_bytes,), torch.uint8) if is_chosen else kind
            for kind, is_chosen in zip(kinds, _chosen(kinds), strict=True)
        ]

    def encode(self, message: Message, kinds: Kinds | None) -> Message:
        """Without `kinds`, which the receiver then doesn't know either, they travel in the head."""
        head = None
        if kinds is None:
            kinds = [(tensor.shape, tensor.dtype) for tensor in message.tensors if tensor is not None]
            head = [message.head, [(shape, dtype_name(dtype)) for shape, dtype in kinds]]
        tensors = list(message.tensors)
        for index, is_chosen in enumerate(_chosen(kinds)):
            if is_chosen and (tensor := tensors[index]) is not None:
                if self._is_forward:
                    # An overflow has both signs, and only makes the step skip.
                    low, high = tensor.detach().aminmax()
                    self._masks.append((low <= max(torch.finfo(tensor.dtype).min, _MASKED)) & high.isfinite())
                tensors[index] = quantize(tensor, self._bits)
        return Message(tensors, head)

    def decode(self, message: Message, kinds: Kinds | None) -> Message:
        head = None
        if kinds is None:
            head, listed = message.head
            kinds = [(shape, dtype_named(dtype)) for shape, dtype in listed]
        tensors = [
            dequantize(tensor, self._bits, *kind) if is_chosen and tensor is not None else tensor
            for tensor, kind, is_chosen in zip(message.tensors, kinds, _chosen(kinds), strict=True)
        ]
        return Message(tensors, head)

    def refuse_masks(self) -> None:
        """After the passes, since it waits for a GPU."""
        if self._masks and torch.stack(self._masks).any():
            raise Error(
                f"A tensor that crosses a cut holds a mask of huge negative numbers, and in {self._bits} bits they "
                "would wipe out the entries beside them. Name the layout pipeline without bits, and with sync='exact'."
            )


def _chosen(kinds: Kinds) -> list[bool]:
    sizes = [math.prod(shape) * dtype.is_floating_point for shape, dtype in kinds]
    return [size >= max(_TILE, _LEAST_PART * max(sizes)) for size in sizes]

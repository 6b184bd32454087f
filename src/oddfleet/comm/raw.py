"""Tensors as bytes, which every backend, file and checksum takes whatever the dtype."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 tensor on the same device: a view where that is possible."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element counts as contiguous at any stride.


def host_bytes(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).cpu().numpy().data


def from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(host_bytes(tensor))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"'{name}' is not a dtype")
    return dtype

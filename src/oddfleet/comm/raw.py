"""Tensors as bytes, which every backend, file and checksum takes whatever the dtype."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 tensor on the same device: a view where that is possible."""
    flat = tensor.detach().resolve_conj().reshape(-1)
    if flat.stride() == (1,):
        return flat.view(torch.uint8)
    flat = flat.contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element counts as contiguous at any stride.


def host_bytes(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).cpu().numpy().data


def from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def join_bytes(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """One message from tensors of any dtypes. The widest come first, so that all are aligned."""
    return torch.cat([as_bytes(tensors[index]).to(device) for index in _widest_first(tensors)])


def split_bytes(message: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    order = _widest_first(like)
    parts = dict(zip(order, message.split([like[index].nbytes for index in order]), strict=True))
    return [parts[index].view(tensor.dtype).view(tensor.shape) for index, tensor in enumerate(like)]


def split_beside(message: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """`split_bytes`, with each part on the device of the tensor that it is like."""
    devices = {tensor.device for tensor in like}
    parts = split_bytes(message.to(like[0].device) if len(devices) == 1 else message, like)
    return [part.to(tensor.device) for part, tensor in zip(parts, like, strict=True)]


def _widest_first(tensors: Sequence[Tensor]) -> list[int]:
    return sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(host_bytes(tensor))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"'{name}' is not a dtype")
    return dtype

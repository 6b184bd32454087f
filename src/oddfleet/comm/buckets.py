"""Flat buckets, so that many tensors travel as few messages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from oddfleet.spec.fleet import Collective

SMALLEST_BYTES = 250_000
_LARGEST_BYTES = 64_000_000


@dataclass(frozen=True)
class Bucket:
    flat: Tensor
    views: dict[int, Tensor]
    """Into `flat`, each with the shape and the memory layout of the tensor that it stands for."""


def best_bucket_bytes(total_bytes: int, link: Collective) -> int:
    """Every bucket costs a latency, and the last can't hide behind computing. This size minimises the sum."""
    best = math.sqrt(total_bytes * link.latency_seconds * link.bytes_per_second)
    return int(min(max(best, SMALLEST_BYTES), _LARGEST_BYTES))


def make_buckets(tensors: Mapping[int, Tensor], bucket_bytes: float) -> list[Bucket]:
    """Zeroed room for `tensors`, one dtype a bucket, in the order in which the buckets fill."""
    runs: list[list[int]] = []
    open_runs: dict[torch.dtype, tuple[list[int], int]] = {}
    for key, tensor in tensors.items():
        keys, size_bytes = open_runs.pop(tensor.dtype, ([], 0))
        keys.append(key)
        if size_bytes + tensor.nbytes >= bucket_bytes:
            runs.append(keys)
        else:
            open_runs[tensor.dtype] = keys, size_bytes + tensor.nbytes
    runs += [keys for keys, _ in open_runs.values()]
    return [_bucket({key: tensors[key] for key in keys}) for keys in runs]


def _bucket(tensors: Mapping[int, Tensor]) -> Bucket:
    flat = next(iter(tensors.values())).new_zeros(sum(tensor.numel() for tensor in tensors.values()))
    views, offset = {}, 0
    for key, tensor in tensors.items():
        views[key] = flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride(), offset)
        offset += tensor.numel()
    return Bucket(flat, views)

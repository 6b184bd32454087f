"""Collectives on tensors of any dtype, device and size, with their bytes counted.

Those that take a topic check that all ranks are at the same point. They go through the host's memory, so a pass may
call them while buckets travel over NCCL. The others must follow an exchange that checked the point.
"""

import json
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from oddfleet.accelerator import CPU
from oddfleet.comm.group import BACKGROUND, BLOCKING, Group
from oddfleet.comm.raw import as_bytes, dtype_name, dtype_named, from_bytes, host_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.config.errors import MismatchError
from oddfleet.config.fleet import Collective

_INLINE_BYTES = 40_000  # Up to here a tensor rides with its header, which any socket's buffer holds.


def start_sum(group: Group, tensor: Tensor) -> Work:
    """Begin to sum a contiguous tensor over all ranks, in place. `group.wait` finishes it."""
    return group.start_sum(BACKGROUND, tensor)


def summed(group: Group, topic: str, tensor: Tensor) -> Tensor:
    """The sum of a tensor of one shape over all ranks."""
    topic = f"{topic} {tuple(tensor.shape)}"
    if tensor.nbytes <= _INLINE_BYTES or group.size == 1:
        return torch.stack(all_gather(group, topic, tensor)).sum(0)
    group.exchange(topic)
    total = tensor.detach().to(CPU, copy=True, memory_format=torch.contiguous_format)
    group.wait(group.start_sum(BLOCKING, total))
    return total.to(tensor.device)


class DifferentiableSum(torch.autograd.Function):
    """`summed`, whose gradient is again a sum over all ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, topic: str) -> Tensor:
        ctx.group = group
        ctx.topic = topic
        return summed(group, topic, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return DifferentiableSum.apply(gradient, ctx.group, f"the gradient of {ctx.topic}"), None, None  # type: ignore[no-untyped-call]


def all_gather(group: Group, topic: str, tensor: Tensor) -> list[Tensor]:
    """Every rank's tensor, detached. Their shapes and dtypes may differ."""
    tensor = tensor.detach()
    if group.size == 1:
        return [tensor]
    inline = tensor.nbytes <= _INLINE_BYTES
    body = bytes(host_bytes(tensor)) if inline else b""
    messages = group.exchange_bytes(topic, [dtype_name(tensor.dtype), list(tensor.shape)], body)
    gathered = []
    for rank, message in enumerate(messages):
        dtype = dtype_named(message.head["value"][0])
        shape = message.head["value"][1]
        if math.prod(shape) * dtype.itemsize > _INLINE_BYTES:
            part = tensor.cpu() if rank == group.rank else torch.empty(shape, dtype=dtype, device=CPU)
            group.count(part.nbytes * (group.size - 1) * (rank == group.rank))
            group.wait(group.process_group(BLOCKING).broadcast(as_bytes(part), rank))
        else:
            part = from_bytes(message.body, dtype, shape)
        gathered.append(tensor if rank == group.rank else part.to(tensor.device))
    return gathered


def send(group: Group, tensor: Tensor | None, source: int, targets: Collection[int]) -> None:
    """Copy the source's tensor into each target's. The other ranks take part too, with None."""
    others = sorted(set(targets) - {source})
    if not others:
        return
    process_group = group.process_group(BLOCKING)
    buffer = nothing = torch.empty(0, dtype=torch.uint8, device=process_group.device)
    if tensor is not None:
        buffer = as_bytes(tensor).to(process_group.device)
    if len(others) == group.size - 1:
        group.count(buffer.nbytes * len(others) * (group.rank == source))
        group.wait(process_group.broadcast(buffer, source))
    else:
        for target in others:
            sent = [buffer.nbytes * (group.rank == source and rank == target) for rank in range(group.size)]
            received = [buffer.nbytes * (group.rank == target and rank == source) for rank in range(group.size)]
            into = buffer if any(received) else nothing
            Transfer(group, BLOCKING, buffer if any(sent) else nothing, sent, received, into).wait()
    if tensor is not None and group.rank in others and buffer.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(buffer.view(tensor.dtype).view(tensor.shape))


def require_same(group: Group, topic: str, facts: Mapping[str, str], advice: str) -> None:
    """Raise on all ranks, naming the first fact that differs, unless all have the same ones in the same order."""
    if group.size == 1 or len(set(group.exchange(topic, zlib.crc32(json.dumps(facts).encode())))) == 1:
        return
    first, *others = group.exchange(f"the differences in {topic}", facts)
    odd = [rank for rank, theirs in enumerate(others, start=1) if list(theirs.items()) != list(first.items())]
    for rank, theirs in enumerate(others, start=1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise MismatchError(
                    f"The ranks differ in {topic}: {name} is {theirs.get(name, 'missing')} on rank {group.name(rank)} "
                    f"and {first.get(name, 'missing')} on rank {group.name(0)}. {advice}",
                    odd,
                )
    raise MismatchError(f"The ranks have {topic} in different orders. {advice}", odd)


# Flat buckets, so that many tensors travel as few messages.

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
    views = {}
    offset = 0
    for key, tensor in tensors.items():
        views[key] = flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride(), offset)
        offset += tensor.numel()
    return Bucket(flat, views)

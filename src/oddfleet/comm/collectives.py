"""Collectives on tensors of any dtype, device and size, with their bytes counted.

Those that take a topic check that all ranks are at the same point. They go through the host's memory, so a pass may
call them while buckets travel over NCCL. The others must follow an exchange that checked the point.
"""

import json
import math
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from oddfleet.accelerator import CPU
from oddfleet.comm.group import BACKGROUND, BLOCKING, Group
from oddfleet.comm.raw import as_bytes, dtype_name, dtype_named, from_bytes, host_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.spec.errors import MismatchError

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
        ctx.group, ctx.topic = group, topic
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
        dtype, shape = dtype_named(message.head["value"][0]), message.head["value"][1]
        if math.prod(shape) * dtype.itemsize > _INLINE_BYTES:
            part = tensor.cpu() if rank == group.rank else torch.empty(shape, dtype=dtype, device=CPU)
            group.count(part.nbytes * (group.size - 1) * (rank == group.rank))
            group.wait(group.lane(BLOCKING).broadcast(as_bytes(part), rank))
        else:
            part = from_bytes(message.body, dtype, shape)
        gathered.append(tensor if rank == group.rank else part.to(tensor.device))
    return gathered


def send(group: Group, tensor: Tensor | None, source: int, targets: Collection[int]) -> None:
    """Copy the source's tensor into each target's. The other ranks take part too, with None."""
    if not (others := sorted(set(targets) - {source})):
        return
    lane = group.lane(BLOCKING)
    buffer = nothing = torch.empty(0, dtype=torch.uint8, device=lane.device)
    if tensor is not None:
        buffer = as_bytes(tensor).to(lane.device)
    if len(others) == group.size - 1:
        group.count(buffer.nbytes * len(others) * (group.rank == source))
        group.wait(lane.broadcast(buffer, source))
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

"""PyTorch's FSDP2, with a unit for each repeated block and one for the rest."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from oddfleet import torch_compat
from oddfleet.bench.contenders import FSDP2
from oddfleet.bench.entrants.arena import Arena
from oddfleet.bench.entrants.peer import Peer, fill, recompute_blocks, ring_bytes
from oddfleet.bench.entrants.stopwatch import PeerTimer
from oddfleet.bench.workload import has_router, place_buffers
from oddfleet.layouts.units import repeated_blocks


def fsdp2(arena: Arena, options: FSDP2) -> Peer:
    model, watch, on_gpu = arena.build(split=True), PeerTimer(arena), arena.device.type == "cuda"
    blocks: list[Any] = list(repeated_blocks(model).values())
    gathered_again = [p for block in blocks for p in block.parameters()] if options.keep == "none" else []
    sent = 2 * ring_bytes(model.parameters(), arena.size) + ring_bytes(gathered_again, arena.size)
    if options.activations == "recompute":
        recompute_blocks(model)

    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, arena.device.type)  # A new mesh would choose a backend of its own.
    offload = CPUOffloadPolicy(pin_memory=on_gpu) if options.offload else OffloadPolicy()
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=options.keep == "none", offload_policy=offload)
    fully_shard(model, mesh=mesh, reshard_after_forward=False, offload_policy=offload)
    if any(parameter.is_meta for parameter in model.parameters()):
        fill(model, torch.device("cpu") if options.offload else arena.device)
        place_buffers(model, arena.device)
    units: list[Any] = [model, *blocks]
    for unit in units:
        if options.prefetch == "none":  # Naming a unit that is there already replaces the default, the next one.
            unit.set_modules_to_backward_prefetch([unit])
        if has_router(model) and hasattr(unit, "set_reduce_scatter_unused_params"):  # Older releases lack it.
            unit.set_reduce_scatter_unused_params(True)
    if options.prefetch == "both":
        for unit, following in pairwise(units):
            unit.set_modules_to_forward_prefetch([following])

    watch.count_calls_as("wait", dist.Work, "wait")
    if on_gpu:  # There it is the stream that waits.
        watch.count_calls_as("wait", torch_compat.fsdp_parameter_group(), "wait_for_unshard")
    return Peer(arena, model, watch, lambda: sent)

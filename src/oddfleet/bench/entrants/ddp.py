"""Plain PyTorch on one rank, and `DistributedDataParallel` with its communication hooks."""

from collections.abc import Callable

from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from oddfleet.bench.contenders import DDP, HalfDDP, PowerSGDDDP
from oddfleet.bench.entrants.arena import Arena
from oddfleet.bench.entrants.peer import Peer, recompute_blocks, ring_bytes
from oddfleet.bench.entrants.stopwatch import PeerTimer
from oddfleet.bench.workload import has_router


def alone(arena: Arena) -> Peer:
    """For an arena of one rank."""
    return Peer(arena, arena.build(split=False).to(arena.device), PeerTimer(arena), lambda: 0)


def ddp(arena: Arena, options: DDP) -> Peer:
    model, watch = arena.build(split=False).to(arena.device), PeerTimer(arena)
    if options.activations == "recompute":
        recompute_blocks(model)
    wrapped = DistributedDataParallel(
        model,
        gradient_as_bucket_view=True,
        bucket_cap_mb=options.bucket_mb,
        find_unused_parameters=has_router(model),  # An expert may get no token.
    )
    # Before the model's own forward, DDP broadcasts the buffers.
    wrapped.register_forward_pre_hook(lambda *_: watch.switch("wait"))
    model.register_forward_pre_hook(lambda *_: watch.switch("forward"))
    whole, kept = 2 * ring_bytes(model.parameters(), arena.size), _compress(arena, wrapped, options)
    return Peer(arena, wrapped, watch, lambda: whole * kept())


def _compress(arena: Arena, model: DistributedDataParallel, options: DDP) -> Callable[[], float]:
    """Register the hook. Gives the part of the gradient's bytes that it sends."""
    if isinstance(options, HalfDDP):
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return lambda: 2 / arena.workload.dtype.itemsize
    if isinstance(options, PowerSGDDDP):
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=options.rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return lambda: 1 / (state.compression_stats()[0] or 1)
    return lambda: 1

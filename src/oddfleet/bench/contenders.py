"""The ways to train a workload that `bench` can time. Another of PyTorch's is a function and an entry in `PEERS`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from oddfleet.bench.workload import Workload, loss, optimizer_for
from oddfleet.spec.errors import Error
from oddfleet.spec.parse import parse_layout, parse_sync
from oddfleet.trainer import Trainer

_ONE_BUCKET_MB = 1_000_000

Step = Callable[[int], object]
"""Makes one update on the batch with that number."""


@dataclass(frozen=True)
class Arena:
    """What a contender is built from. The default process group is up, and `cleanup` runs after the last round."""

    workload: Workload
    device: torch.device
    rank: int
    size: int
    cleanup: ExitStack


Contender = Callable[[Arena], Step]


def alone(arena: Arena) -> Step:
    """Plain PyTorch on the whole batch."""
    return _plain_step(arena, arena.workload.model().to(arena.device), slice(None))


def _ddp(arena: Arena, bucket_mb: int | None = None, hook: tuple[object, Callable[..., Any]] | None = None) -> Step:
    model = arena.workload.model().to(arena.device)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_mb)
    if hook:
        wrapped.register_comm_hook(*hook)
    return _plain_step(arena, wrapped, slice(arena.rank, None, arena.size))


def _ddp_powersgd(arena: Arena) -> Step:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=16, start_powerSGD_iter=2)
    # With several buckets, this hook's collectives can cross on Gloo and abort the process.
    return _ddp(arena, _ONE_BUCKET_MB, (state, powerSGD_hook.powerSGD_hook))


PEERS: Mapping[str, Contender] = {
    "ddp": _ddp,
    "ddp-1mb": partial(_ddp, bucket_mb=1),
    "ddp-fp16": partial(_ddp, bucket_mb=1, hook=(None, default_hooks.fp16_compress_hook)),
    "ddp-powersgd": _ddp_powersgd,
}


def find_contender(name: str) -> Contender:
    """`name` is a key of `PEERS`, or `oddfleet`, `oddfleet=LAYOUT` or `oddfleet=LAYOUT+SYNC`."""
    if name in PEERS:
        return PEERS[name]
    library, _, choice = name.partition("=")
    if library != "oddfleet":
        raise Error(f"Unknown contender '{name}'. The known ones: {', '.join(PEERS)}, oddfleet[=LAYOUT[+SYNC]].")
    layout_name, _, sync_name = choice.partition("+")
    layout, sync = parse_layout(layout_name or "auto"), parse_sync(sync_name or "exact")

    def ours(arena: Arena) -> Step:
        model = arena.workload.model()
        trainer = arena.cleanup.enter_context(Trainer(model, optimizer_for(model), loss, layout=layout, sync=sync))
        return lambda index: trainer.step(arena.workload.batch(index))

    return ours


def _plain_step(arena: Arena, model: nn.Module, rows: slice) -> Step:
    optimizer = optimizer_for(model)

    def step(index: int) -> None:
        inputs, targets = (tensor[rows].to(arena.device) for tensor in arena.workload.batch(index))
        optimizer.zero_grad()
        loss(model, (inputs, targets)).backward()
        optimizer.step()

    return step

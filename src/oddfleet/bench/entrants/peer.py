"""The training loop of PyTorch's strategies, and what they all need: filling, recomputing, mixed precision."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oddfleet import torch_compat
from oddfleet.bench.entrants.arena import Arena, Cost
from oddfleet.bench.entrants.stopwatch import PeerTimer
from oddfleet.bench.workload import Batch, loss, place_buffers
from oddfleet.comm.connect import connect
from oddfleet.layouts.units import repeated_blocks
from oddfleet.pieces.scale import autocast_dtype
from oddfleet.report.trace import Tracer
from oddfleet.spec.errors import Error

_LOSS_SCALE = 1024.0  # So low that no step overflows, and is skipped.


class Peer:
    """Each rank back-propagates an equal part of the rows. `sent` gives the bytes of the latest step, by formula."""

    def __init__(self, arena: Arena, model: nn.Module, watch: PeerTimer, sent: Callable[[], float]) -> None:
        if arena.workload.setup.rows < arena.size:
            raise Error(f"PyTorch's strategies need a row for each rank. Give --batch-size {arena.size} or more.")
        self.arena, self.model, self.watch, self._sent = arena, model, watch, sent
        self._optimizer = arena.workload.optimizer(model.parameters())
        self.scaler = torch.GradScaler(arena.device.type, _LOSS_SCALE, enabled=arena.workload.setup.precision == "fp16")
        self.scaler.scale(torch.zeros((), device=arena.device))  # It starts with its first loss, and a stage has none.

    def step(self, batch: Batch) -> Cost:
        self._optimizer.zero_grad()
        self.passes(batch)
        with self.watch.during("optimizer"):
            self.scaler.step(self._optimizer)
            self.scaler.update()
        return Cost(self.watch.read(), round(self._sent()))

    def trace(self, batches: Sequence[Batch], file: Path) -> None:
        with connect(2 * self.arena.workload.setup.timeout_seconds) as group, group.call("trace"):
            tracer, self.watch.timeline = Tracer(group), group.timeline
            tracer.request(file, steps=len(batches) - 1, warmup=1, operators=True)
            for number, batch in enumerate(batches):
                tracer.begin_step(number)
                self.step(batch)
                tracer.end_step()

    def passes(self, batch: Batch) -> None:
        arena = self.arena
        inputs, targets = (tensor[arena.rank :: arena.size].to(arena.device) for tensor in batch)
        with self.watch.during("forward"), autocast(arena):
            mean = self.scaler.scale(loss(self.model, (inputs, targets)))
        # Callbacks run in the order queued, so this comes after the last gradient, and before DDP's wait for the sums.
        mean.register_hook(lambda _: torch_compat.after_backward(partial(self.watch.switch, "wait")))
        with self.watch.during("backward"):
            mean.backward()


def autocast(arena: Arena) -> torch.autocast:
    precision = arena.workload.setup.precision
    dtype = None if precision == "none" else autocast_dtype(precision)
    return torch.autocast(arena.device.type, dtype, enabled=dtype is not None)


def recompute_blocks(model: nn.Module) -> None:
    if not (blocks := repeated_blocks(model).values()):
        raise Error("The model has no repeated blocks to recompute. Omit activations=recompute.")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def fill(model: nn.Module, device: torch.device) -> None:
    """Move a model, or this rank's shards of it, to a device. Parameters on the meta device get ordinary values."""
    for parameter in model.parameters():
        if parameter.is_meta:
            values = torch.empty_like(parameter, device=device)
            own: Tensor = values.to_local() if hasattr(values, "to_local") else values
            own.normal_(std=0.02) if own.dim() > 1 else own.uniform_(0, 1)
            torch.utils.swap_tensors(parameter, nn.Parameter(values))  # Ties stay, unlike with `to_empty`.
    place_buffers(model, device)
    model.to(device)


def ring_bytes(parameters: Iterable[Tensor], ranks: int) -> float:
    """What each rank sends to gather these, or to scatter their sums. An all-reduce does both."""
    return sum(parameter.numel() * parameter.element_size() for parameter in parameters) * (ranks - 1) / ranks

"""PyTorch's pipeline schedules, with `DistributedDataParallel` across replicas, which are runs of consecutive ranks."""

import contextlib
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

from oddfleet import torch_compat
from oddfleet.bench.contenders import ZBV, GPipe, OneFOneB, Pipelining
from oddfleet.bench.entrants.arena import Arena
from oddfleet.bench.entrants.peer import Peer, autocast, ring_bytes
from oddfleet.bench.entrants.stages import Stage
from oddfleet.bench.entrants.stopwatch import PeerTimer
from oddfleet.bench.workload import Batch, cross_entropy
from oddfleet.nn import MoE
from oddfleet.spec.errors import Error

_MICROBATCHES = 8


class Pipeline(Peer):
    def __init__(self, arena: Arena, options: Pipelining) -> None:
        microbatches = count_microbatches(options, arena.workload.setup.rows, arena.size)
        if arena.device.type == "cuda" and "nccl" not in dist.get_backend():
            raise Error("PyTorch's pipelines send from a GPU only over NCCL, which needs a GPU for each rank.")
        depth = arena.size // options.replicas
        replica, place = divmod(arena.rank, depth)
        self._rows = slice(replica, None, options.replicas)
        self._count = depth * (2 if isinstance(options, ZBV) else 1)
        self._places = [place, self._count - 1 - place] if isinstance(options, ZBV) else [place]

        inputs = arena.workload.batch(0)[0][self._rows].chunk(microbatches)[0].to(arena.device)
        stages = [self._cut(arena, index, inputs) for index in self._places]
        along = across = None
        if options.replicas > 1:
            ranks = range(arena.size)
            along, _ = dist.new_subgroups(depth)
            across, _ = dist.new_subgroups_by_enumeration([list(ranks[first::depth]) for first in range(depth)])
        self._modules: list[nn.Module] = [
            DistributedDataParallel(stage, process_group=across, gradient_as_bucket_view=True) if across else stage
            for stage in stages
        ]
        watch = PeerTimer(arena)
        runners: list[Any] = [
            pipelining.PipelineStage(module, index, self._count, arena.device, group=along)
            for module, index in zip(self._modules, self._places, strict=True)
        ]
        for runner in runners:
            if arena.device.type == "cpu":
                torch_compat.skip_warm_up(runner)
            watch.count_calls_as("forward", runner, "forward_one_chunk")
            watch.count_calls_as("backward", runner, "backward_one_chunk")
            watch.count_calls_as("backward", runner, "backward_weight_one_chunk")
        self._schedule = _schedule(options, runners, microbatches, self._loss)

        def sent() -> float:
            activations = sum(self._link_bytes(stage, index) for stage, index in zip(stages, self._places, strict=True))
            return microbatches * activations + 2 * ring_bytes(self.model.parameters(), options.replicas)

        super().__init__(arena, nn.ModuleList(stages), watch, sent)

    def passes(self, batch: Batch) -> None:
        inputs, targets = (tensor[self._rows].contiguous().to(self.arena.device) for tensor in batch)
        given = [inputs] if 0 in self._places else []
        # What is neither a pass nor the loss is the schedule's waiting for its transfers.
        with self.watch.during("wait"), contextlib.ExitStack() as stack:
            for module in self._modules:
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(module.no_sync())  # The schedule itself starts the sum, in the last backward.
            self._schedule.step(
                *given, target=targets if self._count - 1 in self._places else None, return_outputs=False
            )

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        with self.watch.during("forward"):
            return self.scaler.scale(cross_entropy(logits, targets))

    def _cut(self, arena: Arena, index: int, inputs: Tensor) -> Stage:
        model = arena.build(split=True)
        names = dict(model.named_parameters(remove_duplicate=False))
        if len(names) > len(set(names.values())) and self._count > 1 and not arena.notes:
            arena.notes.append("Tied weights train apart on their stages, and their gradients are not sent.")
        for module in model.modules():
            if isinstance(module, MoE):
                module.balance = module.z_loss = 0  # A schedule takes a loss from the last stage only.
        return Stage(model, index, self._count, inputs, partial(autocast, arena))

    def _link_bytes(self, stage: Stage, index: int) -> int:
        """An activation goes on and a gradient back, unless the neighbour is on this rank."""
        onward, back = index + 1 not in self._places, index - 1 not in self._places
        return stage.output_bytes * onward + stage.input_bytes * back


def count_microbatches(options: Pipelining, rows: int, ranks: int) -> int:
    """PyTorch's stages take one shape, so the microbatches must be equal."""
    if isinstance(options, ZBV) and options.replicas > 1:
        raise Error("DDP doesn't see the weight gradients of zbv's split backward. Use 1f1b or gpipe with replicas.")
    if ranks % options.replicas or rows % options.replicas:
        raise Error(f"replicas={options.replicas} must divide both the {ranks} ranks and the {rows} rows.")
    own_rows, depth = rows // options.replicas, ranks // options.replicas
    least = depth if isinstance(options, OneFOneB) else 1
    possible = [count for count in range(least, own_rows + 1) if own_rows % count == 0]
    if not possible:
        raise Error(f"{options.name} needs a row for each rank. Give --batch-size {ranks} or more.")
    if options.microbatches and options.microbatches not in possible:
        raise Error(
            f"With {own_rows} rows on {depth} ranks, {options.name} can't take microbatches={options.microbatches}, "
            f"only {', '.join(map(str, possible))}."
        )
    return options.microbatches or min(possible, key=lambda count: abs(count - max(_MICROBATCHES, 2 * depth)))


def _schedule(options: Pipelining, stages: list[Any], microbatches: int, loss: Any) -> Any:
    if isinstance(options, ZBV):
        return pipelining.ScheduleZBVZeroBubble(stages, microbatches, loss)
    kind = pipelining.ScheduleGPipe if isinstance(options, GPipe) else pipelining.Schedule1F1B
    return kind(stages[0], microbatches, loss)

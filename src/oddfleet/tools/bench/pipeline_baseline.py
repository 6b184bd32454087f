"""PyTorch's pipeline schedules, with `DistributedDataParallel` across replicas, which are runs of consecutive ranks."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

from oddfleet import torch_compat
from oddfleet.config.errors import Error
from oddfleet.nn import MoE
from oddfleet.tools.bench.baselines import Baseline, BaselineTimer, Bench, autocast, fill, ring_bytes
from oddfleet.tools.bench.options import ZBV, GPipe, OneFOneB, Pipelining
from oddfleet.tools.bench.workload import InputsAndTargets, cross_entropy, logits_of, place_buffers
from oddfleet.torch_compat import tree_map_only

# Cuts a model between its repeated blocks, for PyTorch's pipelines, as its author would by hand.
#
# Every stage runs the model's own forward, so it works out masks and positions for itself. The modules of earlier
# stages only hand back what they would have returned, and the stage leaves after its last block.


class _Leave(Exception):
    def __init__(self, output: Any) -> None:
        self.output = output


class Stage(nn.Module):
    """Stage `index` of `count`, with as many blocks as the others. It takes `model` apart for its modules."""

    def __init__(
        self,
        model: nn.Module,
        index: int,
        count: int,
        inputs: Tensor,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """`inputs` is a microbatch, on the stage's device."""
        super().__init__()
        blocks = _chain(model, count)
        start, end = (len(blocks) * each // count for each in (index, index + 1))
        self._first = index == 0
        self._inputs = inputs
        self._autocast = autocast
        self._run = partial(logits_of, model)
        self._arriving = list[Tensor]()

        place_buffers(model, inputs.device)
        around = list(_around(model, blocks))
        before, rest_of_output = self._dry_run(around, blocks[0])
        after = [module for module in around if module not in before]
        self.own = nn.ModuleList(
            [*(before if self._first else []), *blocks[start:end], *(after if index == count - 1 else [])]
        )
        fill(self.own, inputs.device)
        if not self._first:
            for module, output in before.items():
                module.forward = partial(_hand_back, output)
        for block in blocks[:start]:
            block.forward = partial(self._hand_on, rest_of_output)
        if index < count - 1:
            blocks[end - 1].register_forward_hook(_leave)
        self.input_bytes = self.output_bytes = 0
        """Of a microbatch, at the cuts."""

        kept = set(self.parameters())
        for parameter in model.parameters():
            if parameter not in kept and not parameter.is_meta:
                parameter.data = parameter.new_empty(()).expand_as(parameter)

    def forward(self, x: Tensor) -> Tensor:
        self._arriving[:] = [x]
        self.input_bytes = 0 if self._first else x.nbytes
        try:
            with self._autocast():
                return self._run(x if self._first else self._inputs)
        except _Leave as leave:
            output: Tensor = leave.output if isinstance(leave.output, Tensor) else leave.output[0]
            self.output_bytes = output.nbytes
            return output.contiguous()
        finally:
            self._arriving.clear()

    def _hand_on(self, rest: tuple[None, ...] | None, *_: Any, **__: Any) -> Any:
        return self._arriving[0] if rest is None else (self._arriving[0], *rest)

    def _dry_run(
        self, around: list[nn.Module], first_block: nn.Module
    ) -> tuple[dict[nn.Module, Any], tuple[None, ...] | None]:
        """What each module that runs before the blocks returns, and whether a block returns more than a tensor."""
        outputs: dict[nn.Module, Any] = {}

        def record(module: nn.Module, _: Any, output: Any) -> None:
            outputs[module] = tree_map_only(Tensor, torch.zeros_like, output)

        device = self._inputs.device
        modules = [*around, first_block]
        hooks = [module.register_forward_pre_hook(lambda module, _: fill(module, device)) for module in modules]
        hooks += [module.register_forward_hook(record) for module in around]
        hooks.append(first_block.register_forward_hook(_leave))
        try:
            with torch.no_grad(), self._autocast():
                self._run(self._inputs)
        except _Leave as leave:
            return outputs, None if isinstance(leave.output, Tensor) else (None,) * (len(leave.output) - 1)
        finally:
            for hook in hooks:
                hook.remove()
        raise Error("The model's forward doesn't run its repeated blocks, so they can't be cut into stages.")


def _chain(model: nn.Module, count: int) -> list[nn.Module]:
    """The blocks, each of which feeds the next."""
    lists = list(_lists_of_blocks(model))
    if len(lists) > 1:
        raise Error(f"The model has {len(lists)} lists of blocks, and bench cuts only a single one for PyTorch.")
    blocks = lists[0] if lists else []
    if len(blocks) < count:
        raise Error(f"The model has {len(blocks)} repeated blocks, too few for {count} stages.")
    return blocks


def _lists_of_blocks(module: nn.Module) -> Iterator[list[nn.Module]]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    members = list(module.children())
    if is_list and len({type(member) for member in members}) == 1 and list(members[0].children()):
        yield members
    else:
        for member in members:
            yield from _lists_of_blocks(member)


def _around(module: nn.Module, blocks: list[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules with parameters that neither are nor hold a block."""
    for child in module.children():
        if child in blocks:
            continue
        if any(inner in blocks for inner in child.modules()):
            yield from _around(child, blocks)
        elif list(child.parameters()):
            yield child


def _hand_back(output: Any, *_: Any, **__: Any) -> Any:
    return output


def _leave(_module: nn.Module, _inputs: Any, output: Any) -> None:
    raise _Leave(output)


_MICROBATCHES = 8


class PipelineBaseline(Baseline):
    def __init__(self, bench: Bench, options: Pipelining) -> None:
        if bench.workload.own:
            raise Error("PyTorch's pipelines need stages that are written for the model. Compare with ddp or fsdp2.")
        microbatches = count_microbatches(options, bench.workload.setup.rows, bench.size)
        if bench.device.type == "cuda" and "nccl" not in dist.get_backend():
            raise Error("PyTorch's pipelines send from a GPU only over NCCL, which needs a GPU for each rank.")
        depth = bench.size // options.replicas
        replica, place = divmod(bench.rank, depth)
        self._rows = slice(replica, None, options.replicas)
        self._count = depth * (2 if isinstance(options, ZBV) else 1)
        self._places = [place, self._count - 1 - place] if isinstance(options, ZBV) else [place]

        inputs = bench.workload.batch(0)[0][self._rows].chunk(microbatches)[0].to(bench.device)
        stages = [self._cut(bench, index, inputs) for index in self._places]
        along = across = None
        if options.replicas > 1:
            ranks = range(bench.size)
            along, _ = dist.new_subgroups(depth)
            across, _ = dist.new_subgroups_by_enumeration([list(ranks[first::depth]) for first in range(depth)])
        self._modules: list[nn.Module] = [
            DistributedDataParallel(stage, process_group=across, gradient_as_bucket_view=True) if across else stage
            for stage in stages
        ]
        watch = BaselineTimer(bench)
        runners: list[Any] = [
            pipelining.PipelineStage(module, index, self._count, bench.device, group=along)
            for module, index in zip(self._modules, self._places, strict=True)
        ]
        for runner in runners:
            if bench.device.type == "cpu":
                torch_compat.skip_warm_up(runner)
            watch.count_calls_as("forward", runner, "forward_one_chunk")
            watch.count_calls_as("backward", runner, "backward_one_chunk")
            watch.count_calls_as("backward", runner, "backward_weight_one_chunk")
        self._schedule = _schedule(options, runners, microbatches, self._loss)

        def sent() -> float:
            activations = sum(self._link_bytes(stage, index) for stage, index in zip(stages, self._places, strict=True))
            return microbatches * activations + 2 * ring_bytes(self.model.parameters(), options.replicas)

        super().__init__(bench, nn.ModuleList(stages), watch, sent)

    def passes(self, batch: InputsAndTargets) -> None:
        inputs, targets = (tensor[self._rows].contiguous().to(self.bench.device) for tensor in batch)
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

    def _cut(self, bench: Bench, index: int, inputs: Tensor) -> Stage:
        model = bench.build(split=True)
        names = dict(model.named_parameters(remove_duplicate=False))
        if len(names) > len(set(names.values())) and self._count > 1 and not bench.notes:
            bench.notes.append("Tied weights train apart on their stages, and their gradients are not sent.")
        for module in model.modules():
            if isinstance(module, MoE):
                module.balance = module.z_loss = 0  # A schedule takes a loss from the last stage only.
        return Stage(model, index, self._count, inputs, partial(autocast, bench))

    def _link_bytes(self, stage: Stage, index: int) -> int:
        """An activation goes on and a gradient back, unless the neighbour is on this rank."""
        onward = index + 1 not in self._places
        back = index - 1 not in self._places
        return stage.output_bytes * onward + stage.input_bytes * back


def count_microbatches(options: Pipelining, rows: int, ranks: int) -> int:
    """PyTorch's stages take one shape, so the microbatches must be equal."""
    if isinstance(options, ZBV) and options.replicas > 1:
        raise Error("DDP doesn't see the weight gradients of zbv's split backward. Use 1f1b or gpipe with replicas.")
    if ranks % options.replicas or rows % options.replicas:
        raise Error(f"replicas={options.replicas} must divide both the {ranks} ranks and the {rows} rows.")
    own_samples = rows // options.replicas
    depth = ranks // options.replicas
    least = depth if isinstance(options, OneFOneB) else 1
    possible = [count for count in range(least, own_samples + 1) if own_samples % count == 0]
    if not possible:
        raise Error(f"{options.name} needs a row for each rank. Give --batch-size {ranks} or more.")
    if options.microbatches and options.microbatches not in possible:
        raise Error(
            f"With {own_samples} rows on {depth} ranks, {options.name} can't take microbatches={options.microbatches}, "
            f"only {', '.join(map(str, possible))}."
        )
    return options.microbatches or min(possible, key=lambda count: abs(count - max(_MICROBATCHES, 2 * depth)))


def _schedule(options: Pipelining, stages: list[Any], microbatches: int, loss: Any) -> Any:
    if isinstance(options, ZBV):
        return pipelining.ScheduleZBVZeroBubble(stages, microbatches, loss)
    kind = pipelining.ScheduleGPipe if isinstance(options, GPipe) else pipelining.Schedule1F1B
    return kind(stages[0], microbatches, loss)

"""The training loop of PyTorch's strategies, and what they all need: filling, recomputing, mixed precision."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from oddfleet import torch_compat
from oddfleet.comm.connect import connect
from oddfleet.config.errors import Error
from oddfleet.config.shares import cut
from oddfleet.data.batch import read_batch
from oddfleet.data.loss import as_loss
from oddfleet.engine.tracing import StepTracer
from oddfleet.engine.trainer import Trainer
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.state.update import autocast_dtype
from oddfleet.timer import PhaseTimer, Timeline
from oddfleet.tools.bench.figures import PHASES
from oddfleet.tools.bench.options import DDP, FSDP2, HalfDDP, Ours, PowerSGDDDP, splits_model
from oddfleet.tools.bench.workload import InputsAndTargets, Workload, has_router, place_buffers

# What a runner is made from, and what it offers.


class StepCost(NamedTuple):
    """Of one step on this rank, by the runner's own account."""

    phase_seconds: dict[str, float]
    bytes_sent: int
    skipped: bool = False


class Runner(Protocol):
    def step(self, batch: InputsAndTargets) -> StepCost:
        """One update from the global batch."""

    def trace(self, batches: Sequence[InputsAndTargets], file: Path) -> None:
        """Step through the batches under the profiler, the first to warm it up. The main rank writes the file."""


@dataclass
class Bench:
    """The default process group is up, unless the rank is alone."""

    workload: Workload
    device: torch.device
    rank: int
    size: int
    meta: bool = False
    """Whether a contender that splits the model is to build it on the meta device."""
    budgets: Sequence[int] | None = None
    """Each rank's, if the user has set them."""
    observer: Callable[[str], None] | None = None
    """Is told of the end of "build", and of each "forward", "backward" and "optimizer"."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    notes: list[str] = field(default_factory=list)
    """What a reader of the figures should know."""
    build_seconds: float = 0.0

    def build(self, *, split: bool) -> nn.Module:
        start = time.perf_counter()
        model = self.workload.model(meta=split and self.meta)
        self.build_seconds += time.perf_counter() - start
        self.ended("build")
        return model

    def ended(self, phase: str) -> None:
        if self.observer:
            self.observer(phase)


_PHASE_OF_SPAN = {"forward": "forward", "F": "forward", "optimizer": "optimizer"} | dict.fromkeys(
    ("backward", "B", "W"), "backward"
)


class OurRunner:
    """oddfleet's trainer as a runner. It accounts for its own steps."""

    def __init__(self, bench: Bench, contender: Ours) -> None:
        self._bench = bench
        setup = bench.workload.setup
        model = bench.build(split=splits_model(contender))
        self.trainer = bench.cleanup.enter_context(
            Trainer(
                model,
                bench.workload.optimizer(model.parameters()),
                bench.workload.loss,
                layout=contender.layout,
                sync=contender.sync,
                shares=setup.shares,
                precision=None if setup.precision == "none" else setup.precision,
                memory=bench.budgets,
                timeout=2 * setup.timeout_seconds,  # The benchmark's own comes first.
            )
        )
        self.trainer._group.timeline.observers.append(self._span_ended)

    def step(self, batch: InputsAndTargets) -> StepCost:
        result = self.trainer.step(batch)
        phases = {phase: result.diagnostics.get(f"{phase}_seconds", 0.0) for phase in PHASES}
        return StepCost(phases, result.bytes_sent, result.skipped)

    def trace(self, batches: Sequence[InputsAndTargets], file: Path) -> None:
        self.trainer.trace(file, steps=len(batches) - 1, warmup=1, operators=True)
        for batch in batches:
            self.trainer.step(batch)

    def _span_ended(self, name: str, _: Mapping[str, Any]) -> None:
        if name in _PHASE_OF_SPAN:
            self._bench.ended(_PHASE_OF_SPAN[name])


class BaselineTimer(PhaseTimer):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench.device)
        self._bench = bench
        self.timeline = Timeline()
        """Replaced by one that records, for a trace."""

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        with super().during(phase), contextlib.nullcontext() if phase == "wait" else self.timeline.span(phase):
            yield
        if phase != "wait":
            self._bench.ended(phase)

    def count_calls_as(self, phase: str, owner: object, method: str) -> None:
        """Until the bench is cleaned up."""
        original: Callable[..., Any] = getattr(owner, method)

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.during(phase):
                return original(*args, **kwargs)

        setattr(owner, method, timed)
        self._bench.cleanup.callback(setattr, owner, method, original)


_LOSS_SCALE = 1024.0  # So low that no step overflows, and is skipped.


class Baseline:
    """Each rank back-propagates an equal part of the rows. `sent` gives the bytes of the latest step, by formula."""

    def __init__(self, bench: Bench, model: nn.Module, watch: BaselineTimer, sent: Callable[[], float]) -> None:
        if bench.workload.rows < bench.size:
            raise Error(f"PyTorch's strategies need a row for each rank. Give --batch-size {bench.size} or more.")
        self.bench = bench
        self.model = model
        self.watch = watch
        self._sent = sent
        self._optimizer = bench.workload.optimizer(model.parameters())
        self.scaler = torch.GradScaler(bench.device.type, _LOSS_SCALE, enabled=bench.workload.setup.precision == "fp16")
        self.scaler.scale(torch.zeros((), device=bench.device))  # It starts with its first loss, and a stage has none.

    def step(self, batch: InputsAndTargets) -> StepCost:
        self._optimizer.zero_grad()
        self.passes(batch)
        with self.watch.during("optimizer"):
            self.scaler.step(self._optimizer)
            self.scaler.update()
        return StepCost(self.watch.read(), round(self._sent()))

    def trace(self, batches: Sequence[InputsAndTargets], file: Path) -> None:
        with connect(2 * self.bench.workload.setup.timeout_seconds) as group, group.call("trace"):
            tracer = StepTracer(group)
            self.watch.timeline = group.timeline
            tracer.request(file, steps=len(batches) - 1, warmup=1, operators=True)
            for number, batch in enumerate(batches):
                tracer.begin_step(number)
                self.step(batch)
                tracer.end_step()

    def passes(self, batch: InputsAndTargets) -> None:
        bench = self.bench
        whole = read_batch(batch)
        own = whole.take(cut(range(whole.samples), bench.size)[bench.rank], bench.device)
        with self.watch.during("forward"), autocast(bench):
            mean = self.scaler.scale(as_loss(bench.workload.loss(self.model, own)).mean)
        # Callbacks run in the order queued, so this comes after the last gradient, and before DDP's wait for the sums.
        mean.register_hook(lambda _: torch_compat.after_backward(partial(self.watch.switch, "wait")))
        with self.watch.during("backward"):
            mean.backward()


def autocast(bench: Bench) -> torch.autocast:
    precision = bench.workload.setup.precision
    dtype = None if precision == "none" else autocast_dtype(precision)
    return torch.autocast(bench.device.type, dtype, enabled=dtype is not None)


def recompute_blocks(model: nn.Module) -> None:
    blocks = repeated_blocks(model).values()
    if not blocks:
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


def alone(bench: Bench) -> Baseline:
    """For an bench of one rank."""
    return Baseline(bench, bench.build(split=False).to(bench.device), BaselineTimer(bench), lambda: 0)


def ddp(bench: Bench, options: DDP) -> Baseline:
    model = bench.build(split=False).to(bench.device)
    watch = BaselineTimer(bench)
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
    whole = 2 * ring_bytes(model.parameters(), bench.size)
    kept = _compress(bench, wrapped, options)
    return Baseline(bench, wrapped, watch, lambda: whole * kept())


def _compress(bench: Bench, model: DistributedDataParallel, options: DDP) -> Callable[[], float]:
    """Register the hook. Gives the part of the gradient's bytes that it sends."""
    if isinstance(options, HalfDDP):
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return lambda: 2 / bench.workload.dtype.itemsize
    if isinstance(options, PowerSGDDDP):
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=options.rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return lambda: 1 / (state.compression_stats()[0] or 1)
    return lambda: 1


def fsdp2(bench: Bench, options: FSDP2) -> Baseline:
    """PyTorch's FSDP2, with a unit for each repeated block and one for the rest."""
    model = bench.build(split=True)
    watch = BaselineTimer(bench)
    on_gpu = bench.device.type == "cuda"
    blocks: list[Any] = list(repeated_blocks(model).values())
    gathered_again = [p for block in blocks for p in block.parameters()] if options.keep == "none" else []
    sent = 2 * ring_bytes(model.parameters(), bench.size) + ring_bytes(gathered_again, bench.size)
    if options.activations == "recompute":
        recompute_blocks(model)

    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, bench.device.type)  # A new mesh would choose a backend of its own.
    offload = CPUOffloadPolicy(pin_memory=on_gpu) if options.offload else OffloadPolicy()
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=options.keep == "none", offload_policy=offload)
    fully_shard(model, mesh=mesh, reshard_after_forward=False, offload_policy=offload)
    if any(parameter.is_meta for parameter in model.parameters()):
        fill(model, torch.device("cpu") if options.offload else bench.device)
        place_buffers(model, bench.device)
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
    return Baseline(bench, model, watch, lambda: sent)

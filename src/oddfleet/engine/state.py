"""`TrainingState`: all that a trainer has, whatever its topology; and taking a model into training."""

import contextlib
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet import accelerator
from oddfleet.checkpoint.state import Progress, Traffic, Weights
from oddfleet.comm.collectives import require_same
from oddfleet.comm.connect import find_sites
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.config.errors import Error
from oddfleet.config.settings import Settings
from oddfleet.config.shares import Split
from oddfleet.config.topology import Topology
from oddfleet.config.units import format_bytes
from oddfleet.data.batch import Batch
from oddfleet.data.batches import Positions
from oddfleet.data.limit import MicrobatchLimit
from oddfleet.data.loss import CurrentLoss, DefaultLoss, LossFunction, Objective, check_loss
from oddfleet.data.modes import Modes, derive_seed, private_generators
from oddfleet.data.stats import StepStats, accumulated, total_count
from oddfleet.engine.telemetry import Meter
from oddfleet.profiler.profiler import Profiler
from oddfleet.profiler.split_check import Finding
from oddfleet.state import quantized
from oddfleet.state.buffers import Snapshot
from oddfleet.state.hooks import OutsideGradients
from oddfleet.state.materialize.filler import Filler
from oddfleet.state.memory import free_host_bytes, measure_budgets
from oddfleet.state.shard import Shard
from oddfleet.state.sharded_state import ShardedState
from oddfleet.state.start import Claim, start_alike
from oddfleet.state.update import Average, GradientScale, Norms, Updater, autocast_dtype
from oddfleet.system.disk import new_run


@dataclass
class BackwardCall:
    batch: Batch
    loss: LossFunction
    modes: Modes | None = None
    """How the model stood, if the user's code has run since."""
    has_run: bool = False
    is_sum: bool = False
    """Whether its loss is a sum over the samples."""
    stands_alone: bool = False
    """Whether its loss is added to the others' as it is, though they are of the same function."""
    first_loss: float | None = None
    """What it gave the first time, if it must give that again."""

    @property
    def term(self) -> object:
        """Calls with an equal one accumulate as one batch, and the others add up, as sums do anyway."""
        return id(self) if self.is_added else self.loss

    @property
    def is_added(self) -> bool:
        return self.is_sum or self.stands_alone

    def kept(self, model: nn.Module) -> "BackwardCall":
        return BackwardCall(self.batch.copied(), self.loss, Modes(model), stands_alone=self.stands_alone)

    def require_same_loss(self, loss: float, tolerance: float) -> None:
        """Each time that it has run. The user's code may have changed what the loss reads since the first."""
        first = self.first_loss = loss if self.first_loss is None else self.first_loss
        if math.isfinite(first) and not math.isclose(loss, first, rel_tol=tolerance, abs_tol=tolerance / 1000):
            raise Error(
                f"An earlier batch of this step had to run again, and its loss is now {loss:.6g}, where it was "
                f"{first:.6g}. So the loss reads a value that the script has changed since that call of backward. "
                "Put that value into the batch, or bind it with functools.partial."
            )

    @contextlib.contextmanager
    def as_made(self, current: CurrentLoss) -> Iterator[None]:
        """With its loss, and in a replay with the modes and the frozen parameters of the first time."""
        modes = self.modes.restored() if self.modes and self.has_run else contextlib.nullcontext()
        self.has_run = True
        with current.using(self.loss), modes:
            yield


class CallResult(NamedTuple):
    split: Split
    own: StepStats
    rank_stats: list[StepStats]
    """Of the peers."""
    carry: Any


@dataclass
class PendingStep:
    """What the engine keeps from a step's first `backward` to its update: enough to run all its batches again."""

    meter: Meter
    calls: list[BackwardCall] = field(default_factory=list)
    results: list[CallResult] = field(default_factory=list)
    """Of the calls that have run since the last roll-back."""
    trained: set[str] = field(default_factory=set)
    """The parameters that any of them trained."""
    factor: float = 1
    """Of every microbatch's sum of losses."""
    buffers: Snapshot | None = None
    """As they were before the first call."""
    undo_effects: list[Callable[[], None]] = field(default_factory=list)
    """For whatever else the calls have changed."""
    outside: OutsideGradients = field(default_factory=OutsideGradients)
    shards: list[Shard] = field(default_factory=list)
    """This rank's, of the trained parameters."""
    own: StepStats = field(default_factory=StepStats)
    rank_stats: list[StepStats] | None = None
    """The peers' sums over all calls, once the sync is finished."""
    updates_next: bool = False
    """Whether none of the user's code runs between the sync and the update."""
    norms: Norms | None = None
    """Of this rank's gradients, if they were final before the sync."""
    _put_aside: list[tuple[object, dict[Tensor, Tensor]]] = field(default_factory=list)
    """The gradients of each loss but the latest."""
    _added: dict[Tensor, Tensor] = field(default_factory=dict)
    """The sum of those to which no call can contribute any more, each divided by its count."""

    @property
    def samples(self) -> int:
        return sum(call.batch.samples for call in self.calls)

    @property
    def split(self) -> Split:
        return tuple(map(sum, zip(*(result.split for result in self.results), strict=True)))

    @property
    def has_one_loss(self) -> bool:
        return all(call.term == self.calls[0].term for call in self.calls)

    def switch_loss(self, term: object, shards: Sequence[Shard]) -> None:
        """Before a call: leave only that loss's gradients on the shards, since each loss has a count of its own."""
        if not self.results:
            return
        latest = self.calls[len(self.results) - 1].term
        if term == latest:
            return
        resumed = next((gradients for each, gradients in self._put_aside if each == term), {})
        self._put_aside = [entry for entry in self._put_aside if entry[0] != term]
        gradients = self._take_gradients(shards)
        if self.calls[len(self.results) - 1].is_added:
            count = total_count(self.results[-1].rank_stats)
            while gradients:
                tensor, gradient = gradients.popitem()
                self._added[tensor] = _sum(self._added.get(tensor), gradient * (1 / count if count else 0))
        else:
            self._put_aside.append((latest, gradients))
        for tensor, gradient in resumed.items():
            tensor.grad = gradient

    def combine_losses(self) -> StepStats:
        """Add the losses' gradients up, and return this rank's statistics of all calls.

        The update divides by the count C of all terms. So a loss with c terms is weighted by C / c, to give its mean.
        """
        counts = [total_count(result.rank_stats) for result in self.results]

        def weight(term: object) -> float:
            own = sum(count for call, count in zip(self.calls, counts, strict=True) if call.term == term)
            return sum(counts) / own if own else 0

        scaled = [(weight(term), gradients) for term, gradients in self._put_aside] + [(sum(counts), self._added)]
        if not self.has_one_loss:
            scaled.append((weight(self.calls[-1].term), self._take_gradients(self.shards)))
        self._put_aside = []
        for factor, gradients in reversed(scaled):
            while gradients:
                tensor, gradient = gradients.popitem()
                tensor.grad = _sum(tensor.grad, gradient * factor)
        return accumulated([result.own for result in self.results], [weight(call.term) for call in self.calls])

    def restore_buffers(self) -> None:
        if self.buffers:
            self.buffers.restore()
        self.buffers = None

    def roll_back(self) -> None:
        self.restore_buffers()
        self.outside.roll_back()
        while self.undo_effects:
            self.undo_effects.pop()()
        self.shards = []
        self.results = []
        self.rank_stats = None
        self._put_aside = []
        self._added = {}

    def _take_gradients(self, shards: Sequence[Shard]) -> dict[Tensor, Tensor]:
        tensors = [*(shard.tensor for shard in shards), *self.outside.tensors]
        gradients = {tensor: tensor.grad for tensor in tensors if tensor.grad is not None}
        for tensor in gradients:
            tensor.grad = None
        return gradients


def _sum(total: Tensor | None, gradient: Tensor) -> Tensor:
    if total is None:
        return gradient
    # torch adds a sparse tensor to a dense one, but not the other way round.
    return gradient + total if total.is_sparse else total.add_(gradient)


@dataclass(frozen=True)
class TrainingState:
    group: Group
    settings: Settings
    loss: CurrentLoss
    objective: Objective
    sharded_state: ShardedState
    weights: Weights
    update: Updater
    average: Average | None
    scale: GradientScale
    progress: Progress
    positions: Positions
    traffic: Traffic
    profiler: Profiler
    budgets: tuple[int, ...]
    """The bytes that each rank may use on its device."""
    findings: dict[Hashable, Finding] = field(default_factory=dict)
    """Of the split checks while the present batch is planned for."""

    @property
    def model(self) -> nn.Module:
        return self.objective.model

    def private_generators(self, *purpose: object, offset: int = 0) -> contextlib.AbstractContextManager[None]:
        """Generators of this rank's own, so that the user's stay alike on all ranks."""
        seed = derive_seed(self.progress.seed, self.group.rank, *purpose) + offset
        return private_generators(seed, self.group.device)

    def count_step(self, step: PendingStep, stepped: Sequence[int] | None) -> None:
        """Move past a step's batches. `stepped` are the places of the optimizers, unless it was skipped."""
        self.progress.batches += 1
        for call in step.calls:
            self.positions.passed(call.batch)
        self.weights.note_trained(step.trained)
        if stepped is not None:
            self.progress.steps += 1
            self.update.step_schedulers(stepped)


def make_state(
    group: Group,
    undo: contextlib.ExitStack,
    settings: Settings,
    model: nn.Module,
    *,
    loss: LossFunction | None,
    optimizer: Any,
    scheduler: Any,
    precision: str | None,
    memory: float | str | Sequence[float | str] | None,
    weights: object,
    init: Callable[[nn.Module], object] | None,
) -> TrainingState:
    """Check the arguments, and make all ranks start alike. `undo` gets what gives the model back."""
    check_loss(loss)
    facts = settings.common() | {"precision": str(precision)}
    require_same(group, "their arguments", facts, "Give the trainer the same ones on every rank.")
    Topology.of(settings.layout, group.size, settings.shares)  # It may refuse, and nothing is touched yet.
    trained_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    find_sites(group, trained_bytes, repeatable=settings.shares is not None)
    oldest = min((member.capability for member in group.members if member.capability), default=0)
    current_loss = CurrentLoss(loss or DefaultLoss())
    objective = Objective(model, current_loss, group.device, autocast_dtype(precision), least_capability=oldest)
    _check_dtypes(group, objective)
    update = Updater(group, optimizer, scheduler, settings.clip_norm, settings.clip_value)
    update.check_fit(settings.sync)
    average = Average(settings.ema) if settings.ema else None

    if any(group.exchange("the weights to read", weights is not None)):
        _require_room_to_fill(group, settings, model, memory)
    filler = Filler(group, model, weights, init, update.optimizers)
    undo.callback(Claim(model).release)
    sharded_state = ShardedState(group, model, update.optimizers, average, filler)
    undo.callback(sharded_state.release)
    start_alike(group, model, update.optimizers, filler.names)

    budgets = measure_budgets(group, memory, model.parameters())
    profiler = Profiler(group, objective, sharded_state, MicrobatchLimit(None), budgets[group.rank], memory is not None)
    seed = derive_seed(checksum(torch.get_rng_state()), list(sharded_state.parameters))
    return TrainingState(
        group=group,
        settings=settings,
        loss=current_loss,
        objective=objective,
        sharded_state=sharded_state,
        weights=Weights(group, model, sharded_state),
        update=update,
        average=average,
        scale=GradientScale(dynamic=precision == "fp16"),
        progress=Progress(*group.exchange("the run", [new_run(), seed])[0]),
        positions=Positions(group),
        traffic=Traffic(),
        profiler=profiler,
        budgets=budgets,
    )


def _require_room_to_fill(group: Group, settings: Settings, model: nn.Module, memory: object) -> None:
    """Refuse what can't fit by any plan, before its weights are downloaded."""
    parameters = list(model.parameters())
    budgets = measure_budgets(group, memory, [parameter for parameter in parameters if not parameter.is_meta])
    offloads = getattr(settings.layout, "offload", False) and group.device.type != "cpu"
    room_bytes = sum(budgets) + sum(group.exchange("the hosts' memory", free_host_bytes(group) * offloads))
    trained_bytes = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    needed_bytes = sum(parameter.nbytes for parameter in parameters) + trained_bytes
    if needed_bytes <= room_bytes:
        return
    fixes = [f"add {format_bytes(needed_bytes - room_bytes)} of memory, and some for activations"]
    if not quantized.is_in(model):
        in_nf4 = format_bytes(quantized.bytes_in_nf4(model))
        fixes.insert(0, f"train LoRA on the model in nf4, whose weights take about {in_nf4}")
    raise Error(
        f"The model does not fit. Its weights and their gradients alone need {format_bytes(needed_bytes)}, and the "
        f"ranks have {' + '.join(map(format_bytes, budgets))}. Take a smaller one, or {', or '.join(fixes)}."
    )


def _check_dtypes(group: Group, objective: Objective) -> None:
    tensors = dict([*objective.model.named_parameters(), *objective.model.named_buffers()])
    wide = [name for name, tensor in tensors.items() if tensor.dtype in (torch.float64, torch.complex128)]
    if wide and accelerator.widest_float(group.device) != torch.float64:
        raise Error(f"{wide[0]} is in float64, which {group.device.type} lacks. Use model.float(), or the CPU.")
    is_bf16 = torch.bfloat16 in {objective.autocast_dtype, *(tensor.dtype for tensor in tensors.values())}
    emulates = group.exchange("bfloat16", is_bf16 and not accelerator.has_native_bf16(group.device))
    if any(emulates) and group.rank == 0:
        slow = [f"rank {group.name(rank)}, {group.members[rank].name}" for rank in range(group.size) if emulates[rank]]
        warnings.warn(
            f"bfloat16 is emulated on {' and on '.join(slow)}, where it can take ten times as long as float32. With "
            "weights in float32, an older GPU is fast under precision='fp16', and a CPU with no precision given.",
            stacklevel=4,
        )

"""`TrainingState`: all that a trainer has, whatever its topology; and taking a model into training."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from oddfleet import accelerator
from oddfleet.checkpoint.state import Progress, Traffic
from oddfleet.checkpoint.weights import Weights
from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.comm.sites import find_sites
from oddfleet.data.batches import Positions
from oddfleet.engine.pending import PendingStep
from oddfleet.pieces.average import Average
from oddfleet.pieces.fill.filler import Filler
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.scale import GradientScale, autocast_dtype
from oddfleet.pieces.start import Claim, start_alike
from oddfleet.pieces.update import Update
from oddfleet.probe.instruments import Instruments
from oddfleet.probe.memory import measure_budgets
from oddfleet.rows.default_loss import DefaultLoss
from oddfleet.rows.generators import derive_seed, private_generators
from oddfleet.rows.loss import CurrentLoss, LossFunction, Objective, check_loss
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.disk import new_run
from oddfleet.spec.errors import Error
from oddfleet.spec.settings import Settings
from oddfleet.spec.topology import Topology


@dataclass(frozen=True)
class TrainingState:
    group: Group
    settings: Settings
    loss: CurrentLoss
    objective: Objective
    holdings: Holdings
    weights: Weights
    update: Update
    average: Average | None
    scale: GradientScale
    progress: Progress
    positions: Positions
    traffic: Traffic
    instruments: Instruments
    budgets: tuple[int, ...]
    """The bytes that each rank may use on its device."""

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
    update = Update(group, optimizer, scheduler, settings.clip_norm, settings.clip_value)
    average = Average(settings.ema) if settings.ema else None

    filler = Filler(group, model, weights, init, update.optimizers)
    undo.callback(Claim(model).release)
    holdings = Holdings(group, model, update.optimizers, average, filler)
    undo.callback(holdings.release)
    start_alike(group, model, update.optimizers, filler.names)

    budgets = measure_budgets(group, memory, model.parameters())
    instruments = Instruments(group, objective, holdings, RowLimit(None), budgets[group.rank], memory is not None)
    seed = derive_seed(checksum(torch.get_rng_state()), list(holdings.parameters))
    return TrainingState(
        group=group,
        settings=settings,
        loss=current_loss,
        objective=objective,
        holdings=holdings,
        weights=Weights(group, model, holdings),
        update=update,
        average=average,
        scale=GradientScale(dynamic=precision == "fp16"),
        progress=Progress(*group.exchange("the run", [new_run(), seed])[0]),
        positions=Positions(group),
        traffic=Traffic(),
        instruments=instruments,
        budgets=budgets,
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

"""Taking a model into training: checking the arguments, on all ranks, and making what every arrangement needs."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from oddfleet import accelerator
from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.comm.sites import find_sites
from oddfleet.pieces.average import Average
from oddfleet.pieces.fill.filler import Filler
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.scale import autocast_dtype
from oddfleet.pieces.start import Claim, start_alike
from oddfleet.pieces.update import Update
from oddfleet.planner.arrangement import Means
from oddfleet.probe.instruments import Instruments
from oddfleet.probe.memory import measure_budgets
from oddfleet.rows.default_loss import DefaultLoss
from oddfleet.rows.loss import LossFunction, Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.errors import Error
from oddfleet.spec.settings import Settings


def make_means(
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
) -> Means:
    """`undo` gets what gives the model back."""
    if not callable(loss) and loss is not None:
        raise Error(f"loss must be a function of the model and a batch, not a {type(loss).__name__}.")
    facts = settings.common() | {"precision": str(precision)}
    require_same(group, "their arguments", facts, "Give the trainer the same ones on every rank.")
    settings.layout.replica_size(len(settings.layout.working_ranks(group.size)))
    trained_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    find_sites(group, trained_bytes, repeatable=settings.shares is not None)
    oldest = min((member.capability for member in group.members if member.capability), default=0)
    objective = Objective(
        model, loss or DefaultLoss(), group.device, autocast_dtype(precision), least_capability=oldest
    )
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
    return Means(group, settings, objective, holdings, update, average, instruments, budgets)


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

"""Taking a model into training: checking the arguments, on all ranks, and making what every arrangement needs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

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
    objective = Objective(model, loss or DefaultLoss(), group.device, autocast_dtype(precision))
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

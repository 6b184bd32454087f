"""Timing the user's own loss and optimizer on each rank, well enough to compare layouts by."""

import statistics

import torch
from torch.optim import Optimizer

from oddfleet.comm.device import both_clocks
from oddfleet.comm.group import Group
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.separable import twin_of
from oddfleet.pieces.update import norms_of
from oddfleet.probe.rehearsal import run_undone
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective

_ROUNDS = 3
_PASS_SECONDS = 0.8  # Of the longer pass of a round.
_MOST_UPDATED = 1 << 24  # Elements.


def time_passes(
    group: Group, objective: Objective, batch: Batch, holdings: Holdings, most_rows: int, row_seconds: float | None
) -> tuple[float, float] | None:
    """The seconds of a row, and of a pass beside its rows. `row_seconds` is a first guess, if the loss runs here."""
    many = max(2, min(most_rows, batch.rows // group.size, int(_PASS_SECONDS / (row_seconds or 1))))
    counts, rounds = [max(2, many // 6), many] if many >= 6 else [many], []
    for _ in range(_ROUNDS):
        group.exchange("a timed pass")  # Ranks that share cores must be timed at the same moment.
        if row_seconds and many <= min(most_rows, len(batch.held)):
            passes = (lambda rows=batch.held[:n]: run_undone(objective, batch, rows, holdings) for n in counts)
            rounds.append([both_clocks(run, objective.device) for run in passes])
    if not rounds:
        return None
    # The clock that only counts this process tells how passes compare, and the wall how fast the device is.
    short, long = (min(each[which][1] for each in rounds) + 1e-7 for which in (0, -1))
    per_row = (long - short) / (many - counts[0]) if len(counts) > 1 else long / many
    per_row = min(max(per_row, 0.1 * long / many), long / many)
    scale = statistics.median(each[-1][0] for each in rounds) / long
    return per_row * scale, (long - many * per_row) * scale


def time_update(optimizer: Optimizer, holdings: Holdings, device: torch.device) -> float | None:
    """For all trained parameters, from a twin of the optimizer on one tensor. None if it has no twin."""
    trained = [holdings.parameters[name] for name in holdings.trained_names()]
    if not trained:
        return 0
    largest, total = max(trained, key=torch.Tensor.numel), sum(p.numel() for p in trained)
    size = max(1, min(largest.numel(), total // 2, _MOST_UPDATED) // 64)
    parameter = torch.nn.Parameter(torch.ones(size, 64, dtype=largest.dtype, device=device))
    gradient = parameter.grad = torch.full_like(parameter, 0.01)
    try:
        twin = twin_of(optimizer, [parameter])
        twin.step()
        repeats = max(1, min(20, _MOST_UPDATED // parameter.numel()))
        seconds, _ = both_clocks(lambda: [(norms_of([gradient]), twin.step()) for _ in range(repeats)], device)
    except Exception:
        return None
    return seconds / repeats * total / parameter.numel()

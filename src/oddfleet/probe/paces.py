"""Timing the user's own loss and optimizer on each rank, well enough to compare layouts by."""

import functools
import time
from typing import NamedTuple

import numpy
import torch
from torch.optim import Optimizer

from oddfleet.comm.group import Group
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.separable import twin_of
from oddfleet.pieces.update import norms_of
from oddfleet.probe.rehearsal import run_undone
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.timer import both_clocks

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 8
_ENOUGH_SECONDS = 4  # A core's speed can be off by half for a second or two.
_PASS_SECONDS = 0.8  # Of the longer pass of a round.
_MOST_UPDATED = 1 << 23  # Elements. From about there on, a CPU's temporaries cost page faults.


class Guess(NamedTuple):
    """From the rehearsal, and from the work that was counted."""

    row_seconds: float | None
    most_rows: int
    pass_rows: float
    """How many rows take as long as a pass itself."""


class Timing(NamedTuple):
    """By a clock that counts only this process."""

    row_seconds: float
    pass_seconds: float
    """Beside its rows."""
    update_seconds: float | None
    stretch: float
    """How much longer all that takes by the wall, since other programs have the core too."""


def time_rank(
    group: Group, objective: Objective, batch: Batch, holdings: Holdings, optimizer: Optimizer, guess: Guess
) -> Timing | None:
    """All ranks call it. None where the loss didn't run in the rehearsal."""
    many = max(2, min(guess.most_rows, batch.rows // group.size, int(_PASS_SECONDS / (guess.row_seconds or 1))))
    counts, rounds = [max(2, many // 6), many] if many >= 6 else [many], []
    start = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        # Ranks that share cores must be timed at the same moment.
        if (
            max(group.exchange("a timed pass", time.perf_counter() - start)) > _ENOUGH_SECONDS
            and done >= _FEWEST_ROUNDS
        ):
            break
        if guess.row_seconds and many <= min(guess.most_rows, len(batch.held)):
            passes = (functools.partial(run_undone, objective, batch, batch.held[:n], holdings) for n in counts)
            rounds.append([both_clocks(run, objective.device) for run in passes])
    if not rounds:
        return None
    walls, owns = numpy.array(rounds).transpose(2, 0, 1) + 1e-7  # Each is [round, count].
    # The fastest rounds give the proportions, and the usual one the pace.
    short, long, usual = owns[:, 0].min(), owns[:, -1].min(), numpy.median(owns[:, -1])
    per_row = (long - short) / (many - counts[0]) if len(counts) > 1 else long / (many + guess.pass_rows)
    per_row = min(max(per_row, 0.1 * long / many), long / many) * usual / long
    update = _time_update(optimizer, holdings, objective.device)
    return Timing(float(per_row), float(usual - many * per_row), update, float(walls.sum() / owns.sum()))


def _time_update(optimizer: Optimizer, holdings: Holdings, device: torch.device) -> float | None:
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
        _, seconds = both_clocks(lambda: [(norms_of([gradient]), twin.step()) for _ in range(repeats)], device)
    except Exception:
        return None
    return seconds / repeats * total / parameter.numel()

"""Trying, on a few rows, whether a split batch gives the loss and the buffers of the unsplit one."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oddfleet.pieces.buffers import Snapshot, buffer_slots
from oddfleet.rows.batch import Batch
from oddfleet.rows.gap import gap, tolerance_of
from oddfleet.rows.generators import drew_since, generator_states
from oddfleet.rows.loss import Objective
from oddfleet.rows.modes import eval_mode
from oddfleet.spec.errors import Error
from oddfleet.spec.profile import BufferRule, Profile
from oddfleet.torch_compat import BatchNorm, Dropout


class _Trial(NamedTuple):
    rows: int
    mean: float
    weight: float
    changes: dict[str, Tensor]


def check_split(objective: Objective, batch: Batch, rows: range, profile: Profile) -> Profile:
    """`profile` with what the trial adds. One that draws random numbers, or fails, proves nothing."""
    model = objective.model
    norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
    dropouts = [module for module in model.modules() if isinstance(module, Dropout)]
    coupled = profile.couples_rows or profile.shares_statistics
    if len(rows) < 2 or coupled or any(norm.running_mean is None for norm in norms):
        return profile
    middle = (len(rows) - 1) // 2 or 1  # Unequal parts, so that a sum can't pass for a mean.
    tolerance, rules = tolerance_of(objective), dict[str, BufferRule | None]()
    for quiet in ([*norms, *dropouts], [model]):
        states = generator_states(objective.device)
        try:
            with eval_mode(quiet), warnings.catch_warnings(action="ignore"):  # They'd be about too few rows.
                whole, *parts = (_try(objective, batch, part) for part in (rows, rows[:middle], rows[middle:]))
        except Error:
            raise
        except Exception:
            break
        random = drew_since(states, objective.device)
        for name in sorted({name for trial in (whole, *parts) for name in trial.changes}):
            rules[name] = _rule(name, whole, parts, tolerance) or ("mean" if random else None)
        if not random:
            return dataclasses.replace(
                profile,
                buffer_rules=rules,
                split_losses=gap(whole.mean, [(p.mean, p.weight) for p in parts], tolerance),
            )
    return dataclasses.replace(profile, buffer_rules=rules)


def _try(objective: Objective, batch: Batch, rows: range) -> _Trial:
    before = Snapshot(buffer_slots(objective.model))
    try:
        outcome = objective(batch, rows)
        return _Trial(len(rows), float(outcome.mean.detach()), outcome.weight, before.changes())
    finally:
        before.restore()


def _rule(name: str, whole: _Trial, parts: Sequence[_Trial], tolerance: float) -> BufferRule | None:
    nothing = torch.zeros_like(next(trial.changes[name] for trial in (whole, *parts) if name in trial.changes))
    wanted = whole.changes.get(name, nothing)
    if not math.isfinite(whole.mean):
        return "mean"
    rules: dict[BufferRule, list[float]] = {"mean": [part.rows / whole.rows for part in parts], "sum": [1] * len(parts)}
    for rule, weights in rules.items():
        got = sum(part.changes.get(name, nothing) * weight for part, weight in zip(parts, weights, strict=True))
        # A change is known no better than the buffer's own rounding, which may be far larger than it.
        if (got - wanted).abs().max() <= max(tolerance, 1e-3) * wanted.abs().max() + 1e-6:
            return rule
    return None

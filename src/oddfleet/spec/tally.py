"""A step's scalars: what each rank adds up over its rows, and the totals of all ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass
class Tally:
    """One rank's part of a step. It travels as JSON."""

    rows: int = 0
    count: float = 0.0
    loss_sum: float = 0.0
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """Each metric's sum, and the count of the terms that reported it."""
    changed_buffers: list[str] = field(default_factory=list)
    carries: bool = False
    fingerprint: list[Any] = field(default_factory=list)
    """Of the global batch as this rank saw it."""
    growth: float = 1.0
    """The size of these rows over that of the first batch's."""
    busy_seconds: float = 0.0
    """Spent on passes, without the waits for other ranks."""
    forward_seconds: float = 0.0
    """The forward passes' part of that."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The sync's own."""
    loads: dict[str, Any] = field(default_factory=dict)
    """The layout's own."""
    lead_seconds: float | None = None
    """From the last step's gradients to this step's first pass: the optimizer, and the user's loop."""
    totals: Sequence[int] = ()
    """Of this rank's earlier steps, if the run is recorded."""
    parts: list[dict[str, Any]] = field(default_factory=list)
    """If it is a replica's, the tallies of its ranks."""
    last_call: dict[str, Any] | None = None
    """If it adds up several calls of `backward`, the tally of the last."""

    def of_last_call(self) -> "Tally":
        return Tally(**self.last_call) if self.last_call else self


def accumulated(calls: Sequence[Tally], weights: Sequence[float]) -> Tally:
    """One rank's tally for a step of several calls of `backward`. Each call's loss counts `weights` times."""
    if len(calls) == 1:
        return calls[0]
    rows = sum(call.rows for call in calls)
    leads = [call.lead_seconds for call in calls if call.lead_seconds is not None]
    exact_marks = [call.fingerprint[0] for call in calls]
    return replace(
        calls[-1],
        rows=rows,
        count=total_count(calls),
        loss_sum=sum(call.loss_sum * weight for call, weight in zip(calls, weights, strict=True)),
        metrics=_metric_sums(calls),
        fingerprint=[exact_marks, *(mark for call in calls for mark in call.fingerprint[1:])],
        growth=sum(call.growth * call.rows for call in calls) / rows if rows else 1.0,
        busy_seconds=sum(call.busy_seconds for call in calls),
        forward_seconds=sum(call.forward_seconds for call in calls),
        lead_seconds=sum(leads) if len(leads) == len(calls) else None,
        last_call=vars(calls[-1]),
    )


def merged(tallies: Sequence[Tally]) -> Tally:
    """One for ranks that work together, and are as slow as their slowest."""
    if len(tallies) == 1:
        return tallies[0]
    slowest = max(tallies, key=lambda tally: tally.busy_seconds)
    return Tally(
        rows=sum(tally.rows for tally in tallies),
        count=total_count(tallies),
        loss_sum=sum(tally.loss_sum for tally in tallies),
        metrics=_metric_sums(tallies),
        fingerprint=tallies[0].fingerprint,
        growth=slowest.growth,
        busy_seconds=slowest.busy_seconds,
        lead_seconds=slowest.lead_seconds,
        parts=[vars(tally) for tally in tallies],
    )


def total_count(tallies: Sequence[Tally]) -> float:
    return sum(tally.count for tally in tallies)


def mean_loss(tallies: Sequence[Tally]) -> float:
    count = total_count(tallies)
    return sum(tally.loss_sum for tally in tallies) / count if count else math.nan


def mean_metrics(tallies: Sequence[Tally]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in _metric_sums(tallies).items()}


def _metric_sums(tallies: Sequence[Tally]) -> dict[str, list[float]]:
    sums = {}
    for name in dict.fromkeys(name for tally in tallies for name in tally.metrics):
        parts = [tally.metrics[name] for tally in tallies if name in tally.metrics]
        sums[name] = [sum(part[0] for part in parts), sum(part[1] for part in parts)]
    return sums

"""A step's scalars: what each rank adds up over its samples, and the totals of all ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass
class StepStats:
    """One rank's part of a step. It travels as JSON."""

    samples: int = 0
    count: float = 0.0
    loss_sum: float = 0.0
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """Each metric's sum, and the count of the terms that reported it."""
    changed_buffers: list[str] = field(default_factory=list)
    carries: bool = False
    fingerprint: list[Any] = field(default_factory=list)
    """Of the global batch as this rank saw it."""
    settings: list[Any] = field(default_factory=list)
    """A mark of the optimizers' settings."""
    growth: float = 1.0
    """The size of these samples over that of the first batch's."""
    busy_seconds: float = 0.0
    """Spent on passes, without the waits for other ranks."""
    forward_seconds: float = 0.0
    """The forward passes' part of that."""
    grad_norm: list[float] | None = None
    """This rank's report of it, if no sync will change its gradients."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The sync's own."""
    loads: dict[str, Any] = field(default_factory=dict)
    """The layout's own."""
    lead_seconds: float | None = None
    """From the last step's gradients to this step's first pass: the optimizer, and the user's loop."""
    last_seconds: float = 0.0
    """Of the step before."""
    bubble_seconds: float = 0.0
    """For which even the busiest rank of its replica must wait for the others."""
    totals: Sequence[int] = ()
    """Of this rank's earlier steps, if the run is recorded."""
    parts: list[dict[str, Any]] = field(default_factory=list)
    """If it is a replica's, the statistics of its ranks."""
    last_call: dict[str, Any] | None = None
    """If it adds up several calls of `backward`, the statistics of the last."""

    def of_last_call(self) -> "StepStats":
        return StepStats(**self.last_call) if self.last_call else self


def accumulated(calls: Sequence[StepStats], weights: Sequence[float]) -> StepStats:
    """One rank's statistics for a step of several calls of `backward`. Each call's loss counts `weights` times."""
    if len(calls) == 1:
        return calls[0]
    samples = sum(call.samples for call in calls)
    leads = [call.lead_seconds for call in calls if call.lead_seconds is not None]
    exact_marks = [call.fingerprint[0] for call in calls]
    return replace(
        calls[-1],
        samples=samples,
        count=total_count(calls),
        loss_sum=sum(call.loss_sum * weight for call, weight in zip(calls, weights, strict=True)),
        metrics=_metric_sums(calls),
        fingerprint=[exact_marks, *(mark for call in calls for mark in call.fingerprint[1:])],
        growth=sum(call.growth * call.samples for call in calls) / samples if samples else 1.0,
        busy_seconds=sum(call.busy_seconds for call in calls),
        forward_seconds=sum(call.forward_seconds for call in calls),
        lead_seconds=sum(leads) if len(leads) == len(calls) else None,
        last_call=vars(calls[-1]),
    )


def merged(rank_stats: Sequence[StepStats]) -> StepStats:
    """One for ranks that work together, and are as slow as their slowest."""
    if len(rank_stats) == 1:
        return rank_stats[0]
    slowest = max(rank_stats, key=lambda stats: stats.busy_seconds)
    return StepStats(
        samples=sum(stats.samples for stats in rank_stats),
        count=total_count(rank_stats),
        loss_sum=sum(stats.loss_sum for stats in rank_stats),
        metrics=_metric_sums(rank_stats),
        fingerprint=rank_stats[0].fingerprint,
        growth=slowest.growth,
        busy_seconds=slowest.busy_seconds,
        lead_seconds=slowest.lead_seconds and slowest.lead_seconds + slowest.bubble_seconds,
        parts=[vars(stats) for stats in rank_stats],
    )


def total_count(rank_stats: Sequence[StepStats]) -> float:
    return sum(stats.count for stats in rank_stats)


def mean_loss(rank_stats: Sequence[StepStats]) -> float:
    count = total_count(rank_stats)
    return sum(stats.loss_sum for stats in rank_stats) / count if count else math.nan


def mean_metrics(rank_stats: Sequence[StepStats]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in _metric_sums(rank_stats).items()}


def _metric_sums(rank_stats: Sequence[StepStats]) -> dict[str, list[float]]:
    sums = {}
    for name in dict.fromkeys(name for stats in rank_stats for name in stats.metrics):
        parts = [stats.metrics[name] for stats in rank_stats if name in stats.metrics]
        sums[name] = [sum(part[0] for part in parts), sum(part[1] for part in parts)]
    return sums

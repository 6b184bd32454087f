"""How far a run is from the one alone, step by step, and whether rounding can account for that.

A tensor is judged by how it has moved since the start: the mean difference of that, against its mean size. The largest
difference would not do, as Adam moves an entry whose gradient is a rounding error by a whole step in either direction.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oddfleet.verify.record import Record, Run
from oddfleet.verify.rounding import ROUNDINGS

LOSS, GRAD_NORM = "the loss", "the gradient's norm"
_NOISE_FACTOR = 10
_ALL_NOISE = 0.25  # A tensor whose course a nudge changes by this part is steered by rounding alone.


class Gap(NamedTuple):
    """In the loss, the gradient's norm or a tensor. Step 0 is the start."""

    trainer: int
    step: int
    name: str
    largest: float
    mean: float
    size: float
    allowed: float

    @property
    def is_of_tensor(self) -> bool:
        return self.name not in (LOSS, GRAD_NORM)


def gaps_between(alone: Run, other: Run) -> list[Gap]:
    """For the steps that both made, in their order. A tensor that neither has changed is left out."""
    pairs = enumerate(zip(alone.records(), other.records(), strict=False))
    gaps = [gap for trainer, records in pairs for gap in _of_trainer(trainer, (alone, other), records)]
    return sorted(gaps, key=lambda gap: gap.step)


def beyond_rounding(gaps: Sequence[Gap], noise: Sequence[Gap] = ()) -> list[Gap]:
    """`noise` is what a nudge did to the run alone."""
    floors: dict[tuple[int, str], dict[int, float]] = {}
    for gap in noise:
        if gap.step and math.isfinite(gap.mean):
            is_all_noise = gap.is_of_tensor and gap.mean > _ALL_NOISE * gap.size
            floor = math.inf if is_all_noise else _NOISE_FACTOR * gap.mean
            floors.setdefault((gap.trainer, gap.name), {})[gap.step] = floor

    def allowed(gap: Gap) -> float:
        earlier = [floor for step, floor in floors.get((gap.trainer, gap.name), {}).items() if step <= gap.step]
        return max([gap.allowed, *earlier])

    return [gap for gap in gaps if gap.mean > allowed(gap) or math.isinf(gap.mean)]


def _of_trainer(trainer: int, runs: Sequence[Run], records: Sequence[Record]) -> Iterator[Gap]:
    ours, theirs = records
    if not ours.changed or not theirs.changed:
        return
    tolerance = max(ROUNDINGS[record.precision].tolerance for record in records)

    def tensors(step: int, name: str) -> list[Tensor | None]:
        return [run.tensor(trainer, record, step, name) for run, record in zip(runs, records, strict=True)]

    for step in range(min(len(ours.steps), len(theirs.steps)) + 1):
        if step:
            a, b = ours.steps[step - 1], theirs.steps[step - 1]
            for name, x, y in ((LOSS, a.loss, b.loss), (GRAD_NORM, a.grad_norm, b.grad_norm)):
                difference = float(_difference(*torch.tensor([x, y], dtype=torch.float64)))
                size = abs(x) if math.isfinite(x) else 0
                yield Gap(trainer, step, name, difference, difference, size, tolerance * size)
        for name in dict.fromkeys([*ours.changed[step], *theirs.changed[step]]):
            yield Gap(trainer, step, name, *_measure(tensors(step, name), tensors(0, name) if step else [], tolerance))


def _measure(
    now: Sequence[Tensor | None], start: Sequence[Tensor | None], tolerance: float
) -> tuple[float, float, float, float]:
    a, b = now
    if a is None or b is None or a.shape != b.shape:
        return math.inf, math.inf, 0, 0
    if not a.numel():
        return 0, 0, 0, 0
    moved = [a.double(), b.double()]
    largest = float(_difference(*moved).max())
    for index, first in enumerate(start):
        if first is not None and first.shape == a.shape:
            moved[index] = moved[index] - first.double().nan_to_num(0, 0, 0)
    size = _mean_size(moved[0])
    own_rounding = torch.finfo(a.dtype).eps * _mean_size(a.double()) if a.is_floating_point() else 0
    return largest, float(_difference(*moved).mean()), size, tolerance * size + own_rounding


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """Infinite where only one is a number."""
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(math.inf, math.inf))


def _mean_size(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().mean())

"""What the loop keeps count of: its place and the epoch's means, which checkpoints hold, and its speed."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from oddfleet.spec.results import StepResult
from oddfleet.zoo.job.events import Figures, Speed

MEASURING_STEPS = 4
_TIMED_STEPS = 200


@dataclass
class Progress:
    """A checkpoint's `extra`."""

    data: str
    """The training data's fingerprint."""
    batches: int = 0
    """Skipped steps too."""
    rows: int = 0
    sums: Figures = field(default_factory=dict)
    """It and `rows` cover the epoch's updates so far."""
    carry: Any = None
    spared_steps: list[int] = field(default_factory=list)
    """Their checkpoints are never removed."""
    version: int = 1

    def begin_epoch(self) -> None:
        self.rows, self.sums, self.carry = 0, {}, None

    def add(self, result: StepResult, rows: int) -> None:
        self.batches += 1
        self.carry = None if result.skipped else result.carry  # It may be what is not finite.
        if not result.skipped:
            self.rows += rows
            for name, value in {"loss": result.loss, **result.metrics}.items():
                self.sums[name] = self.sums.get(name, 0.0) + value * rows

    def means(self) -> Figures:
        return {name: total / self.rows for name, total in self.sums.items()}


class Stopwatch:
    def __init__(self, unit: str) -> None:
        self.steps = 0
        self._unit = unit
        self._latest: deque[tuple[float, float]] = deque(maxlen=_TIMED_STEPS)

    def add(self, seconds: float, units: float) -> Speed:
        if self.steps <= MEASURING_STEPS:  # Those steps time the fleet, and are not typical.
            self._latest.clear()
        self.steps += 1
        self._latest.append((seconds, units))
        times, counts = zip(*self._latest, strict=True)
        mean = sum(times) / len(times)
        return Speed(
            step_seconds=mean,
            step_seconds_deviation=math.dist(times, [mean] * len(times)) / math.sqrt(len(times)),
            units_per_second=sum(counts) / sum(times),
            unit=self._unit,
        )

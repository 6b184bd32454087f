"""What the loop keeps count of: its place and the epoch's means, which checkpoints hold, and its speed."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from oddfleet.spec.results import StepResult
from oddfleet.zoo.job.events import Figures, Speed

MEASURING_STEPS = 4
_TIMED_STEPS = 200


@dataclass
class Account:
    """One rank's part of the figures. Under gossip and DiLoCo, no other rank knows it until they meet."""

    rows: int = 0
    sums: Figures = field(default_factory=dict)
    """It and `rows` cover the epoch's updates so far."""
    skips: int = 0
    """In a row, up to the latest step."""
    seconds: float = 0.0

    def add(self, result: StepResult, rows: int) -> None:
        self.seconds += result.seconds
        self.skips = self.skips + 1 if result.skipped else 0
        if rows and not result.skipped:
            self.rows += rows
            for name, value in {"loss": result.loss, **result.metrics}.items():
                self.sums[name] = self.sums.get(name, 0.0) + value * rows

    def means(self) -> Figures:
        return {name: total / self.rows for name, total in self.sums.items()}


def merged(accounts: Sequence[Account]) -> Account:
    names = dict.fromkeys(name for account in accounts for name in account.sums)
    return Account(
        rows=sum(account.rows for account in accounts),
        sums={name: sum(account.sums.get(name, 0.0) for account in accounts) for name in names},
        seconds=max(account.seconds for account in accounts),
    )


@dataclass
class Progress:
    """A checkpoint's `extra`."""

    data: str
    """The training data's fingerprint."""
    accounts: list[Account]
    """By rank. The others' are those of the latest meeting."""
    batches: int = 0
    """Skipped steps too."""
    carry: Any = None
    spared_steps: list[int] = field(default_factory=list)
    """Their checkpoints are never removed."""
    version: int = 2

    def to_extra(self) -> dict[str, Any]:
        return vars(self) | {"accounts": [vars(account) for account in self.accounts]}

    @classmethod
    def from_extra(cls, extra: Mapping[str, Any], ranks: int) -> Self:
        accounts = [Account(**fields) for fields in extra["accounts"]]
        if len(accounts) != ranks:
            whole = merged(accounts)
            accounts = [whole, *(Account(seconds=whole.seconds) for _ in range(ranks - 1))]
        return cls(**{**extra, "accounts": accounts})


class Throughput:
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

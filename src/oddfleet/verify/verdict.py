"""What `oddfleet verify` found, as text and as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from oddfleet.spec.text import format_table


@dataclass(frozen=True)
class Cause:
    name: str
    advice: str


@dataclass(frozen=True)
class Place:
    trainer: int
    """Counted from 0, in the order in which the script made them."""
    step: int
    """0 is the start."""
    name: str


@dataclass(frozen=True)
class Row:
    trainer: int
    step: int
    layout: str
    shares: tuple[float, ...]
    loss_alone: float
    loss: float
    largest_difference: float
    """Of any entry of a parameter or a buffer."""
    tensor: str


@dataclass(frozen=True)
class Check:
    """One run on the ranks, against the one alone."""

    same: bool
    steps: tuple[Row, ...]
    first_difference: Place | None
    first_tensor: Place | None
    causes: tuple[Cause, ...]
    error: str
    """What went wrong on the ranks, and not alone."""
    notes: tuple[str, ...]

    def __str__(self) -> str:
        several = any(row.trainer for row in self.steps)
        header = ("trainer", "step", "layout", "shares", "loss alone", "on the ranks", "largest difference", "in")
        rows = [
            (
                *(row.trainer, row.step, row.layout, " ".join(f"{share:.0%}" for share in row.shares)),
                *(f"{row.loss_alone:.7g}", f"{row.loss:.7g}", f"{row.largest_difference:.2g}", row.tensor),
            )
            for row in self.steps
        ]
        table = format_table(header[not several :], [row[not several :] for row in rows]) if rows else ""
        return "\n".join(filter(None, [table, *self.notes]))


@dataclass(frozen=True)
class Verdict:
    ranks: int
    checks: tuple[Check, ...]

    @property
    def same(self) -> bool:
        return all(check.same for check in self.checks)

    def to_json(self) -> str:
        largest = self._largest()
        summary = {"version": 1, "same": self.same, "largest_difference": largest and largest.largest_difference}
        return json.dumps(_finite(summary | asdict(self)))

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [*map(str, self.checks), self._conclusion()]))

    def _largest(self) -> Row | None:
        rows = [row for check in self.checks for row in check.steps]
        return max(rows, key=lambda row: row.largest_difference, default=None)

    def _conclusion(self) -> str:
        last, largest = self.checks[-1], self._largest()
        if self.same:
            size = "No weight differs at all."
            if largest and largest.largest_difference:
                size = f"The largest difference is {largest.largest_difference:.2g}, in {largest.tensor}."
            return f"Same: on {self.ranks} ranks the script gets what it gets alone, up to rounding. {size}"
        lines = [f"Different: on {self.ranks} ranks the script doesn't get what it gets alone.", last.error]
        if first := last.first_difference:
            lines.append(f"The first difference is in {_located(first)}.")
        if last.first_tensor and last.first_tensor != first:
            lines.append(f"The first tensor to differ is {_located(last.first_tensor)}.")
        return "\n".join(filter(None, [*lines, *(f"Likely cause: {cause.advice}" for cause in last.causes)]))


def _located(place: Place) -> str:
    when = f"at step {place.step}" if place.step else "before the first step"
    return f"{place.name}, {when}{f' of trainer {place.trainer}' * bool(place.trainer)}"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""An axis of a chart: its range, its unit and its ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oddfleet.report.ticks import round_step

Quantity = Literal["number", "steps", "seconds", "bytes", "fraction", "ratio"]

_UNITS: dict[Quantity, Sequence[tuple[float, str]]] = {
    "seconds": ((1e-3, "ms"), (1, "s"), (60, "min"), (3600, "h")),
    "bytes": ((1, "B"), (1e3, "kB"), (1e6, "MB"), (1e9, "GB"), (1e12, "TB")),
    "fraction": ((0.01, "%"),),
    "ratio": ((1, "×"),),
}
_MOST_PARTS = 5
_WIDE_RANGE = 40
_SMALLEST = 1e-100


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    """In `unit`s, or their logarithms."""
    ticks: Sequence[float]
    """Likewise."""
    unit_size: float = 1
    unit: str = ""
    is_log: bool = False

    def place(self, value: float) -> float:
        """From 0 to 1."""
        value /= self.unit_size
        return self._place(math.log10(max(value, _SMALLEST)) if self.is_log else value)

    def labels(self) -> list[tuple[float, str]]:
        """Each tick's place and text."""
        return [(self._place(tick), self._text(10**tick if self.is_log else tick)) for tick in self.ticks]

    def _place(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)

    def _text(self, value: float) -> str:
        if not self.unit and 1e4 <= max(self.ticks) < 1e9 and not self.is_log and value:
            return f"{value / 1e6:g}M" if max(self.ticks) >= 1e6 else f"{value / 1e3:g}k"
        text = f"{value + 0.0:g}".replace("-", "−")
        return f"{text}{' ' * self.unit.isalpha()}{self.unit}" if value else text


def make_axis(values: Sequence[float], quantity: Quantity, *, vertical: bool = False, may_log: bool = False) -> Axis:
    """A vertical one ends at ticks. Only plain numbers need not start at 0."""
    low, high = min(values, default=0), max(values, default=1)
    units = _UNITS.get(quantity, ((1, ""),))
    size, unit = next(((size, unit) for size, unit in reversed(units) if high >= 2 * size), units[0])
    low, high = low / size, high / size
    if may_log and low > _SMALLEST and high > _WIDE_RANGE * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        ends = (first, last) if vertical else (math.log10(low), math.log10(high))
        powers = range(math.ceil(ends[0]), math.floor(ends[1]) + 1, math.ceil((last - first) / _MOST_PARTS))
        return Axis(ends[0], ends[1], powers, size, unit, is_log=True)

    if quantity != "number":
        low = min(low, 0)
    if high - low <= max(1e-4 * abs(high), _SMALLEST):
        margin = abs(high) / 10 if abs(high) > _SMALLEST else 1
        low, high = low - margin * bool(low), high + margin
    step = max(round_step(high - low, _MOST_PARTS), quantity == "steps")
    if vertical:
        low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
    ticks = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return Axis(low, high, [tick * step for tick in ticks], size, unit)

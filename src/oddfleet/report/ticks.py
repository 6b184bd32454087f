"""Round numbers for an axis."""

import math


def round_step(span: float, most: float) -> float:
    """The least of 1, 2 and 5 times a power of ten that cuts the span into at most so many parts."""
    power = 10.0 ** math.floor(math.log10(span / most))
    return next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= most * (1 + 1e-9))


def round_ticks(end: float, most: float) -> list[float]:
    """From 0 up to `end`."""
    step = round_step(end, most)
    return [index * step for index in range(math.floor(end / step + 1e-9) + 1)]

"""Whether the losses of a batch's parts add up to that of the whole."""

import math
from collections.abc import Sequence

import torch

from oddfleet.rows.loss import Objective

CHECKED_ROWS = 5  # Two unequal parts, each with the two rows that BatchNorm needs.


def tolerance_of(objective: Objective) -> float:
    dtypes = {objective.autocast_dtype, *(parameter.dtype for parameter in objective.model.parameters())}
    if dtypes & {torch.float16, torch.bfloat16}:
        return 2e-2
    return 2e-3 if objective.device.type == "cuda" else 2e-5  # A GPU may round to TF32, by the shape of a product.


def gap(whole: float, parts: Sequence[tuple[float, float]], tolerance: float) -> tuple[float, float] | None:
    """The unsplit and the split loss, if they differ. Each part is a mean and its weight."""
    weighed = [(mean, weight) for mean, weight in parts if weight]
    if not weighed or not math.isfinite(whole):
        return None
    split = sum(mean * weight for mean, weight in weighed) / sum(weight for _, weight in weighed)
    scale = max(abs(whole), *(abs(mean) for mean, _ in weighed))
    return None if abs(split - whole) <= tolerance * scale else (whole, split)

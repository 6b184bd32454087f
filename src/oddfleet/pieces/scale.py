"""The factor by which each part's sum of losses is back-propagated, before the global count is known.

Every part uses the same factor, and one division afterwards takes it out again. It is near 1 / count, so that
gradients have their usual size on the way, times a loss scale under fp16.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from oddfleet.spec.errors import Error

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_STEPS = 2000  # As torch.amp.GradScaler has it, with the first scale below.
_FIRST_SCALE = 2.0**16


def autocast_dtype(precision: object) -> torch.dtype | None:
    if not isinstance(precision, str | None) or precision not in _PRECISIONS:
        raise Error(f"Unknown precision {precision!r}. The known ones: None (the model's own), 'bf16', 'fp16'.")
    return _PRECISIONS[precision]


@dataclass
class GradientScale:
    dynamic: bool
    loss_scale: float = _FIRST_SCALE
    good_steps: int = 0
    terms_per_row: float | None = None
    """A power of two, so that its value has no effect on rounding."""

    def expect(self, terms_per_row: float) -> None:
        if self.terms_per_row is None and 0 < terms_per_row < math.inf:
            self.terms_per_row = 2.0 ** round(math.log2(terms_per_row))

    def factor(self, rows: int) -> float:
        return (self.loss_scale if self.dynamic else 1) / (rows * (self.terms_per_row or 1))

    def record(self, finite: bool) -> None:
        if not self.dynamic:
            return
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.loss_scale = max(self.loss_scale / 2, 1 / _FIRST_SCALE)
        elif self.good_steps == _GROWTH_STEPS:
            self.loss_scale, self.good_steps = self.loss_scale * 2, 0

    def diagnostics(self) -> dict[str, float]:
        return {"loss_scale": self.loss_scale} if self.dynamic else {}

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "dynamic"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

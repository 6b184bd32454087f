"""What the trainer's calls return. It is the same on every rank, but for what each rank measures of itself."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class StepResult:
    loss: float
    """The mean over all terms of the global batch."""
    grad_norm: float
    """The 2-norm of the whole gradient, before clipping."""
    skipped: bool
    """Whether the loss or its gradient was not finite, so that nothing was updated."""
    seconds: float
    """Without the measuring that comes before the first step."""
    bytes_sent: int
    """By this rank."""
    metrics: dict[str, float]
    diagnostics: dict[str, float]
    carry: Any
    """The loss's `carry` for all rows, detached."""


@dataclass(frozen=True, kw_only=True)
class BackwardResult:
    """Of one call's batch alone."""

    loss: float
    metrics: dict[str, float]
    carry: Any


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    loss: float
    metrics: dict[str, float]
    diagnostics: dict[str, float]
    """This rank's bytes and messages in all steps so far, and its distance from the agreed model."""

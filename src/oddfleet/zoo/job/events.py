"""What a job tells those who watch it, on the main rank. Figures are dicts of `loss` and the task's metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from oddfleet.spec.plan import Plan
from oddfleet.spec.results import StepResult

Figures = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Started:
    model: str
    folder: Path
    parameters: int
    trained_parameters: int
    batch_size: int
    step: int
    """Above 0 if the run resumes."""
    total_steps: int
    epoch_batches: int


@dataclass(frozen=True)
class Planned:
    plan: Plan


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Of the latest steps, with the loading of their rows."""

    step_seconds: float
    step_seconds_deviation: float
    units_per_second: float
    unit: str


@dataclass(frozen=True)
class Stepped:
    step: int
    result: StepResult
    lr: float
    speed: Speed


@dataclass(frozen=True)
class EpochEnded:
    epoch: int
    step: int
    figures: Figures


@dataclass(frozen=True)
class Evaluated:
    step: int
    figures: Figures
    ema_figures: Figures | None


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The last event. Every rank gets it as the job's result too."""

    folder: Path
    steps: int
    epochs: float
    parameters: int
    trained_parameters: int
    plan: Plan
    seconds: float
    bytes_sent: int
    """By this rank. It and `seconds` count from the latest start."""
    speed: Speed | None
    train: Figures
    """The means of the latest epoch, so far."""
    eval: Figures | None
    eval_ema: Figures | None
    sample: str | None
    checkpoint: Path
    weights: Path | None
    stopped_by: str | None
    """The name of the signal, if one cut the run short."""


Event = Started | Planned | Stepped | EpochEnded | Evaluated | Summary
Watch = Callable[[Event], None]


def as_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with null for a figure that is not finite."""
    return to_json(value, indent=indent, inf_nan_mode="null").decode()

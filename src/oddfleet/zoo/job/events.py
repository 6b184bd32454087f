"""What a job tells those who watch it, on the main rank. Figures are dicts of `loss` and the task's metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from oddfleet.spec.plan import Plan
from oddfleet.spec.results import StepResult
from oddfleet.zoo.job.comparison import Comparison, Entry

Figures = dict[str, float]


@dataclass(frozen=True)
class Prepared:
    """The data is read, and the model is built."""

    overview: str
    is_dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class Rehearsed:
    """The last event of a dry run."""

    overview: str
    parameters: int
    trained_parameters: int
    batch_size: int
    total_steps: int
    plan: Plan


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
    steps_apart: bool
    """Whether each rank steps a model of its own, so that a step's figures are the main rank's."""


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


@dataclass(frozen=True, kw_only=True)
class Evaluated:
    step: int
    figures: Figures
    ema_figures: Figures | None
    local_figures: list[Figures] | None
    """Of each rank's own model, where ranks step apart."""
    diagnostics: Figures
    """The ranks' means: of bytes and messages so far, and of the distance from the agreed model."""
    sample: str | None = None


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The last event of a run."""

    folder: Path
    steps: int
    epochs: float
    parameters: int
    trained_parameters: int
    plan: Plan
    seconds: float
    """Since the latest start."""
    training_seconds: float
    """In all of the run's steps, on the slowest rank."""
    bytes_sent: int | None
    """By a rank in all of the run's steps, on average. It is known at an evaluation."""
    speed: Speed | None
    peak_memory_bytes: list[int]
    """By rank, since the latest start."""
    train: Figures
    """The means of the latest epoch, so far."""
    eval: Figures | None
    eval_ema: Figures | None
    eval_local: list[Figures] | None
    consensus_distance: float | None
    sample: str | None
    checkpoint: Path
    weights: Path | None
    stopped_by: str | None
    """The name of the signal, if one cut the run short."""


@dataclass(frozen=True)
class Turn:
    """The next run of a comparison begins."""

    sync: str
    number: int
    count: int


@dataclass(frozen=True)
class Compared:
    """It has ended, one way or another."""

    entry: Entry


Event = (
    Prepared | Rehearsed | Started | Planned | Stepped | EpochEnded | Evaluated | Summary | Turn | Compared | Comparison
)
Watch = Callable[[Event], None]


def as_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with null for a figure that is not finite."""
    return to_json(value, indent=indent, inf_nan_mode="null").decode()

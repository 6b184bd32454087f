"""What a job tells those who watch it, on the main rank. Figures are dicts of `loss` and the task's metrics."""

import contextlib
import dataclasses
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic_core import to_json

from oddfleet.config.errors import Error
from oddfleet.config.plan import Plan
from oddfleet.config.results import StepResult
from oddfleet.config.units import format_bytes, format_table
from oddfleet.recipes.job.config import Config

# The result of training with several syncs, and the table that it prints as.

_FORMATS = {"accuracy": ".1%", "perplexity": ".5g"}


def format_figure(name: str, value: float) -> str:
    return f"{value:{_FORMATS.get(name, '.4f')}}"


@dataclass(frozen=True, kw_only=True)
class SyncResult:
    sync: str
    folder: Path
    status: Literal["finished", "diverged", "unfinished"]
    eval: dict[str, float] | None = None
    bytes_sent: int | None = None
    training_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class SyncComparison:
    version: int = 1
    folder: Path
    shares: tuple[float, ...]
    runs: list[SyncResult]
    stopped_by: str | None
    """The name of the signal, if one cut the comparison short."""

    def __str__(self) -> str:
        known = {name for run in self.runs for name in run.eval or ()}
        names = ["loss", *[name for name in ("accuracy", "perplexity") if name in known][:1]]
        header = ["sync", "held-out loss", *names[1:], "sent by a rank", "time"]
        rows = [[run.sync, *_cells(run, names)] for run in self.runs]
        return format_table(header, rows)


def _cells(run: SyncResult, names: list[str]) -> list[str]:
    if run.eval is None:
        return [run.status, *[""] * (len(names) + 1)]
    figures = [format_figure(name, run.eval[name]) for name in names]
    return [*figures, format_bytes(run.bytes_sent or 0), f"{run.training_seconds:,.1f} s"]


JobFigures = dict[str, float]


@dataclass(frozen=True)
class Prepared:
    """The data is read, and the model is built."""

    overview: str
    is_dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class DryRunEnded:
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
    figures: JobFigures


@dataclass(frozen=True, kw_only=True)
class Evaluated:
    step: int
    figures: JobFigures
    ema_figures: JobFigures | None
    local_figures: list[JobFigures] | None
    """Of each rank's own model, where ranks step apart."""
    diagnostics: JobFigures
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
    train: JobFigures
    """The means of the latest epoch, so far."""
    eval: JobFigures | None
    eval_ema: JobFigures | None
    eval_local: list[JobFigures] | None
    consensus_distance: float | None
    sample: str | None
    checkpoint: Path
    weights: Path | None
    stopped_by: str | None
    """The name of the signal, if one cut the run short."""


@dataclass(frozen=True)
class ComparedTurn:
    """The next run of a comparison begins."""

    sync: str
    number: int
    count: int


@dataclass(frozen=True)
class Compared:
    """It has ended, one way or another."""

    entry: SyncResult


Event = (
    Prepared
    | DryRunEnded
    | Started
    | Planned
    | Stepped
    | EpochEnded
    | Evaluated
    | Summary
    | ComparedTurn
    | Compared
    | SyncComparison
)
EventHandler = Callable[[Event], None]


def as_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with null for a figure that is not finite."""
    return to_json(value, indent=indent, inf_nan_mode="null").decode()


# What the loop keeps count of: its place and the epoch's means, which checkpoints hold, and its speed.

MEASURING_STEPS = 4
_TIMED_STEPS = 200


@dataclass
class Account:
    """One rank's part of the figures. Under a local sync, no other rank knows it until they meet."""

    rows: int = 0
    sums: JobFigures = field(default_factory=dict)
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

    def means(self) -> JobFigures:
        return {name: total / self.rows for name, total in self.sums.items()}


def merged(accounts: Sequence[Account]) -> Account:
    names = dict.fromkeys(name for account in accounts for name in account.sums)
    return Account(
        rows=sum(account.rows for account in accounts),
        sums={name: sum(account.sums.get(name, 0.0) for account in accounts) for name in names},
        seconds=max(account.seconds for account in accounts),
    )


@dataclass
class JobProgress:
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


class SpeedMeter:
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


# Writes a job's figures for TensorBoard and for Weights & Biases. A tracker that fails costs a warning, not a step.

Write = Callable[[int, JobFigures, str | None], None]
"""Takes a step, figures by name, and any sample."""


@contextlib.contextmanager
def tensorboard_watch(folder: Path, step: int) -> Iterator[EventHandler]:
    """What an earlier start wrote after `step` is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, figures: JobFigures, sample: str | None) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)
        if sample:  # Indented, or TensorBoard would render it as Markdown.
            writer.add_text("sample", "    " + sample.replace("\n", "\n    "), step)

    # Its queue has no limit: the writer's thread dies on a full disk, and a full queue would then block the step.
    writer = SummaryWriter(str(folder), purge_step=step + 1, max_queue=0)
    with _watching("TensorBoard", write, writer.close) as watch:
        yield watch


@contextlib.contextmanager
def wandb_watch(folder: Path, config: Config) -> Iterator[EventHandler]:
    """wandb's own variables choose the project and the account. A resumed run goes on in the same wandb run."""
    import wandb

    # wandb ends the name of each start's folder with the run's id.
    earlier = max((folder / "wandb").glob("*run-*-*"), default=None)
    try:
        run = wandb.init(
            id=earlier.name.rpartition("-")[2] if earlier else None,
            name=folder.name,
            dir=folder,
            resume="allow",
            config=dataclasses.asdict(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise Error(f"Cannot start wandb: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from error
    # wandb's own steps may never go back, as ours do on resuming.
    run.define_metric("*", step_metric="steps")

    def write(step: int, figures: JobFigures, sample: str | None) -> None:
        text = {"sample": wandb.Table(columns=["sample"], data=[[sample]])} if sample else {}
        run.log({"steps": step, **figures, **text})

    with _watching("wandb", write, run.finish) as watch:
        yield watch


@contextlib.contextmanager
def _watching(name: str, write: Write, close: Callable[[], object]) -> Iterator[EventHandler]:
    has_failed = False

    def attempt(call: Callable[[], object]) -> None:
        nonlocal has_failed
        try:
            call()
        except Exception as error:  # A full disk or a lost connection, as the library chooses to report it.
            if not has_failed:
                warnings.warn(f"{name} gets no more figures: {error}", stacklevel=2)
            has_failed = True

    def watch(event: Event) -> None:
        if isinstance(event, Stepped | EpochEnded | Evaluated) and not has_failed:
            sections = _sections(event).items()
            figures = {f"{section}/{name}": value for section, each in sections for name, value in each.items()}
            attempt(lambda: write(event.step, figures, event.sample if isinstance(event, Evaluated) else None))

    try:
        yield watch
    finally:
        attempt(close)


def _sections(event: Stepped | EpochEnded | Evaluated) -> dict[str, JobFigures]:
    match event:
        case Stepped(_, result, lr) if not result.skipped:
            return {
                "train": {"loss": result.loss, **result.metrics, "grad_norm": result.grad_norm, "lr": lr},
                "step": {"seconds": result.seconds, "bytes_sent": result.bytes_sent, **result.diagnostics},
            }
        case EpochEnded(_, _, figures):
            return {"epoch": figures}
        case Evaluated():
            local = {f"eval_local/{rank}": figures for rank, figures in enumerate(event.local_figures or ())}
            return {"eval": event.figures | event.diagnostics, "eval_ema": event.ema_figures or {}, **local}
    return {}

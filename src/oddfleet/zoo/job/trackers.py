"""Writes a job's figures for TensorBoard and for Weights & Biases. A tracker that fails costs a warning, not a step."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from oddfleet.spec.errors import Error
from oddfleet.zoo.job.config import Config
from oddfleet.zoo.job.events import EpochEnded, Evaluated, Event, Figures, Stepped, Watch

Write = Callable[[int, Figures, str | None], None]
"""Takes a step, figures by name, and any sample."""


@contextlib.contextmanager
def tensorboard_watch(folder: Path, step: int) -> Iterator[Watch]:
    """What an earlier start wrote after `step` is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, figures: Figures, sample: str | None) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)
        if sample:  # Indented, or TensorBoard would render it as Markdown.
            writer.add_text("sample", "    " + sample.replace("\n", "\n    "), step)

    # Its queue has no limit: the writer's thread dies on a full disk, and a full queue would then block the step.
    writer = SummaryWriter(str(folder), purge_step=step + 1, max_queue=0)
    with _watching("TensorBoard", write, writer.close) as watch:
        yield watch


@contextlib.contextmanager
def wandb_watch(folder: Path, config: Config) -> Iterator[Watch]:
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

    def write(step: int, figures: Figures, sample: str | None) -> None:
        text = {"sample": wandb.Table(columns=["sample"], data=[[sample]])} if sample else {}
        run.log({"steps": step, **figures, **text})

    with _watching("wandb", write, run.finish) as watch:
        yield watch


@contextlib.contextmanager
def _watching(name: str, write: Write, close: Callable[[], object]) -> Iterator[Watch]:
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


def _sections(event: Stepped | EpochEnded | Evaluated) -> dict[str, Figures]:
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

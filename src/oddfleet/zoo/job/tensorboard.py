"""Writes a job's figures for TensorBoard."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from oddfleet.zoo.job.events import EpochEnded, Evaluated, Event, Figures, Stepped, Watch


@contextlib.contextmanager
def tensorboard_watch(folder: Path, step: int) -> Iterator[Watch]:
    """What an earlier start wrote after `step` is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    def write(section: str, figures: Figures, step: int) -> None:
        for name, value in figures.items():
            writer.add_scalar(f"{section}/{name}", value, step)

    def watch(event: Event) -> None:
        match event:
            case Stepped(step, result, lr) if not result.skipped:
                write("train", {"loss": result.loss, **result.metrics, "grad_norm": result.grad_norm, "lr": lr}, step)
                write("step", {"seconds": result.seconds, "bytes_sent": result.bytes_sent, **result.diagnostics}, step)
            case EpochEnded(_, step, figures):
                write("epoch", figures, step)
            case Evaluated(step=step):
                write("eval", event.figures | event.diagnostics, step)
                write("eval_ema", event.ema_figures or {}, step)
                for rank, figures in enumerate(event.local_figures or ()):
                    write(f"eval_local/{rank}", figures, step)

    with SummaryWriter(str(folder), purge_step=step + 1) as writer:
        yield watch

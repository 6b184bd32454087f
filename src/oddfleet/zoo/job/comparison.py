"""The result of training with several syncs, and the table that it prints as."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oddfleet.spec.text import format_bytes, format_table

_FORMATS = {"accuracy": ".1%", "perplexity": ".5g"}


def format_figure(name: str, value: float) -> str:
    return f"{value:{_FORMATS.get(name, '.4f')}}"


@dataclass(frozen=True, kw_only=True)
class Entry:
    sync: str
    folder: Path
    status: Literal["finished", "diverged", "unfinished"]
    eval: dict[str, float] | None = None
    bytes_sent: int | None = None
    training_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    version: int = 1
    folder: Path
    shares: tuple[float, ...]
    runs: list[Entry]
    stopped_by: str | None
    """The name of the signal, if one cut the comparison short."""

    def __str__(self) -> str:
        known = {name for run in self.runs for name in run.eval or ()}
        names = ["loss", *[name for name in ("accuracy", "perplexity") if name in known][:1]]
        header = ["sync", "held-out loss", *names[1:], "sent by a rank", "time"]
        rows = [[run.sync, *_cells(run, names)] for run in self.runs]
        return format_table(header, rows)


def _cells(run: Entry, names: list[str]) -> list[str]:
    if run.eval is None:
        return [run.status, *[""] * (len(names) + 1)]
    figures = [format_figure(name, run.eval[name]) for name in names]
    return [*figures, format_bytes(run.bytes_sent or 0), f"{run.training_seconds:,.1f} s"]

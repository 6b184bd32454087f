"""Shows a training job: facts and results on standard output, progress on standard error."""

import logging
import math
import os
import shlex
import sys
import textwrap
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from oddfleet.config.units import format_bytes, format_seconds, format_table
from oddfleet.recipes.job import events
from oddfleet.recipes.job.events import (
    Compared,
    ComparedTurn,
    DryRunEnded,
    EpochEnded,
    Evaluated,
    Event,
    JobFigures,
    Planned,
    Prepared,
    Speed,
    Started,
    Stepped,
    Summary,
    SyncComparison,
    format_figure,
)

_LINE_SECONDS = 5.0  # Between progress lines, where there is no terminal.
_SILENT_SECONDS = 6.0
_TEXT_COLUMNS = 70  # With room for the echo of a Ctrl-C, which would wrap a full line and leave it behind.
_LOAD = "load/"
_ROUTERS = (_LOAD, "balance", "router_z", "dropped")


class _Activity(logging.Handler):
    """Says what the job is doing whenever it has been silent for a while. The job logs that as each part begins."""

    def __init__(self, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say
        self._warn = warn
        self.spoke_at = self._began_at = time.monotonic()
        self._doing = "Starting"
        self._logger = logging.getLogger("oddfleet.recipes")
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._speak_up, name="oddfleet-progress", daemon=True)

    def __enter__(self) -> None:
        self._before = self._logger.level, self._logger.propagate
        self._logger.setLevel(logging.INFO)
        self._logger.propagate = False
        self._logger.addHandler(self)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self._logger.removeHandler(self)
        self._logger.setLevel(self._before[0])
        self._logger.propagate = self._before[1]

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._warn(record.getMessage())
        else:
            self.begin(record.getMessage())

    def begin(self, doing: str) -> None:
        self._doing = doing

    def _speak_up(self) -> None:
        while not self._ended.wait(_LINE_SECONDS / 10):
            if time.monotonic() > self.spoke_at + _SILENT_SECONDS and _is_main():
                self._say(f"{self._doing} ({time.monotonic() - self._began_at:.0f} s since the start)")


class Display:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        console = Console(stderr=True)
        self._bar = Progress(
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            BarColumn(bar_width=min(max(console.width - _TEXT_COLUMNS, 5), 40)),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True, table_column=Column(no_wrap=True)),
            console=console,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
        )
        self._is_live = console.is_interactive
        self._total_steps = 0
        self._line_time = -math.inf
        self._task = self._bar.add_task("")
        self._compares = self._steps_apart = False
        self._warned: set[str] = set()
        self._warnings = warnings.catch_warnings()
        self._activity = _Activity(self._print, self._warn)
        self._printing = threading.RLock()

    def __enter__(self) -> Self:
        self._warnings.__enter__()
        warnings.showwarning = self._warn
        self._activity.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._activity.__exit__()
        self._warnings.__exit__(None, None, None)
        self._hide_bar()

    def show(self, event: Event) -> None:
        """In a comparison, the table is the only result, and all else is progress."""
        match event:
            case Prepared(overview, is_dry_run):
                self._print(f"{overview}\n", is_result=is_dry_run)
            case DryRunEnded():
                text = f"{_parameters(event)}\n{event.total_steps:,} steps of {event.batch_size} rows\n\n{event.plan}"
                self._end(event, f"{text}\n\nThis was a dry run: no run folder was written.", is_result=True)
            case Started():
                self._activity.begin("Planning, and taking the first step")
                self._print(_opening(event), is_result=not self._compares)
                self._total_steps = event.total_steps
                self._steps_apart = event.steps_apart
                self._bar.reset(self._task, total=event.total_steps, completed=event.step)
            case Planned(plan):
                self._print(f"{plan}\n", is_result=not self._compares)
            case Stepped():
                self._step(event)
            case EpochEnded(epoch, step, figures):
                self._print(f"Epoch {epoch}, step {step}: training {_figures(figures)}")
            case Evaluated() if event.step < self._total_steps or self._compares:
                self._print(_evaluation(event))
            case Summary() if not self._compares:
                self._end(event, _closing(event), is_result=not event.stopped_by)
            case ComparedTurn(sync, number, count):
                self._compares = True
                self._print(f"Run {number} of {count}: {sync}")
            case Compared(entry):
                self._hide_bar()
                self._print(f"{entry.sync}: {entry.status}\n")
            case SyncComparison():
                self._print(str(event), is_result=True)
                if event.stopped_by:
                    self._end(event, f"\nStopped by {event.stopped_by}.\n{_how_to_resume(event.folder)}", False)
                else:
                    self._end(event, f"\nRuns: {event.folder}", True)

    def _end(self, result: Summary | SyncComparison | DryRunEnded, text: str, is_result: bool) -> None:
        self._hide_bar()
        self._print(text, is_result)
        if self._as_json:
            print(events.as_json(result, indent=1), flush=True)

    def _warn(self, message: Warning | str, *_: object, **__: object) -> None:
        """Once, without the place in the code. The main rank speaks for all."""
        text = " ".join(str(message).split())
        if text not in self._warned and _is_main():
            self._warned.add(text)
            self._print(f"Warning: {text}")

    def _step(self, event: Stepped) -> None:
        loss = "not finite, skipped" if event.result.skipped else f"loss {event.result.loss:.3f}"
        text = f"{'rank 0: ' * self._steps_apart}{loss}  {_speed(event.speed, '  ')}"
        self._activity.begin(f"Taking step {event.step + 1}")
        if self._is_live:
            with self._printing:
                self._activity.spoke_at = time.monotonic()
                self._bar.update(self._task, completed=event.step, description=text)
                self._bar.start()  # Only now, since libraries print their warnings in the first step.
        elif time.monotonic() > self._line_time + _LINE_SECONDS or event.step == self._total_steps:
            self._line_time = time.monotonic()
            self._print(f"Step {event.step}/{self._total_steps}  {text}")

    def _print(self, text: str, is_result: bool = False) -> None:
        stream = sys.stdout if is_result and not self._as_json else sys.stderr
        encoding = stream.encoding or "utf-8"
        with self._printing:
            self._activity.spoke_at = time.monotonic()
            was_shown = self._hide_bar()
            try:
                print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
                if was_shown:
                    self._bar.start()
            except OSError:  # A closed pipe or terminal, or a full disk, must not keep the run from saving.
                self._is_live = False

    def _hide_bar(self) -> bool:
        was_shown = self._bar.live.is_started
        if was_shown:
            try:
                self._bar.stop()
            except OSError:
                return False
        return was_shown


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def quieten_hugging_face() -> None:
    """Before it is imported. Every rank would print the same bars and warnings, and bars need a terminal."""
    if not _is_main():
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not (_is_main() and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _parameters(event: Started | DryRunEnded) -> str:
    trained = f", of which {event.trained_parameters:,} train" * (event.trained_parameters < event.parameters)
    return f"{event.parameters:,} parameters{trained}"


def _opening(started: Started) -> str:
    resumed = f"Resuming after step {started.step}.\n" * (started.step > 0)
    return (
        f"{started.model}: {_parameters(started)}\n"
        f"{started.total_steps:,} steps of {started.batch_size} rows, {started.epoch_batches:,} to an epoch\n"
        f"Run folder: {started.folder}\n{resumed}"
    )


def _evaluation(event: Evaluated) -> str:
    parts = [f"Step {event.step}: held-out {_figures(event.figures)}"]
    if event.ema_figures:
        parts.append(f"averaged weights: {_figures(event.ema_figures)}")
    if event.local_figures:
        parts.append(f"ranks' own weights: {_spread(event.local_figures, event.diagnostics['consensus_distance'])}")
    sample = "\n" + textwrap.indent(event.sample.strip("\n"), "  ") if event.sample else ""
    return "; ".join(parts) + sample


def _spread(by_rank: list[JobFigures], distance: float | None) -> str:
    losses = [figures["loss"] for figures in by_rank]
    most = math.nan if any(map(math.isnan, losses)) else max(losses)
    return f"loss {min(losses):.4f} to {most:.4f}, consensus distance {distance:.3g}"


def _how_to_resume(folder: Path) -> str:
    return f"To go on: oddfleet train --resume --out {shlex.quote(str(folder))}"


def _closing(summary: Summary) -> str:
    if summary.stopped_by:
        return (
            f"Stopped by {summary.stopped_by} after step {summary.steps}, and saved {summary.checkpoint}\n"
            f"{_how_to_resume(summary.folder)}"
        )
    lines = [""]
    if summary.speed:
        lines.append(f"Reached step {summary.steps} in {summary.seconds:,.0f} s: {_speed(summary.speed, ', ')}")
    lines.append(f"Peak memory by rank: {', '.join(map(format_bytes, summary.peak_memory_bytes))}")
    lines.append(f"Held-out {_figures(summary.eval or {})}")
    if summary.eval_ema:
        lines.append(f"Averaged weights: held-out {_figures(summary.eval_ema)}")
    if summary.eval_local:
        lines.append(f"Ranks' own weights: held-out {_spread(summary.eval_local, summary.consensus_distance)}")
    if loads := _loads(summary.eval or {}):
        lines += ["", "Each expert's part of the held-out tokens:", textwrap.indent(loads, "  ")]
    if "dropped" in summary.train:
        lines.append(f"Dropped in the latest epoch: {summary.train['dropped']:.1%} of the routers' choices")
    if summary.sample:
        lines += ["", "Sample:", textwrap.indent(summary.sample.strip("\n"), "  ")]
    return "\n".join([*lines, "", f"Checkpoint: {summary.checkpoint}", f"Weights:    {summary.weights}"])


def _loads(figures: JobFigures) -> str:
    layers: dict[str, list[str]] = {}
    for name, value in figures.items():
        if name.startswith(_LOAD):
            layers.setdefault(name.removeprefix(_LOAD).rpartition("/")[0], []).append(f"{value:.1%}")
    experts = max(map(len, layers.values()), default=0)
    rows = [[layer, *loads, *[""] * (experts - len(loads))] for layer, loads in layers.items()]
    return format_table(["layer", *map(str, range(experts))], rows) if rows else ""


def _speed(speed: Speed, separator: str) -> str:
    unit = "tokens" if speed.unit == "bytes" else speed.unit
    rate = f"{speed.units_per_second:,.0f}" if speed.units_per_second >= 10 else f"{speed.units_per_second:.2f}"
    mean, time_unit = format_seconds(speed.step_seconds).split()
    deviation = speed.step_seconds_deviation * (1000 if time_unit == "ms" else 1)
    return f"{rate} {unit}/s{separator}{mean} ± {deviation:.{len(mean.partition('.')[2])}f} {time_unit} a step"


def _figures(figures: JobFigures) -> str:
    """Without the routers', which are too many for a line."""
    shown = {name: value for name, value in figures.items() if not name.startswith(_ROUTERS)}
    return ", ".join(f"{name} {format_figure(name, value)}" for name, value in shown.items()) or "skipped"

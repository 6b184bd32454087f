"""Shows a training job: facts and results on standard output, progress on standard error."""

import math
import os
import shlex
import sys
import textwrap
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from oddfleet.spec.text import format_seconds
from oddfleet.zoo.job import events
from oddfleet.zoo.job.events import EpochEnded, Evaluated, Event, Figures, Planned, Speed, Started, Stepped, Summary

_LINE_SECONDS = 5.0  # Between progress lines, where there is no terminal.
_TEXT_COLUMNS = 70  # With room for the echo of a Ctrl-C, which would wrap a full line and leave it behind.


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
        self._total_steps, self._line_time = 0, -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hide_bar()

    def show(self, event: Event) -> None:
        match event:
            case Started():
                self._print(_opening(event), is_result=True)
                self._total_steps = event.total_steps
                self._bar.add_task("", total=event.total_steps, completed=event.step)
            case Planned(plan):
                self._print(f"{plan}\n", is_result=True)
            case Stepped():
                self._step(event)
            case EpochEnded(epoch, step, figures):
                self._print(f"Epoch {epoch}, step {step}: training {_figures(figures)}")
            case Evaluated(step, figures, ema_figures) if step < self._total_steps:
                average = f"; averaged weights: {_figures(ema_figures)}" if ema_figures else ""
                self._print(f"Step {step}: held-out {_figures(figures)}{average}")
            case Summary():
                self._hide_bar()
                self._print(_closing(event), is_result=not event.stopped_by)
                if self._as_json:
                    print(events.as_json(event, indent=1), flush=True)

    def _step(self, event: Stepped) -> None:
        loss = "not finite, skipped" if event.result.skipped else f"loss {event.result.loss:.3f}"
        text = f"{loss}  {_speed(event.speed, '  ')}"
        if self._is_live:
            self._bar.update(self._bar.task_ids[0], completed=event.step, description=text)
            self._bar.start()  # Only now, since libraries print their warnings in the first step.
        elif time.monotonic() > self._line_time + _LINE_SECONDS or event.step == self._total_steps:
            self._line_time = time.monotonic()
            self._print(f"Step {event.step}/{self._total_steps}  {text}")

    def _print(self, text: str, is_result: bool = False) -> None:
        was_shown = self._hide_bar()
        stream = sys.stdout if is_result and not self._as_json else sys.stderr
        encoding = stream.encoding or "utf-8"
        try:
            print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
            if was_shown:
                self._bar.start()
        except OSError:  # A closed pipe or terminal must not keep the run from saving.
            self._is_live = False

    def _hide_bar(self) -> bool:
        if was_shown := self._bar.live.is_started:
            try:
                self._bar.stop()
            except OSError:
                return False
        return was_shown


def quieten_hugging_face() -> None:
    """Before it is imported. Every rank would print the same bars and warnings, and bars need a terminal."""
    is_main = os.environ.get("RANK", "0") == "0"
    if not is_main:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not (is_main and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _opening(started: Started) -> str:
    trained = f", of which {started.trained_parameters:,} train" * (started.trained_parameters < started.parameters)
    resumed = f"Resuming after step {started.step}.\n" * (started.step > 0)
    return (
        f"{started.model}: {started.parameters:,} parameters{trained}\n"
        f"{started.total_steps:,} steps of {started.batch_size} rows, {started.epoch_batches:,} to an epoch\n"
        f"Run folder: {started.folder}\n{resumed}"
    )


def _closing(summary: Summary) -> str:
    if summary.stopped_by:
        return (
            f"Stopped by {summary.stopped_by} after step {summary.steps}, and saved {summary.checkpoint}\n"
            f"To go on: oddfleet train --resume --out {shlex.quote(str(summary.folder))}"
        )
    lines = [""]
    if summary.speed:
        lines.append(f"Reached step {summary.steps} in {summary.seconds:,.0f} s: {_speed(summary.speed, ', ')}")
    lines.append(f"Held-out {_figures(summary.eval or {})}")
    if summary.eval_ema:
        lines.append(f"Averaged weights: held-out {_figures(summary.eval_ema)}")
    if summary.sample:
        lines += ["", "Sample:", textwrap.indent(summary.sample.strip("\n"), "  ")]
    return "\n".join([*lines, "", f"Checkpoint: {summary.checkpoint}", f"Weights:    {summary.weights}"])


def _speed(speed: Speed, separator: str) -> str:
    unit = "images" if speed.unit == "images" else "tokens"
    rate = f"{speed.units_per_second:,.0f}" if speed.units_per_second >= 10 else f"{speed.units_per_second:.2f}"
    mean, time_unit = format_seconds(speed.step_seconds).split()
    deviation = speed.step_seconds_deviation * (1000 if time_unit == "ms" else 1)
    return f"{rate} {unit}/s{separator}{mean} ± {deviation:.{len(mean.partition('.')[2])}f} {time_unit} a step"


def _figures(figures: Figures) -> str:
    formats = {"accuracy": ".1%", "perplexity": ".5g"}
    return ", ".join(f"{name} {value:{formats.get(name, '.4f')}}" for name, value in figures.items()) or "skipped"

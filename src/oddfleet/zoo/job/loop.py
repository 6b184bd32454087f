"""The training loop: step, and in between save, evaluate and watch for a stop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oddfleet.spec.errors import Error
from oddfleet.trainer import Trainer, WeightsName
from oddfleet.zoo.job.checkpoints import FIGURES, checkpoint_at, prune
from oddfleet.zoo.job.config import Config, Epochs
from oddfleet.zoo.job.events import EpochEnded, Evaluated, Figures, Planned, Speed, Stepped, Watch, as_json
from oddfleet.zoo.job.folder import add_epoch, replace_text
from oddfleet.zoo.job.optimizers import Optimization
from oddfleet.zoo.job.progress import MEASURING_STEPS, Progress, Stopwatch
from oddfleet.zoo.job.schedule import rate_factor, total_steps
from oddfleet.zoo.job.stop import Stop, sheltered
from oddfleet.zoo.tasks.task import Task

MOST_SKIPS = 50  # In a row. Under fp16, the loss scale comes down from its greatest value to its least in 32.


class _Stopped(Exception):
    """Raised on all ranks at once."""


def epoch_batches(task: Task) -> int:
    return -(-len(task.train) // task.batch_size)


@dataclass(kw_only=True)
class Loop:
    config: Config
    task: Task
    trainer: Trainer
    optimization: Optimization
    progress: Progress
    folder: Path
    stop: Stop
    watch: Watch
    speed: Speed | None = field(init=False, default=None)
    evaluation: Evaluated | None = field(init=False, default=None)
    """That of the present weights, if they have had one."""
    bytes_sent: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self._epoch_batches = epoch_batches(self.task)
        self._stopwatch = Stopwatch(self.task.unit)
        self._saved_batches = self.progress.batches
        self._skips = 0

    @property
    def epochs(self) -> float:
        return self.progress.batches / self._epoch_batches

    def run(self) -> bool:
        """Returns whether the run reached its end. Either way, its last step is saved."""
        task, config = self.task, self.config
        batches = self.trainer.batches(
            task.train,
            task.batch_size,
            epochs=None,
            shuffle=not task.carries_state,
            seed=config.seed,
            collate=task.collate,
            workers=config.workers,
        )
        try:
            self._between_steps()  # An evaluation may be due that the run stopped before.
            with sheltered(batches) as stream:
                while not self._is_over():
                    self._step(stream)
                    self._between_steps()
        except _Stopped:
            self._save()
            return False
        return True

    def train_figures(self) -> Figures:
        return self._with_derived(self.progress.means())

    def _is_over(self) -> bool:
        if self.config.epochs:
            return self.epochs >= self.config.epochs
        return self.trainer.steps >= total_steps(self.config, self._epoch_batches)

    def _step(self, stream: Iterator[Any]) -> None:
        trainer, progress, start = self.trainer, self.progress, time.perf_counter()
        if self.epochs.is_integer():
            progress.begin_epoch()
        factor = rate_factor(self.config, self._epoch_batches, trainer.steps)
        self.optimization.set_rates(factor)
        batch = next(stream)
        result = trainer.step((batch, progress.carry) if self.task.carries_state else batch)

        progress.add(result, len(batch))
        self.evaluation = None
        self.bytes_sent += result.bytes_sent
        self.speed = self._stopwatch.add(time.perf_counter() - start, len(batch) * self.task.units_per_row)
        self.watch(Stepped(trainer.steps, result, factor * (self.config.lr or 0), self.speed))
        timed = self._stopwatch.steps
        if timed == MEASURING_STEPS or (timed < MEASURING_STEPS and self._is_over()):
            self.watch(Planned(trainer.plan))
        if self.epochs.is_integer():
            self._end_epoch()
        self._skips = self._skips + 1 if result.skipped else 0
        if self._skips == MOST_SKIPS:
            raise Error(
                f"After step {trainer.steps}, {MOST_SKIPS} batches in a row had a loss or gradient that is not finite. "
                "Try a lower --lr, a longer --warmup, or bf16 in place of fp16."
            )

    def _end_epoch(self) -> None:
        ended = EpochEnded(int(self.epochs), self.trainer.steps, self.train_figures())
        if self.trainer.is_main:
            add_epoch(self.folder, as_json({"epoch": ended.epoch, "step": ended.step, **ended.figures}))
        if self.config.save_epochs != "all" and self._ends_one_of(self.config.save_epochs):
            self.progress.spared_steps.append(ended.step)
        self.watch(ended)

    def _between_steps(self) -> None:
        """Saving comes first, since an evaluation may take long."""
        config = self.config
        milestone = self._is_over() or self._ends_one_of(config.save_epochs)
        if milestone or self._is_multiple(config.save_every):
            self._save()
        if self.progress.batches and self.stop.poll():
            raise _Stopped
        if milestone or self._is_multiple(config.eval_every) or self._ends_one_of(config.eval_epochs):
            averaged = self._evaluate("ema") if config.ema is not None and self.trainer.steps else None
            self.evaluation = Evaluated(self.trainer.steps, self._evaluate(None), averaged)
            if self._saved_batches == self.progress.batches:
                self._write_figures()
            self.watch(self.evaluation)

    def _is_multiple(self, interval: int) -> bool:
        return interval > 0 and self.trainer.steps > 0 and not self._skips and self.trainer.steps % interval == 0

    def _ends_one_of(self, epochs: Epochs) -> bool:
        return self.epochs > 0 and self.epochs.is_integer() and (epochs == "all" or self.epochs in epochs)

    def _evaluate(self, weights: WeightsName) -> Figures:
        def until_stopped(stream: Iterator[Any]) -> Iterator[Any]:
            for batch in stream:
                if self.stop.poll():
                    raise _Stopped
                yield batch

        task = self.task
        # Under the training rows' seed, as many held-out rows would pass for the same stream and resume in its place.
        seed, workers = self.config.seed + 1, self.config.workers
        batches = self.trainer.batches(
            task.held_out, task.batch_size, shuffle=False, seed=seed, collate=task.collate, workers=workers
        )
        with sheltered(batches) as stream:
            result = self.trainer.evaluate(until_stopped(stream), weights=weights)
        return self._with_derived({"loss": result.loss, **result.metrics})

    def _with_derived(self, figures: Figures) -> Figures:
        return {**figures, **self.task.figures(figures["loss"])} if figures else {}

    def _save(self) -> None:
        if self._saved_batches == self.progress.batches:
            return
        self._write_figures()
        self.trainer.save(checkpoint_at(self.folder, self.trainer.steps), vars(self.progress))
        self._saved_batches = self.progress.batches
        if self.trainer.is_main:
            prune(self.folder, self.config.keep, self.progress.spared_steps)

    def _write_figures(self) -> None:
        if self.trainer.is_main:
            figures = {
                "version": 1,
                "step": self.trainer.steps,
                "epochs": self.epochs,
                "train": self.train_figures(),
                "eval": self.evaluation and self.evaluation.figures,
                "eval_ema": self.evaluation and self.evaluation.ema_figures,
            }
            replace_text(checkpoint_at(self.folder, self.trainer.steps) / FIGURES, as_json(figures, indent=1) + "\n")

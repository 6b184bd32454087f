"""The training loop: step, and in between save, evaluate and watch for a stop.

Under gossip and DiLoCo, a step's loss and whether it was skipped are each rank's own. So the loop decides by what all
ranks count alike or have told each other, and it waits for all of them only to save, to evaluate and to end.
"""

import contextlib
import dataclasses
import logging
import math
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.comm.mesh import Posted
from oddfleet.data.batches import Batches
from oddfleet.engine.inference import WeightsName
from oddfleet.engine.trainer import Trainer
from oddfleet.rows.tree import leaves
from oddfleet.spec.disk import FIGURES
from oddfleet.spec.errors import Error
from oddfleet.spec.local_syncs import LOCAL_SYNCS
from oddfleet.spec.parse import parse_sync
from oddfleet.spec.results import Evaluation
from oddfleet.zoo.job.checkpoints import checkpoint_at, names_like
from oddfleet.zoo.job.config import Config, Epochs
from oddfleet.zoo.job.events import EpochEnded, Evaluated, Figures, Planned, Speed, Stepped, Watch, as_json
from oddfleet.zoo.job.folder import add_epoch, replace_log
from oddfleet.zoo.job.optimizers import Optimization
from oddfleet.zoo.job.progress import MEASURING_STEPS, Account, Progress, Throughput, merged
from oddfleet.zoo.job.records import copy_records
from oddfleet.zoo.job.schedule import rate_factor, total_steps
from oddfleet.zoo.job.stop import Stop, sheltered
from oddfleet.zoo.tasks.task import Task

MOST_SKIPS = 50  # In a row. Under fp16, the loss scale comes down from its greatest value to its least in 32.
_log = logging.getLogger(__name__)


class Diverged(Error):
    """Raised on all ranks at once, so they can go on to another run."""


class _Stopped(Exception):
    """Raised on all ranks at once."""


def epoch_batches(task: Task) -> int:
    return -(-len(task.train) // task.batch_size)


def training_batches(trainer: Trainer, task: Task, config: Config) -> Batches:
    return trainer.batches(
        task.train,
        task.batch_size,
        epochs=None,
        shuffle=not task.carries_state,
        seed=config.seed,
        collate=task.collate,
        workers=config.workers,
    )


@dataclass(kw_only=True)
class Loop:
    group: Group
    config: Config
    task: Task
    trainer: Trainer
    optimization: Optimization
    progress: Progress
    folder: Path
    stop: Stop
    watch: Watch
    elastic: bool
    speed: Speed | None = field(init=False, default=None)
    evaluation: Evaluated | None = field(init=False, default=None)
    """That of the present weights, if they have had one."""

    def __post_init__(self) -> None:
        self.steps_apart = self.group.size > 1 and type(parse_sync(self.config.sync[0])) in LOCAL_SYNCS
        self._epoch_batches = epoch_batches(self.task)
        self._stopwatch = Throughput(self.task.unit)
        self._saved_batches = self.progress.batches
        self._account = self.progress.accounts[self.group.rank]
        self._ended_epochs: deque[tuple[int, int, Posted]] = deque()
        self._advanced = True
        """Whether the latest batch counted as a step."""
        self._diverged_at: int | None = None

    @property
    def epochs(self) -> float:
        return self.progress.batches / self._epoch_batches

    def run(self) -> bool:
        """Returns whether the run reached its end. Either way, its last step is saved."""
        batches = training_batches(self.trainer, self.task, self.config)
        try:
            self._between_steps()  # An evaluation may be due that the run stopped before.
            with sheltered(batches) as stream:
                while not self._is_over():
                    self._step(stream)
                    self._between_steps()
        except _Stopped:
            self._meet()
            self._save()
            return False
        return True

    def train_figures(self) -> Figures:
        """Of all ranks, once they have met."""
        return self._with_derived(merged(self.progress.accounts).means())

    def _is_over(self) -> bool:
        if self.config.epochs:
            return self.epochs >= self.config.epochs
        return self.trainer.steps >= total_steps(self.config, self._epoch_batches)

    def _step(self, stream: Iterator[Any]) -> None:
        trainer, progress, account, start = self.trainer, self.progress, self._account, time.perf_counter()
        if self.epochs.is_integer():
            account.rows, account.sums, progress.carry = 0, {}, None
        steps = trainer.steps
        factor = rate_factor(self.config, self._epoch_batches, steps)
        self.optimization.set_rates(factor)
        batch = next(stream)
        result = trainer.step((batch, progress.carry) if self.task.carries_state else batch)
        if self.steps_apart:  # Mixing comes after the optimizer, and a mean of unit vectors is shorter.
            self.optimization.normalise_filters()

        self._advanced, self.evaluation = trainer.steps > steps, None
        progress.batches += 1
        progress.carry = result.carry if self._advanced and _is_finite(result.carry) else None
        # Ranks that work on the same rows, as a pipeline's do, have one entry in the split between them.
        account.add(result, batch.split[self.group.rank * len(batch.split) // self.group.size])
        if account.skips >= MOST_SKIPS and self._diverged_at is None:
            self._diverged_at = trainer.steps
        self.speed = self._stopwatch.add(time.perf_counter() - start, len(batch) * self.task.units_per_row)
        lr = factor * (self.config.lr or 0)
        trainer.log({"lr": lr})
        self.watch(Stepped(trainer.steps, result, lr, self.speed))
        timed = self._stopwatch.steps
        if timed == MEASURING_STEPS or (timed < MEASURING_STEPS and self._is_over()):
            self.watch(Planned(trainer.plan))
        if self.epochs.is_integer():
            self._end_epoch()

    def _end_epoch(self) -> None:
        posted = self.group.post("the end of an epoch", dataclasses.asdict(self._account), b"")
        self._ended_epochs.append((int(self.epochs), self.trainer.steps, posted))
        if self.config.save_epochs != "all" and self._ends_one_of(self.config.save_epochs):
            self.progress.spared_steps.append(self.trainer.steps)

    def _report_epochs(self) -> None:
        """Those whose accounts are all in. Any later vote or meeting collects them."""
        while self._ended_epochs and (messages := self._ended_epochs[0][2].messages):
            epoch, step, _ = self._ended_epochs.popleft()
            figures = self._with_derived(merged([Account(**message.head["value"]) for message in messages]).means())
            if self.trainer.is_main:
                add_epoch(self.folder, as_json({"epoch": epoch, "step": step, **figures}))
            self.watch(EpochEnded(epoch, step, figures))

    def _meet(self) -> None:
        """Learn the other ranks' accounts, and end the run if any has diverged."""
        reports = self.group.exchange("the accounts", [vars(self._account), self._diverged_at])
        self.progress.accounts = [Account(**fields) for fields, _ in reports]
        self._report_epochs()
        if steps := [step for _, step in reports if step is not None]:
            raise Diverged(
                f"After step {min(steps)}, {MOST_SKIPS} batches in a row had a loss or gradient that is not finite. "
                "Try a lower --lr, a longer --warmup, or bf16 in place of fp16."
            )

    def _between_steps(self) -> None:
        """Saving comes first, since an evaluation may take long."""
        config = self.config
        milestone = self._is_over() or self._ends_one_of(config.save_epochs)
        saves = milestone or self._is_multiple(config.save_every)
        evaluates = milestone or self._is_multiple(config.eval_every) or self._ends_one_of(config.eval_epochs)
        if saves or evaluates:
            self._meet()
        if saves:
            self._save(background=self.elastic and not self._is_over())
        if self.progress.batches and self.stop.poll(trouble=self._diverged_at is not None):
            raise _Stopped
        self._report_epochs()
        if evaluates:
            self.evaluation = self._evaluate_all()
            if self._is_saved():
                self._write_figures()
            self.watch(self.evaluation)

    def _is_saved(self) -> bool:
        return self._saved_batches == self.progress.batches

    def _is_multiple(self, interval: int) -> bool:
        return interval > 0 and self.trainer.steps > 0 and self._advanced and self.trainer.steps % interval == 0

    def _ends_one_of(self, epochs: Epochs) -> bool:
        return self.epochs > 0 and self.epochs.is_integer() and (epochs == "all" or self.epochs in epochs)

    def _evaluate_all(self) -> Evaluated:
        _log.info("Evaluating %d held-out rows", len(self.task.held_out))
        averaged = self._evaluate("ema") if self.config.ema is not None and self.trainer.steps else None
        own = self._figures(self._evaluate("local")) if self.steps_apart else None
        agreed = self._evaluate(None)
        owns, diagnostics = zip(*self.group.exchange("the evaluation", [own, agreed.diagnostics]), strict=True)
        _log.info("Writing samples")
        sample = self.task.sample(self.trainer.predict) if math.isfinite(agreed.loss) else None
        return Evaluated(
            sample=sample,
            step=self.trainer.steps,
            figures=self._figures(agreed),
            ema_figures=self._figures(averaged) if averaged else None,
            local_figures=list(owns) if own else None,
            diagnostics={name: fmean(each[name] for each in diagnostics) for name in agreed.diagnostics},
        )

    def _evaluate(self, weights: WeightsName) -> Evaluation:
        task = self.task
        # Under the training rows' seed, as many held-out rows would pass for the same stream and resume in its place.
        seed, workers = self.config.seed + 1, self.config.workers
        batches = self.trainer.batches(
            task.held_out, task.batch_size, shuffle=False, seed=seed, collate=task.collate, workers=workers
        )
        with contextlib.closing(self._until_stopped(batches)) as stream:
            return self.trainer.evaluate(stream, weights=weights)

    def _until_stopped(self, batches: Batches) -> Generator[Any, None, None]:
        """Loading begins only inside `evaluate`, since the weights that it uses decide which rows a rank needs."""
        # Breaking off a call drops what is under way between the ranks, which the checkpoint must still hold.
        may_stop = self._is_saved() or not self.steps_apart
        with sheltered(batches) as stream:
            for batch in stream:
                if may_stop and self.stop.poll():
                    raise _Stopped
                yield batch

    def _figures(self, evaluation: Evaluation) -> Figures:
        return self._with_derived({"loss": evaluation.loss, **evaluation.metrics})

    def _with_derived(self, figures: Figures) -> Figures:
        return {**figures, **self.task.figures(figures["loss"])} if figures else {}

    def _save(self, background: bool = False) -> None:
        if self._is_saved():
            return
        _log.info("Saving a checkpoint")
        self._write_figures()
        if self.elastic:  # First, so that a machine with a checkpoint has the records up to it.
            copy_records(self.group, self.folder)
        checkpoint = checkpoint_at(self.folder, self.trainer.steps)
        self.trainer.save(checkpoint, self.progress.to_extra(), background=background)
        self._saved_batches = self.progress.batches
        spared = [checkpoint_at(self.folder, step) for step in self.progress.spared_steps]
        self.trainer.prune(checkpoint.parent, self.config.keep, pattern=names_like(checkpoint), spare=spared)

    def _write_figures(self) -> None:
        if self.trainer.is_main:
            figures = {
                "version": 1,
                "step": self.trainer.steps,
                "epochs": self.epochs,
                "train": self.train_figures(),
                "eval": self.evaluation and self.evaluation.figures,
                "eval_ema": self.evaluation and self.evaluation.ema_figures,
                "eval_local": self.evaluation and self.evaluation.local_figures,
            }
            replace_log(checkpoint_at(self.folder, self.trainer.steps) / FIGURES, as_json(figures, indent=1) + "\n")


def _is_finite(carry: Any) -> bool:
    """It holds all ranks' rows, so they answer alike."""
    return all(bool(leaf.isfinite().all()) for _, leaf in leaves(carry, "carry") if isinstance(leaf, Tensor))

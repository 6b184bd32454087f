"""The training loop: step, and in between save, evaluate and watch for a stop.

Under a local sync, a step's loss and whether it was skipped are each rank's own. So the loop decides by what all
ranks count alike or have told each other, and it waits for all of them only to save, to evaluate and to end.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
import multiprocessing
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TypeVar

from torch import Tensor

from oddfleet.comm.communicator import Posted
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.results import Evaluation
from oddfleet.config.settings import parse_sync
from oddfleet.config.syncs import AutoSync
from oddfleet.data.batches import Batches
from oddfleet.data.trees import leaves
from oddfleet.engine.inference import WeightsName
from oddfleet.engine.trainer import Trainer
from oddfleet.recipes.job import events
from oddfleet.recipes.job.config import Config, Epochs
from oddfleet.recipes.job.folder import add_epoch, checkpoint_at, names_like, replace_log
from oddfleet.recipes.job.optimizers import Optimization, rate_factor, total_steps
from oddfleet.recipes.job.resume import copy_records
from oddfleet.recipes.tasks.task import Task
from oddfleet.system.disk import FIGURES

# Turns SIGTERM, Ctrl-C or divergence, on any rank, into a stop that all ranks make at the same step.

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # A terminal and a launcher may both deliver the same Ctrl-C.
_VOTE_SECONDS = (0.25, 5.0)  # The least and the most time between votes.
_VOTE_COST = 0.01


class Signals:
    """Catches the signals while it is entered. A second Ctrl-C doesn't wait."""

    def __init__(self) -> None:
        self.caught, self._caught_at = 0, 0.0
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                self._restore.callback(signal.signal, number, signal.signal(number, self._catch))
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def _catch(self, number: int, _frame: object) -> None:
        if not self.caught:
            self.caught = number
            self._caught_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._caught_at + _ECHO_SECONDS:
            raise KeyboardInterrupt


class Stop:
    """The ranks' votes. Each is counted when the next is cast, so only a rank that is that far ahead has to wait."""

    def __init__(self, group: Group, signals: Signals) -> None:
        self.signal: signal.Signals | None = None
        """The one that the ranks have agreed to stop for."""
        self._group = group
        self._signals = signals
        self._cast: Posted | None = None
        self._interval = self._countdown = 1
        self._voted_at = time.monotonic()
        self._waited_seconds = 0.0

    def poll(self, trouble: bool = False) -> bool:
        """Whether to stop, for a signal or for some rank's `trouble`. Every rank calls it after every batch."""
        self._countdown -= 1
        if self._group.size == 1:
            return self.settle() is not None or trouble
        return self.signal is not None or (self._countdown == 0 and self._vote(trouble))

    def settle(self) -> signal.Signals | None:
        """Wait for all ranks, and agree on any signal that has come so far."""
        self._agree(self._group.exchange("the signals", self._signals.caught))
        return self.signal

    def _vote(self, trouble: bool) -> bool:
        """Votes are spaced so that waiting for them costs a hundredth of the time."""
        start = time.monotonic()
        seconds = min(max(self._waited_seconds / _VOTE_COST, _VOTE_SECONDS[0]), _VOTE_SECONDS[1])
        wish = int(self._interval * seconds / max(start - self._voted_at, 1e-6))
        earlier = self._cast
        self._cast = self._group.post("the vote", [self._signals.caught, trouble, wish], b"")
        votes = [message.head["value"] for message in self._group.collect(earlier)] if earlier else [[0, False, 1]]
        caught, troubles, intervals = zip(*votes, strict=True)
        self._agree(caught)
        self._interval = self._countdown = max(1, min(max(intervals), 2 * self._interval))
        self._voted_at = time.monotonic()
        self._waited_seconds = self._voted_at - start
        return self.signal is not None or any(troubles)

    def _agree(self, caught: Sequence[int]) -> None:
        self.signal = signal.Signals(max(caught)) if any(caught) else None


@contextlib.contextmanager
def sheltered(batches: Iterable[T]) -> Iterator[Iterator[T]]:
    """Batches whose workers are deaf to both signals. A worker that died of one would take its rank along, unsaved."""
    others = set(multiprocessing.active_children())
    rest = iter(batches)
    try:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            first = list(itertools.islice(rest, 1))  # The workers start here, and inherit the mask.
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield itertools.chain(first, rest)
    finally:
        getattr(rest, "close", list)()
        # After an error some may be left, and Python would wait for ever for them to obey its SIGTERM.
        for worker in set(multiprocessing.active_children()) - others:
            with contextlib.suppress(RuntimeError):  # torch raises one when a worker dies.
                worker.kill()
                worker.join()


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
    progress: events.JobProgress
    folder: Path
    stop: Stop
    watch: events.EventHandler
    elastic: bool
    speed: events.Speed | None = field(init=False, default=None)
    evaluation: events.Evaluated | None = field(init=False, default=None)
    """That of the present weights, if they have had one."""

    def __post_init__(self) -> None:
        self._sync = parse_sync(self.config.sync[0])
        self._epoch_batches = epoch_batches(self.task)
        self._stopwatch = events.SpeedMeter(self.task.unit)
        self._saved_batches = self.progress.batches
        self._account = self.progress.accounts[self.group.rank]
        self._ended_epochs: deque[tuple[int, int, Posted]] = deque()
        self._advanced = True
        """Whether the latest batch counted as a step."""
        self._diverged_at: int | None = None

    @property
    def steps_apart(self) -> bool:
        if isinstance(self._sync, AutoSync) and (chosen := self.trainer.plan.sync):  # It holds for the whole run.
            self._sync = parse_sync(chosen)
        return self.group.size > 1 and self._sync.steps_apart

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

    def train_figures(self) -> events.JobFigures:
        """Of all ranks, once they have met."""
        return self._with_derived(events.merged(self.progress.accounts).means())

    def _is_over(self) -> bool:
        if self.config.epochs:
            return self.epochs >= self.config.epochs
        return self.trainer.steps >= total_steps(self.config, self._epoch_batches)

    def _step(self, stream: Iterator[Any]) -> None:
        trainer = self.trainer
        progress = self.progress
        account = self._account
        start = time.perf_counter()
        if self.epochs.is_integer():
            account.rows = 0
            account.sums = {}
            progress.carry = None
        steps = trainer.steps
        factor = rate_factor(self.config, self._epoch_batches, steps)
        self.optimization.set_rates(factor)
        batch = next(stream)
        result = trainer.step((batch, progress.carry) if self.task.carries_state else batch)
        if self.steps_apart:  # Mixing comes after the optimizer, and a mean of unit vectors is shorter.
            self.optimization.normalise_filters()

        self._advanced = trainer.steps > steps
        self.evaluation = None
        progress.batches += 1
        progress.carry = result.carry if self._advanced and _is_finite(result.carry) else None
        # Ranks that work on the same rows, as a pipeline's do, have one entry in the split between them.
        own_rows = batch.split[self.group.rank * len(batch.split) // self.group.size]
        # A result that all ranks share counts once, whichever plan the batch was loaded for.
        account.add(result, own_rows if self.steps_apart else len(batch) * (self.group.rank == 0))
        if account.skips >= MOST_SKIPS and self._diverged_at is None:
            self._diverged_at = trainer.steps
        self.speed = self._stopwatch.add(time.perf_counter() - start, len(batch) * self.task.units_per_row)
        lr = factor * (self.config.lr or 0)
        trainer.log({"lr": lr})
        self.watch(events.Stepped(trainer.steps, result, lr, self.speed))
        timed = self._stopwatch.steps
        if timed == events.MEASURING_STEPS or (timed < events.MEASURING_STEPS and self._is_over()):
            self.watch(events.Planned(trainer.plan))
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
            figures = self._with_derived(
                events.merged([events.Account(**message.head["value"]) for message in messages]).means()
            )
            if self.trainer.is_main:
                add_epoch(self.folder, events.as_json({"epoch": epoch, "step": step, **figures}))
            self.watch(events.EpochEnded(epoch, step, figures))

    def _meet(self) -> None:
        """Learn the other ranks' accounts, and end the run if any has diverged."""
        reports = self.group.exchange("the accounts", [vars(self._account), self._diverged_at])
        self.progress.accounts = [events.Account(**fields) for fields, _ in reports]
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

    def _evaluate_all(self) -> events.Evaluated:
        _log.info("Evaluating %d held-out rows", len(self.task.held_out))
        averaged = self._evaluate("ema") if self.config.ema is not None and self.trainer.steps else None
        own = self._figures(self._evaluate("local")) if self.steps_apart else None
        agreed = self._evaluate(None)
        owns, diagnostics = zip(*self.group.exchange("the evaluation", [own, agreed.diagnostics]), strict=True)
        _log.info("Writing samples")
        sample = self.task.sample(self.trainer.predict) if math.isfinite(agreed.loss) else None
        return events.Evaluated(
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
        seed = self.config.seed + 1
        workers = self.config.workers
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

    def _figures(self, evaluation: Evaluation) -> events.JobFigures:
        return self._with_derived({"loss": evaluation.loss, **evaluation.metrics})

    def _with_derived(self, figures: events.JobFigures) -> events.JobFigures:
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
            replace_log(
                checkpoint_at(self.folder, self.trainer.steps) / FIGURES, events.as_json(figures, indent=1) + "\n"
            )


def _is_finite(carry: Any) -> bool:
    """It holds all ranks' rows, so they answer alike."""
    return all(bool(leaf.isfinite().all()) for _, leaf in leaves(carry, "carry") if isinstance(leaf, Tensor))

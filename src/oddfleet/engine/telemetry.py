"""What a trainer measures of its steps, and records if it has a run folder."""

import contextlib
import math
import os
import sys
import time
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from oddfleet.accelerator import CPU, peak_bytes
from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.fleet import Fleet
from oddfleet.config.local_syncs import read_pairs
from oddfleet.config.plan import Plan
from oddfleet.config.results import Evaluation, StepResult
from oddfleet.config.shares import Split
from oddfleet.config.stored import write_whole
from oddfleet.config.syncs import SyncOptions
from oddfleet.config.units import format_names
from oddfleet.data.stats import StepStats
from oddfleet.report.history import STEP_KEYS
from oddfleet.report.run import METRICS, REPORT, RecordedRun
from oddfleet.report.run_folder import RunFolder
from oddfleet.state.shard import Shard
from oddfleet.state.sharded_state import ShardedState
from oddfleet.state.update import Updater, norms_of
from oddfleet.sync.reducers.base import widened
from oddfleet.timer import PhaseTimer

# Where every rank's time goes, as the main rank learns it without a message of its own.
#
# Each rank keeps running totals of its finished steps, which ride on the next step's statistics. Under gossip and
# DiLoCo only some statistics arrive, and late, but the difference between two totals covers every step between them.

_MICRO = 1_000_000
_PEAK_EVERY = 16  # A GPU's allocator takes a while to answer.
_LINES = 100  # An entry covers this part of the steps so far, so that a long run on many ranks stays a small file.


class Totals(NamedTuple):
    """Whole numbers, which are short in JSON. Times are in microseconds."""

    steps: int = 0
    in_steps: int = 0
    syncing: int = 0
    waiting: int = 0
    between: int = 0
    bytes_sent: int = 0
    messages_sent: int = 0
    peak_bytes: int = 0


class Account:
    """One rank's totals."""

    def __init__(self, device: torch.device) -> None:
        self.totals = Totals()
        self._device = device
        self._ended_at: float | None = None

    def add(self, result: StepResult) -> float:
        """A step that has just ended. Returns the seconds between it and the one before."""
        now = time.monotonic()
        old = self.totals
        figures = result.diagnostics
        between = 0.0 if self._ended_at is None else max(now - result.seconds - self._ended_at, 0.0)
        looks = old.steps < _PEAK_EVERY or old.steps % _PEAK_EVERY == 0
        self._ended_at = now
        self.totals = Totals(
            old.steps + 1,
            old.in_steps + round(result.seconds * _MICRO),
            old.syncing + round(figures["sync_seconds"] * _MICRO),
            old.waiting + round(figures["wait_seconds"] * _MICRO),
            old.between + round(between * _MICRO),
            old.bytes_sent + result.bytes_sent,
            old.messages_sent + round(figures["messages_sent"]),
            peak_bytes(self._device) if looks else old.peak_bytes,
        )
        return between


class Ledger:
    """The main rank's copy of all totals, and what of them it has yet to write."""

    def __init__(self, ranks: int) -> None:
        self._written = self._latest = [Totals()] * ranks
        self._common_wait = 0

    def observe(self, rank_stats: Sequence[StepStats]) -> None:
        totals = [Totals(*stats.totals) for stats in rank_stats]
        if len(totals) == len(self._latest) and all(each.steps for each in totals):
            self._common_wait += min(new.waiting - old.waiting for new, old in zip(totals, self._latest, strict=True))
            self._latest = totals

    def entry(self) -> dict[str, Any] | None:
        """Sums by rank over the steps since the last entry, if one is due."""
        steps = self._latest[0].steps - self._written[0].steps
        if steps < max(self._latest[0].steps // _LINES, 1):
            return None

        def since(name: str) -> list[int]:
            return [getattr(a, name) - getattr(b, name) for a, b in zip(self._latest, self._written, strict=True)]

        times = {
            "seconds": "in_steps",
            "sync_seconds": "syncing",
            "wait_seconds": "waiting",
            "between_seconds": "between",
        }
        entry = {
            "steps": steps,
            **{key: [micros / _MICRO for micros in since(name)] for key, name in times.items()},
            "common_wait_seconds": self._common_wait / _MICRO,
            "bytes_sent": since("bytes_sent"),
            "messages_sent": since("messages_sent"),
            "peak_bytes": [totals.peak_bytes for totals in self._latest],
        }
        self._written = self._latest
        self._common_wait = 0
        return entry


_SUMMARY_STEPS = 100


class Recorder:
    """What a trainer records of itself, if it has a run folder.

    Every rank makes every call, and the main rank writes.
    """

    def __init__(
        self, group: Group, run_dir: str | os.PathLike[str] | None, fleet: Callable[[], Fleet], sync: str = ""
    ) -> None:
        self._fleet = fleet
        self._sync = sync
        self._ranks = group.size
        self._account = Account(group.device)
        self._ledger = Ledger(group.size)
        self._plan: Plan | None = None
        """As it stood before the present step."""
        self._shares: tuple[float, ...] = ()
        self._folder = RunFolder(Path(run_dir)) if run_dir is not None and group.rank == 0 else None
        self._wanted = group.exchange("the run folder", run_dir is not None)[0]
        self._open = self._probed = False
        self._finish: Callable[[], object] | None = None

    def begin(self, run_id: str, steps: int) -> None:
        """Before anything that may be recorded, so that a folder of another run stops it before any update."""
        if self._open or not self._wanted:
            return
        if self._folder:
            self._folder.open(run_id, steps)
            # Now, since matplotlib takes a while to import, and may need a thread for that, which an exit refuses.
            from oddfleet.report.page.document import draw_report

            # Also when the trainer is dropped, or the process ends, without `close`.
            self._finish = self._finish or weakref.finalize(self, _finish, self._folder, draw_report, os.getpid())
        if not self._probed:
            fleet = self._fleet()
            if self._folder:
                self._folder.write_fleet(fleet)
        self._open = self._probed = True

    def rewind(self) -> None:
        """After a load, which may have gone back in time or to another run."""
        self._open = False
        self._plan = None
        self._shares = ()

    @property
    def totals(self) -> Sequence[int]:
        """For this rank's next statistics."""
        return self._account.totals if self._wanted else ()

    def observe(self, rank_stats: Sequence[StepStats]) -> None:
        """All ranks' statistics of some step."""
        if self._folder:
            self._ledger.observe(rank_stats)

    def step(self, step: int, result: StepResult, split: Split, plan: Callable[[], Plan]) -> None:
        between = self._account.add(result) if self._wanted else 0
        if self._folder:
            figures = {name: value for name, value in vars(result).items() if name != "carry"}
            latest = plan()
            line = {"step": step, **figures, "rows": split, "between_seconds": round(between, 6)}
            self._folder.add_line(line | self._news(latest, split))
            self._folder.write_plan(latest)
            if step % _SUMMARY_STEPS == 1:
                self._folder.write_timings()

    def evaluation(self, step: int, result: Evaluation, weights: str | None) -> None:
        if self._folder:
            prefix = f"eval_{weights}" if weights else "eval"
            self._folder.add_to_step(step, {f"{prefix}_{name}": value for name, value in vars(result).items()})
            self._folder.write_timings()

    def log(self, step: int, figures: Mapping[str, Any]) -> None:
        """Before the first step there is no line to add them to."""
        if not isinstance(figures, Mapping):
            raise Error(f"log takes a dict of figures, not a {type(figures).__name__}.")
        numbers = {}
        for name, value in figures.items():
            if not isinstance(name, str) or name in STEP_KEYS:
                raise Error(f"A step's record can't take a figure named {name!r}. Choose another name.")
            try:
                numbers[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise Error(f"The figure {name} is a {type(value).__name__}. Give log one number for each.") from None
        if self._folder and self._open:
            self._folder.add_to_step(step, numbers)

    def close(self) -> None:
        if self._finish:
            self._finish()

    def _news(self, latest: Plan, split: Split) -> dict[str, Any]:
        """What only some lines hold."""
        before = self._plan
        self._plan = latest
        news: dict[str, Any] = {}
        if before is None:
            news["start"] = {"layout": latest.layout, "sync": self._sync, "ranks": self._ranks}
        elif before.predicted_seconds:
            news["predicted_seconds"] = round(before.predicted_seconds, 6)
        # Where samples go to whole replicas, they don't show each rank's part of the work.
        if len(split) < self._ranks and (shares := (before or latest).shares) != self._shares:
            self._shares = shares
            news["shares"] = [round(share, 4) for share in shares]
        if entry := self._ledger.entry():
            news["ranks"] = entry
        return news


def _finish(folder: RunFolder, draw_report: Callable[[Sequence[RecordedRun]], str], process: int) -> None:
    """It never raises, since that would fail a run that has trained well, or hide the error of one that hasn't."""
    try:
        if os.getpid() == process and (folder.path / METRICS).exists():  # Not in a fork, such as a loader's worker.
            write_whole(folder.path / REPORT, draw_report([folder.finish()]))
    except Exception as error:
        with contextlib.suppress(OSError):  # It may go to the same full disk.
            print(f"oddfleet could not write {folder.path / REPORT}: {error}. Try `oddfleet report`.", file=sys.stderr)


class Counters(NamedTuple):
    seconds: float
    waited_seconds: float
    bytes_sent: int
    messages_sent: int

    def minus(self, other: "Counters") -> "Counters":
        return Counters._make(mine - theirs for mine, theirs in zip(self, other, strict=True))


class Meter:
    """It runs from its making, but for the pauses between the calls that make up a step."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._start = self._counters()
        self._paused_at: Counters | None = None
        # By the host's clock, so that reading waits for no GPU. Waiting for other ranks is a phase of its own.
        self.phases = PhaseTimer(CPU, lambda: group.waited_seconds)
        self.forward_seconds = 0.0
        """The part of the phase "passes" that the device spent in forward passes."""

    def pause(self) -> None:
        self._paused_at = self._counters()

    def resume(self) -> None:
        if self._paused_at:
            self._start = self._counters().minus(self._paused_at.minus(self._start))
        self._paused_at = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For what a step does beside training, so that its bytes and its time don't count as the method's."""
        self.pause()
        yield
        self.resume()

    def spent(self) -> Counters:
        return self._counters().minus(self._start)

    def diagnostics(self) -> dict[str, float]:
        spent = self.spent()
        phases = self.phases.read()
        return {
            "forward_seconds": self.forward_seconds,
            "backward_seconds": phases["passes"] - self.forward_seconds,
            "sync_seconds": phases["sync"],
            "optimizer_seconds": phases["optimizer"],
            "wait_seconds": spent.waited_seconds,
            "messages_sent": spent.messages_sent,
        }

    def _counters(self) -> Counters:
        group = self._group
        return Counters(time.monotonic(), group.waited_seconds, group.bytes_sent, group.messages_sent)


class Inspection:
    """Each tensor's figures, which a sync's `inspect_every` asks for."""

    def __init__(
        self, group: Group, replica: Group, options: SyncOptions, sharded_state: ShardedState, update: Updater
    ) -> None:
        self._group = group
        self._replica = replica
        self._sharded_state = sharded_state
        self._update = update
        self._every = options.inspect_every
        self._watched = options.spectra.split("/") if options.spectra else []
        known = sharded_state.parameters
        if unknown := [name for name in self._watched if name not in known]:
            raise Error(f"The option spectra names '{unknown[0]}', and the parameters are {format_names(known, 8)}.")
        self._pairs = read_pairs(options.between, group.size, "between") if self._watched else []

    def is_due(self, batches: int) -> bool:
        return self._every is not None and batches % self._every == 0

    def figures(self, trained: Sequence[Shard], grad_norms: Mapping[Shard, float]) -> dict[str, float]:
        """All ranks ask at the same steps."""
        groups = [group for optimizer in self._update.optimizers for group in optimizer.param_groups]
        rates = {id(p): group["lr"] for group in groups if group.get("lr") is not None for p in group["params"]}
        counted = [shard for shard in trained if self._update.counts(shard) and id(shard.tensor) in rates]
        norms = dict(zip(counted, norms_of([shard.tensor.detach() for shard in counted]), strict=True))
        figures = {f"grad_norm/{name}": norm for name, norm in self._whole(grad_norms).items()}
        own_rates = {shard.name: float(rates[id(shard.tensor)]) for shard in counted}
        by_name = ChainMap(*self._replica.exchange("the learning rates", own_rates))
        figures |= {f"effective_lr/{name}": by_name[name] / n**2 for name, n in self._whole(norms).items() if n}
        for name in self._watched:
            figures |= self._spectra(name)
        return figures

    def _spectra(self, name: str) -> dict[str, float]:
        own = self._sharded_state.whole(name, range(self._replica.size))
        assert own is not None
        is_asked = any(self._group.rank in pair for pair in self._pairs)
        weights = all_gather(self._group, name, own if is_asked else own.new_empty(0))
        figures: dict[str, float] = {}
        for one, other in self._pairs:
            difference = torch.atleast_1d(widened(weights[one]) - widened(weights[other]))
            values = torch.linalg.svdvals(difference.reshape(len(difference), -1)).tolist()
            key = f"singular_value/{name}" + f"/{one}-{other}" * (len(self._pairs) > 1)
            figures |= {f"{key}/{index}": value for index, value in enumerate(values)}
        return figures

    def _whole(self, norms: Mapping[Shard, float]) -> dict[str, float]:
        """Of this replica's parameters, from those of their shards."""
        whole: dict[str, float] = {}
        for listed in self._replica.exchange("each tensor's norm", [[p.name, norm] for p, norm in norms.items()]):
            for name, norm in listed:
                whole[name] = math.hypot(whole.get(name, 0), norm)
        return whole

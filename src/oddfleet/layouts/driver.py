"""The microbatch driver: one batch's way through any layout, in training, evaluation or prediction.

A layout says how many microbatches there are, and what surrounds or replaces each forward pass. The driver collates
and cuts the samples, runs forward and backward, turns a lack of memory into a `Replan`, and adds up the results.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, NoTerms, Phase, Replan, UnsafeSplit
from oddfleet.config.fleet import Collective, Fleet, Link
from oddfleet.config.profile import DryRun, Profile
from oddfleet.config.settings import MemoryBudget
from oddfleet.config.shares import Split, cut, samples_of
from oddfleet.config.units import format_bytes
from oddfleet.data.batch import Batch, cut_tree, entries_by_sample
from oddfleet.data.join import Part, detached
from oddfleet.data.limit import MicrobatchLimit, retry_if_full
from oddfleet.data.loss import Objective, Outcome, add_outcome, backward, on_the_host, with_weight_read
from oddfleet.data.splitting import Level, Splitting
from oddfleet.data.stats import StepStats
from oddfleet.data.terms import IMBALANCE, Terms
from oddfleet.state.buffers import BufferChanges
from oddfleet.state.shard import Shard
from oddfleet.state.sharded_state import ShardedState

# What the engine gives a layout: its ranks, the model's state, and a way to measure the fleet.

MOST_COPIES = 8  # Of a parameter, with its gradient, any optimizer's state and an average.


class Probe(Protocol):
    """Measures. All ranks ask at once, and get the same figures of the fleet."""

    def fleet(self) -> Fleet: ...

    def link(self, source: int, target: int) -> Link: ...

    def speeds(self, seconds: float = 0.25) -> tuple[float, ...]:
        """Each rank's FLOP/s."""

    def collectives(self, among: Group, most_bytes: float) -> tuple[Collective, ...]:
        """Those that move shards of unequal size, among some ranks, timed on tensors up to about that size."""

    def rooms(self, *, offloaded: bool = False) -> list[MemoryBudget]:
        """Each rank's memory. With `offloaded`, also that of a GPU's host."""

    def dry_run(self, batch: Batch, group: Group | None = None, room_bytes: float | None = None) -> DryRun:
        """Run the loss on a few samples, each rank for itself, and set the limit of samples in a pass.

        A layout may give the group through which ranks talk meanwhile, and what it has left for activations.
        """


@dataclass(frozen=True)
class Context:
    group: Group
    """The ranks at work. Idle ones are no layout's business."""
    replica: Group
    """The ranks that hold this rank's copy of the model between them."""
    replicas: Sequence[tuple[int, ...]]
    """Those of every copy. Under any layout but `pipeline` they are equal runs of consecutive ranks."""
    objective: Objective
    limit: MicrobatchLimit
    sharded_state: ShardedState
    probe: Probe
    shares: tuple[float, ...] | None
    """Each rank's fraction of the work, if the user fixed it."""
    budgets: tuple[int, ...]
    """The bytes that each rank may use on its device."""
    may_move: bool
    """Whether shards may move again after the first step. A lossy sync between replicas keeps state on them."""
    may_reorder: bool
    """Whether the planner chose the layout's options, so that the layout's own timings may overrule its order."""
    splits_always: bool
    """Whether the user has asked to split the samples even where that changes the result."""

    def by_place(self, values: Sequence[float]) -> list[Sequence[float]]:
        """For each place in a replica, the values of the ranks that have it."""
        return [values[place :: self.replica.size] for place in range(self.replica.size)]

    def require_room_for_the_model(self) -> None:
        """Refuse a budget that can't hold all of it. All ranks call this."""
        sharded_state = self.sharded_state
        most_bytes = MOST_COPIES * sum(parameter.nbytes for parameter in sharded_state.parameters.values())
        for rank, room in enumerate(self.probe.rooms()):
            # What is measured as free is no hard limit, so a model that could be built gets the benefit of the doubt.
            limit_bytes = room.budget_bytes * (1 if room.is_given or sharded_state.unfilled else 1.5)
            if most_bytes > limit_bytes and (needed_bytes := sum(sharded_state.stored_bytes().values())) > limit_bytes:
                raise Error(
                    f"The model does not fit. With gradients and optimizer state it needs {format_bytes(needed_bytes)} "
                    f"on every rank, and the memory budget of rank {self.group.name(rank)} is "
                    f"{format_bytes(room.budget_bytes)}. Raise that, or split the model over the ranks' "
                    f"{format_bytes(sum(self.budgets))} with layout='sharded'."
                )


_RUN_BYTES = 128_000
_FEWEST_RUNS = 32


class Microbatch(NamedTuple):
    samples: range
    own_samples: int
    """How many count for this rank. Fewer, where all ranks run the whole batch and split only the model's calls."""
    last: bool

    @property
    def is_dummy(self) -> bool:
        """Whether it runs only because other ranks wait for its collectives. Then it has no weight."""
        return not self.own_samples


class GradientListener(Protocol):
    """Hears of a backward pass as it goes, so that sending can overlap it. A sync is one."""

    def counted(self, count: float) -> None:
        """This rank's last forward pass is over, and the step has terms of this weight. A layout need not say so."""

    def add(self, shard: Shard, last_pass: bool) -> None:
        """A trained shard has a gradient, which may be taken from it."""


@dataclass(frozen=True)
class Backprop:
    """What training needs beyond a forward pass."""

    factor: float
    """Of each microbatch's sum of losses."""
    terms_per_sample: float
    """The count that the factor expects."""
    trained: Sequence[Shard]
    buffers: BufferChanges
    listener: GradientListener | None
    """None if the gradients are to stay on the shards, since more will be added."""
    earlier_count: float
    """Of this rank's terms in the step's earlier batches."""
    is_first: bool = True
    """Whether the step has no earlier batches."""
    reads_late: bool = False
    """Whether counts may stay on a GPU until the passes are over, so that backward is queued without a wait."""
    reads_last: bool = False
    """Whether the engine calls `Driver.read` itself, once it has queued the sync too."""
    meanwhile: Callable[[], object] = object
    """Work for the host, once all passes are queued."""


class Driver:
    def __init__(
        self,
        phase: Phase,
        context: Context,
        terms: Terms,
        split: Split,
        taker: int | None,
        peers: Group,
        *,
        profile: Profile | None = None,
        backprop: Backprop | None = None,
    ) -> None:
        """`taker` is the index in `split` of this rank's samples: its own, or its replica's. A spare has none."""
        self.phase = phase
        self._sized_for = phase
        """A first pass runs as an evaluation, in the microbatches of the real one."""
        self.objective = context.objective
        self.terms = terms
        self.batch = terms.batch
        self._taker = taker
        self.use_split(split)
        self.peers = peers
        """The ranks whose samples make up the batch, for BatchNorm and `all_rows`."""
        self.profile = profile or Profile()
        self.backprop = backprop
        self.relative_size = 1.0
        """Of its samples, to the batch's mean."""
        self.outcomes: list[tuple[int, Outcome]] = []
        self.outputs: list[Part] = []
        """The carries or the predictions."""
        self.starts: list[int] = []
        """The first sample of each, if the order of the ranks is not that of the samples."""
        self.forward_time = context.group.stopwatch()
        self._busy_time = context.group.stopwatch().start()
        self._group = context.group
        self._limit = context.limit
        self._in_last_backward = False
        self._unread: list[Outcome] | None = None
        self.keeps_passes = terms.splitting.level == Level.WHOLE
        """Whether smaller passes would change the result. A layout sets it where a layer takes statistics."""

    def use_split(self, split: Split) -> None:
        self.split = split
        self.samples = range(0) if self._taker is None else samples_of(split, self._taker)
        """This rank's, or its replica's."""
        self.batch = self.batch.holding(self.samples)

    def count(self, *, cautious: bool = True) -> int:
        """The fewest microbatches that fit this rank's memory and the user's `microbatch_size`."""
        most_samples = self._limit.samples(self.batch, self._sized_for, cautious=cautious)
        if self.keeps_passes:
            most_samples = self.chosen_size or self.batch.samples
        return math.ceil(len(self.samples) / most_samples)

    @property
    def chosen_size(self) -> int | None:
        """The user's, unless the batch must stay whole."""
        return None if self.terms.splitting.level == Level.WHOLE else self._limit.chosen(self.batch)

    def require_room(self) -> None:
        """For a layout that has no other way to fit the passes that it keeps."""
        samples = min(len(self.samples), self.chosen_size or self.batch.samples)
        if self.keeps_passes and self._limit.fitting(self.batch, self.phase, cautious=False) < samples:
            raise too_large_for_one_pass(self.terms.splitting)

    def cut(self, count: int) -> list[Microbatch]:
        """With more microbatches than samples, the last ones are dummies."""
        parts = cut(self.samples, count) if count else []
        return [
            Microbatch(samples or self.batch.first(1), len(samples), last=index == count - 1)
            for index, samples in enumerate(parts)
        ]

    def guard(self, microbatch: Microbatch) -> contextlib.AbstractContextManager[None]:
        """If the microbatch doesn't fit, all ranks try again, and this one with smaller ones."""
        learn = self._limit.ran_out_in_one_pass if self.keeps_passes else self._limit.ran_out
        samples = min(max(microbatch.own_samples, 1), self._limit.samples(self.batch, self._sized_for, cautious=False))
        shrink = functools.partial(learn, self.batch, samples, phase=self._sized_for)
        return retry_if_full(shrink, self.phase)

    def run(self, microbatch: Microbatch, forward: Callable[[], Outcome] | None = None) -> None:
        """Forward, by default through the model itself, and in training backward."""
        if self.phase == "prediction":
            answer = self.objective.answer(
                self.batch.take(microbatch.samples, self.objective.device), microbatch.samples
            )
            # Where every rank has the whole answer, that of the first with samples counts.
            counts = microbatch.own_samples == len(microbatch.samples) or (self.samples and not self.samples.start)
            self.outputs.append((len(microbatch.samples) if counts and microbatch.own_samples else 0, answer))
            return
        is_plain = microbatch.own_samples == len(microbatch.samples) and not self.terms.splitting.needs_true_scale
        reads_late = is_plain and (self.backprop is None or self.backprop.reads_late)
        with self.forward_time, self._group.span("forward", rows=microbatch.own_samples):
            outcome = forward() if forward else self.objective(self.batch, microbatch.samples, reads_late=reads_late)
        if self.backprop and self.terms.splitting.needs_true_scale and outcome.weight:
            outcome = outcome._replace(weight=self.batch.samples * self.backprop.terms_per_sample)
        if 0 < microbatch.own_samples < len(microbatch.samples):
            outcome = _part_of(outcome, self.samples, len(microbatch.samples))
        self.record(microbatch.own_samples, outcome)
        if self.backprop is None:
            return
        self._in_last_backward = microbatch.last
        if microbatch.last and self.backprop.listener and not self.backprop.reads_late:
            count = sum(each.weight for samples, each in self.outcomes if samples)
            self.backprop.listener.counted(self.backprop.earlier_count + count)
        weight = outcome.weight if outcome.unread_weight is None else outcome.unread_weight.double()
        with self._group.span("backward", rows=microbatch.own_samples):
            backward(outcome.mean, 0 if microbatch.is_dummy else weight * self.backprop.factor)

    def record(self, own_samples: int, outcome: Outcome) -> None:
        """Keep a microbatch's result without its graph. It is read only at the end, as that waits for a GPU."""
        self.outcomes.append((own_samples, outcome._replace(mean=outcome.mean.detach(), carry=None)))
        if self.phase == "training" and outcome.carry is not None:
            self.outputs.append((own_samples, detached(outcome.carry)))

    @contextlib.contextmanager
    def reporting_gradients(self, *, in_runs: bool = False) -> Iterator[None]:
        """Tell the listener of each gradient that autograd leaves on a shard that has replicas.

        A hook costs as much as a small gradient's copy. So `in_runs`, the last of several small ones speaks for all.
        """
        trained = self.backprop.trained if self.backprop and self.backprop.listener else ()
        shards = [shard for shard in trained if len(shard.ranks) > 1]
        hooks = []
        run: list[Shard] = []
        run_bytes = 0
        enough_bytes = min(_RUN_BYTES, sum(shard.tensor.nbytes for shard in shards) / _FEWEST_RUNS) * in_runs
        try:
            for shard in self.profile.by_arrival(shards) if in_runs else shards:
                run.append(shard)
                run_bytes += shard.tensor.nbytes
                if run_bytes >= enough_bytes:
                    hooks.append(shard.tensor.register_post_accumulate_grad_hook(functools.partial(self._arrived, run)))
                    run = []
                    run_bytes = 0
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def report_complete(self, shard: Shard) -> None:
        """For a layout that brings a shard its gradient by other means than autograd."""
        if self.backprop and self.backprop.listener and len(shard.ranks) > 1:
            self.backprop.listener.add(shard, True)

    def stats(self) -> StepStats:
        """After the passes. Under `Backprop.reads_last` they lack what a GPU has yet to compute, which `read` adds."""
        reads_last = bool(self.backprop and self.backprop.reads_last)
        counted = [outcome for samples, outcome in self.outcomes if samples]
        self._unread = on_the_host(counted, non_blocking=True) if reads_last else counted
        self._busy_time.stop()
        if self.backprop:
            self.backprop.meanwhile()
        stats = StepStats(
            samples=sum(samples for samples, _ in self.outcomes),
            changed_buffers=list(self.backprop.buffers.sums) if self.backprop else [],
            carries=any(samples for samples, _ in self.outputs),
            growth=self._limit.growth(self.batch) * self.relative_size,
        )
        if not reads_last:
            self.read(stats)
        return stats

    def read(self, stats: StepStats) -> None:
        """Add the losses and the times, unless it has done so already."""
        if self._unread is None:
            return
        outcomes = on_the_host(self._unread)
        self._unread = None
        stats.busy_seconds = self._busy_time.read()  # Which also waits for a copy that is under way.
        stats.forward_seconds = self.forward_time.read()
        imbalances = []
        for queued in outcomes:
            outcome = with_weight_read(queued)
            if self.backprop and queued.unread_weight is not None and not outcome.weight:
                raise Replan(NoTerms())
            imbalances.append(outcome.metrics.pop(IMBALANCE, 0))
            add_outcome(stats, outcome)
        self.terms.is_imbalanced = any(imbalances)
        self._limit.has_failed = False

    def _arrived(self, shards: Sequence[Shard], _: Tensor) -> None:
        assert self.backprop
        assert self.backprop.listener
        for shard in shards:
            if shard.tensor.grad is not None:
                self.backprop.listener.add(shard, self._in_last_backward)


def _part_of(outcome: Outcome, own: range, samples: int) -> Outcome:
    """Of the whole batch's outcome."""
    carry = cut_tree(outcome.carry, "", entries_by_sample(outcome.carry, "", samples), own)
    return outcome._replace(weight=outcome.weight * len(own) / samples, carry=carry)


ALL_ROWS = UnsafeSplit(Level.CALLS, "all_rows needs the batch in one pass")


def too_large_for_one_pass(splitting: Splitting) -> Error:
    reason = splitting.reason if splitting.level == Level.WHOLE else "a layer takes statistics of the whole batch"
    return Error(
        f"The batch doesn't fit in the ranks' memory in one pass, and microbatches would change the result, since "
        f"{reason}. Use fewer rows or more devices. To accept microbatches, pass "
        f"{'split=' + repr('always') if splitting.level == Level.WHOLE else 'a microbatch_size'}."
    )

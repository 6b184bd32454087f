"""The microbatch driver: one batch's way through any layout, in training, evaluation or prediction.

A layout says how many microbatches there are, and what surrounds or replaces each forward pass. The driver collates
and cuts the samples, runs forward and backward, turns a lack of memory into a `Replan`, and adds up the results.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.layouts.context import Context
from oddfleet.pieces.buffers import BufferChanges
from oddfleet.pieces.piece import Piece
from oddfleet.rows.backward import backward
from oddfleet.rows.batch import Batch
from oddfleet.rows.join import Part, detached
from oddfleet.rows.loss import Outcome, add_outcome
from oddfleet.rows.memory import retry_if_full
from oddfleet.spec.causes import Phase
from oddfleet.spec.errors import Error
from oddfleet.spec.profile import Profile
from oddfleet.spec.shares import Split, cut, rows_of
from oddfleet.spec.tally import Tally


class Microbatch(NamedTuple):
    rows: range
    stand_in: bool
    """Whether it runs only because other ranks wait for its collectives. Then it has no weight."""
    last: bool

    @property
    def own_rows(self) -> int:
        return 0 if self.stand_in else len(self.rows)


class GradientListener(Protocol):
    """Hears of a backward pass as it goes, so that sending can overlap it. A sync is one."""

    def counted(self, count: float) -> None:
        """This rank's last forward pass is over, and the step has terms of this weight. A layout need not say so."""

    def add(self, piece: Piece, last_pass: bool) -> None:
        """A trained piece has a gradient, which may be taken from it."""


@dataclass(frozen=True)
class Backprop:
    """What training needs beyond a forward pass."""

    factor: float
    """Of each microbatch's sum of losses."""
    trained: Sequence[Piece]
    buffers: BufferChanges
    listener: GradientListener | None
    """None if the gradients are to stay on the pieces, since more will be added."""
    earlier_count: float
    """Of this rank's terms in the step's earlier batches."""


class Driver:
    def __init__(
        self,
        phase: Phase,
        context: Context,
        batch: Batch,
        split: Split,
        taker: int | None,
        peers: Group,
        *,
        profile: Profile | None = None,
        backprop: Backprop | None = None,
    ) -> None:
        self.phase = phase
        self.objective = context.objective
        self.split = split
        self.rows = range(0) if taker is None else rows_of(split, taker)
        """This rank's, or its replica's."""
        self.batch = batch.holding(self.rows)
        self.peers = peers
        """The ranks whose rows make up the batch, for BatchNorm and `all_rows`."""
        self.profile = profile or Profile()
        self.backprop = backprop
        self.outcomes: list[tuple[int, Outcome]] = []
        self.outputs: list[Part] = []
        """The carries or the predictions."""
        self.forward_time = context.group.stopwatch()
        self._busy_time = context.group.stopwatch().start()
        self._group = context.group
        self._limit = context.limit
        self._in_last_backward = False

    def count(self, *, cautious: bool = True) -> int:
        """The fewest microbatches that fit this rank's memory and the user's `microbatch_size`."""
        return math.ceil(len(self.rows) / self._limit.rows(self.batch, self.phase, cautious=cautious))

    def cut(self, count: int) -> list[Microbatch]:
        """With more microbatches than rows, the last ones are stand-ins."""
        parts = cut(self.rows, count) if count else []
        return [
            Microbatch(rows or self.batch.held[:1], stand_in=not rows, last=index == count - 1)
            for index, rows in enumerate(parts)
        ]

    def guard(self, microbatch: Microbatch) -> contextlib.AbstractContextManager[None]:
        """If the microbatch doesn't fit, all ranks try again, and this one with smaller ones."""
        shrink = functools.partial(self._limit.ran_out, self.batch, len(microbatch.rows), phase=self.phase)
        return retry_if_full(shrink, self.phase)

    def run(self, microbatch: Microbatch, forward: Callable[[], Outcome] | None = None) -> None:
        """Forward, by default through the model itself, and in training backward."""
        if self.phase == "prediction":
            rows = self.batch.take(microbatch.rows, self.objective.device)
            self.outputs.append((microbatch.own_rows, self.objective.answer(rows)))
            return
        with self.forward_time, self._group.span("forward", rows=microbatch.own_rows):
            outcome = forward() if forward else self.objective(self.batch, microbatch.rows)
        self.record(microbatch.own_rows, outcome)
        if self.backprop is None:
            return
        self._in_last_backward = microbatch.last
        if microbatch.last and self.backprop.listener:
            count = sum(each.weight for rows, each in self.outcomes if rows)
            self.backprop.listener.counted(self.backprop.earlier_count + count)
        with self._group.span("backward", rows=microbatch.own_rows):
            backward(outcome.mean, 0 if microbatch.stand_in else outcome.weight * self.backprop.factor)

    def record(self, own_rows: int, outcome: Outcome) -> None:
        """Keep a microbatch's result without its graph. It is read only at the end, as that waits for a GPU."""
        self.outcomes.append((own_rows, outcome._replace(mean=outcome.mean.detach(), carry=None)))
        if self.phase == "training" and outcome.carry is not None:
            self.outputs.append((own_rows, detached(outcome.carry)))

    @contextlib.contextmanager
    def reporting_gradients(self) -> Iterator[None]:
        """Tell the listener of each gradient that autograd leaves on a piece that has replicas."""
        with contextlib.ExitStack() as hooks:
            for piece in self.backprop.trained if self.backprop and self.backprop.listener else ():
                if len(piece.ranks) > 1:
                    hook = piece.tensor.register_post_accumulate_grad_hook(functools.partial(self._arrived, piece))
                    hooks.callback(hook.remove)
            yield

    def report_complete(self, piece: Piece) -> None:
        """For a layout that brings a piece its gradient by other means than autograd."""
        if self.backprop and self.backprop.listener and len(piece.ranks) > 1:
            self.backprop.listener.add(piece, True)

    def tally(self) -> Tally:
        tally = Tally(rows=sum(rows for rows, _ in self.outcomes), carries=any(rows for rows, _ in self.outputs))
        for rows, outcome in self.outcomes:
            if rows:
                add_outcome(tally, outcome)
        tally.changed_buffers = list(self.backprop.buffers.sums) if self.backprop else []
        tally.growth = self._limit.growth(self.batch)
        tally.busy_seconds = self._busy_time.read()
        tally.forward_seconds = self.forward_time.read()
        return tally

    def _arrived(self, piece: Piece, _: Tensor) -> None:
        assert self.backprop
        assert self.backprop.listener
        self.backprop.listener.add(piece, self._in_last_backward)


def require_one_pass(count: int) -> None:
    if count > 1:
        raise Error(
            f"all_rows needs the batch in one pass, and this one takes {count}. Raise microbatch_size or leave it "
            "out; if memory is the limit, use fewer rows, or shares that spare the full device."
        )


class StatisticsWarning:
    """Says once, on the main rank, that microbatches don't share their statistics."""

    def __init__(self, group: Group) -> None:
        self._is_due = group.rank == 0

    def __call__(self, topic: str, count: int) -> None:
        if count > 1 and self._is_due:
            self._is_due = False
            warnings.warn(
                f"The batch runs as {count} microbatches, and {topic} takes its statistics from each alone. For "
                "those of the whole batch, use fewer rows, or more devices.",
                stacklevel=3,
            )

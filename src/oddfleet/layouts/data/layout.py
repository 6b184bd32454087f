"""The `data` layout. Its pieces are the model's own parameters, whole."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.layouts.activations import for_blocks
from oddfleet.layouts.data.buffers import BufferChanges
from oddfleet.layouts.data.passes import Pass, Passes
from oddfleet.layouts.protocol import Context, Layout, Listener
from oddfleet.nn.pretrained import GlobalBalanceLoss
from oddfleet.pieces.buffers import move_model
from oddfleet.pieces.piece import Piece
from oddfleet.rows.backward import backward
from oddfleet.rows.batch import Batch
from oddfleet.rows.join import Part, detached, join_rows
from oddfleet.rows.loss import Outcome, add_outcome
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.profile import Profile, Rehearsal
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally


class DataLayout(Layout):
    """Other layouts that call the model itself, each rank on its own rows, derive from this one."""

    lockstep = False
    """Whether every pass holds collectives."""

    def __init__(self, options: LayoutOptions, context: Context) -> None:
        self._context, self._group, self._holdings = context, context.group, context.holdings
        self._objective, self._limit, self._model = context.objective, context.limit, context.objective.model
        self._passes = Passes(self._group, self._model, self._limit, self.lockstep)
        self._profile = Profile()
        self._changes: BufferChanges | None = None
        self._carries: list[Part] = []
        self._carry_like: Any = None
        self._objective.contexts.append(for_blocks(options.activations, self._model))
        self._objective.contexts.append(GlobalBalanceLoss(self._model))
        self._place()

    def _place(self) -> None:
        """Put the parameters and buffers where they start."""
        self._context.require_room_for_the_model()
        self._holdings.place(self._holdings.everywhere())
        move_model(self._model, self._group.device)

    def _during(self, kind: str, this: Pass) -> AbstractContextManager[object]:
        """Around each pass of training, evaluation or prediction, its backward included."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _reporting(self, trained: Sequence[Piece], report: Callable[[Piece], None]) -> Iterator[None]:
        """Around all passes of a step: have `report` called whenever a piece that has replicas gets a gradient."""
        with contextlib.ExitStack() as hooks:
            for piece in trained:
                if len(piece.ranks) > 1:
                    hook = piece.tensor.register_post_accumulate_grad_hook(lambda _, piece=piece: report(piece))
                    hooks.callback(hook.remove)
            yield

    def prepare(self, batch: Batch, split: Split) -> Rehearsal:
        return self._context.probe.rehearse(batch)

    def learn(self, profile: Profile) -> None:
        self._profile = profile
        if profile.couples_rows:
            self._passes.coupled.add("training")
        if profile.shares_statistics:
            self._passes.sharing.add("training")

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, listener: Listener
    ) -> Tally:
        busy, forward = self._group.stopwatch().start(), self._group.stopwatch()
        peers = listener.peers
        changes = self._changes = BufferChanges(peers, self._model, self._profile.buffer_rules)
        rows = batch.rows if peers.size > 1 else split[self._group.rank]
        last_pass, count = False, 0.0

        def work(this: Pass) -> tuple[Pass, Outcome]:
            nonlocal last_pass, count
            with self._during("training", this):
                with forward, self._group.span("forward", rows=this.own_rows):
                    outcome = self._objective(batch, this.rows)
                weight = 0 if this.stand_in else outcome.weight
                last_pass, count = this.last, count + weight
                if this.last:
                    listener.counted(count)
                with self._group.span("backward", rows=this.own_rows):
                    backward(outcome.mean, weight * factor)
            if this.own_rows < max(rows, 1) or peers.size > 1:
                changes.collect(this.own_rows / max(rows, 1))
            return this, outcome._replace(mean=outcome.mean.detach(), carry=detached(outcome.carry))

        self._holdings.drop_gradients()
        with self._reporting(trained, lambda piece: listener.add(piece, last_pass)):
            # A rank with no rows must have seen one carry, to know how the others' fit together.
            unseen = self._profile.carries and self._carry_like is None
            results = self._passes.run("training", batch, split, peers, work, at_least_one=unseen)

        carries = [(this.own_rows, outcome.carry) for this, outcome in results if outcome.carry is not None]
        self._carries = [part for part in carries if part[0]]
        self._carry_like = carries[0][1] if carries else self._carry_like
        tally = _tally(results)
        tally.changed_buffers, tally.carries, tally.growth = (
            list(changes.sums),
            bool(carries),
            self._limit.growth(batch),
        )
        tally.busy_seconds = busy.read()
        tally.forward_seconds = forward.read()
        return tally

    def commit(self, tallies: Sequence[Tally]) -> None:
        if self._changes is not None:
            self._changes.commit(tallies)
        self._changes = None

    def roll_back(self) -> None:
        if self._changes is not None:
            self._changes.roll_back()
        self._changes = None

    def carry(self, tallies: Sequence[Tally]) -> Any:
        if not (self._profile.carries or any(tally.carries for tally in tallies)):
            return None
        return join_rows(self._group, "carry", self._carries, self._carry_like)

    def recover(self, reasons: set[str]) -> None:
        self.roll_back()
        self._holdings.drop_gradients()
        self._passes.recover(reasons)

    def evaluate(self, batch: Batch, split: Split, peers: Group) -> Tally:
        def work(this: Pass) -> tuple[Pass, Outcome]:
            with self._during("evaluation", this):
                return this, self._objective(batch, this.rows)._replace(carry=None)

        return _tally(self._passes.run("evaluation", batch, split, peers, work, at_least_one=False))

    def predict(
        self, batch: Batch, split: Split, peers: Group, call: Callable[[Any, Any], Any], padding: int | None
    ) -> Any:
        def work(this: Pass) -> Part:
            with self._during("prediction", this), self._objective.autocast():
                return this.own_rows, call(self._model, batch.take(this.rows, self._group.device))

        parts = self._passes.run("prediction", batch, split, peers, work, at_least_one=True)
        return join_rows(peers, "prediction", [part for part in parts if part[0]], parts[0][1], padding)


def _tally(results: Sequence[tuple[Pass, Outcome]]) -> Tally:
    tally = Tally(rows=sum(this.own_rows for this, _ in results))
    for this, outcome in results:
        if not this.stand_in:
            add_outcome(tally, outcome)
    return tally

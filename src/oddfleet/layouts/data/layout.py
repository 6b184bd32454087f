"""The `data` layout. Its pieces are the model's own parameters, whole, so the optimizer needs no re-pointing."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from oddfleet.comm.device import synchronize
from oddfleet.comm.group import Group
from oddfleet.layouts.data.buffers import BufferChanges
from oddfleet.layouts.data.passes import Pass, Passes
from oddfleet.layouts.protocol import OnGradient
from oddfleet.pieces.buffers import buffer_slots
from oddfleet.pieces.piece import Piece
from oddfleet.rows.backward import backward
from oddfleet.rows.batch import Batch
from oddfleet.rows.join import Part, join_rows
from oddfleet.rows.loss import Objective, Outcome
from oddfleet.rows.memory import RowLimit
from oddfleet.rows.tree import map_leaves
from oddfleet.spec.profile import Profile
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally


class DataLayout:
    name = "data"

    def __init__(self, group: Group, objective: Objective, limit: RowLimit) -> None:
        self._group, self._objective, self._limit = group, objective, limit
        self._model = objective.model.to(group.device)
        self._passes = Passes(group, self._model, limit)
        self._parameters = [Piece.whole(name, p, range(group.size)) for name, p in self._model.named_parameters()]
        self._profile = Profile()
        self._changes: BufferChanges | None = None
        self._carries: list[Part] = []
        self._carry_like: Any = None

    def parameters(self) -> list[Piece]:
        return self._parameters

    def buffers(self) -> list[Piece]:
        kept = {id(s.tensor): (s.name, s.tensor) for s in reversed(buffer_slots(self._model)) if s.persistent}
        ranks = range(self._group.size)
        return [Piece.whole(name, tensor, ranks) for name, tensor in reversed(kept.values()) if tensor is not None]

    def prepare(self, profile: Profile) -> None:
        self._profile = profile
        if profile.couples_rows:
            self._passes.coupled.add("training")

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, on_gradient: OnGradient
    ) -> Tally:
        start, waited = time.monotonic(), self._group.waited_seconds
        changes = self._changes = BufferChanges(self._model, self._profile.buffer_rules)
        last_pass = False

        def work(this: Pass) -> tuple[Pass, Outcome]:
            nonlocal last_pass
            outcome = self._objective(batch, this.rows)
            last_pass = this.last
            backward(outcome.mean, 0 if this.stand_in else outcome.weight * factor)
            if this.own_rows < batch.rows or self._group.size > 1:
                changes.collect(this.own_rows / batch.rows)
            return this, outcome._replace(mean=outcome.mean.detach(), carry=_detached(outcome.carry))

        for piece in self._parameters:
            piece.tensor.grad = None
        with contextlib.ExitStack() as hooks:
            for piece in trained:
                if len(piece.ranks) > 1:
                    hook = piece.tensor.register_post_accumulate_grad_hook(
                        lambda _, piece=piece: on_gradient(piece, last_pass)
                    )
                    hooks.callback(hook.remove)
            # A rank with no rows must have seen one carry, to know how the others' fit together.
            unseen = self._profile.carries and self._carry_like is None
            results = self._passes.run("training", batch, split, work, at_least_one=unseen)
        synchronize(self._group.device)

        carries = [(this.own_rows, outcome.carry) for this, outcome in results if outcome.carry is not None]
        self._carries = [part for part in carries if part[0]]
        self._carry_like = carries[0][1] if carries else self._carry_like
        tally = _tally(results)
        tally.changed_buffers, tally.carries, tally.growth = (
            list(changes.sums),
            bool(carries),
            self._limit.growth(batch),
        )
        tally.busy_seconds = time.monotonic() - start - (self._group.waited_seconds - waited)
        return tally

    def commit(self, tallies: Sequence[Tally]) -> None:
        if self._changes is not None:
            self._changes.commit(self._group, tallies)
        self._changes = None

    def roll_back(self) -> None:
        if self._changes is not None:
            self._changes.roll_back()
        self._changes = None

    def carry(self, tallies: Sequence[Tally]) -> Any:
        if not any(tally.carries for tally in tallies):
            return None
        return join_rows(self._group, "carry", self._carries, self._carry_like)

    def recover(self, reasons: set[str]) -> None:
        self.roll_back()
        for piece in self._parameters:
            piece.tensor.grad = None
        self._passes.recover(reasons)

    def evaluate(self, batch: Batch, split: Split) -> Tally:
        def work(this: Pass) -> tuple[Pass, Outcome]:
            return this, self._objective(batch, this.rows)._replace(carry=None)

        return _tally(self._passes.run("evaluation", batch, split, work, at_least_one=False))

    def predict(self, batch: Batch, split: Split, call: Callable[[Any, Any], Any], padding: int) -> Any:
        def work(this: Pass) -> Part:
            with self._objective.autocast():
                return this.own_rows, call(self._model, batch.take(this.rows, self._group.device))

        parts = self._passes.run("prediction", batch, split, work, at_least_one=True)
        return join_rows(self._group, "prediction", [part for part in parts if part[0]], parts[0][1], padding)


def _detached(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)


def _tally(results: Sequence[tuple[Pass, Outcome]]) -> Tally:
    tally = Tally(rows=sum(this.own_rows for this, _ in results))
    for this, outcome in results:
        if this.stand_in or outcome.weight == 0:
            continue
        tally.count += outcome.weight
        tally.loss_sum += float(outcome.mean) * outcome.weight
        for name, value in outcome.metrics.items():
            total, count = tally.metrics.get(name, (0.0, 0.0))
            tally.metrics[name] = [total + float(value) * outcome.weight, count + outcome.weight]
    return tally

"""The `spmd` layout: what the trainer asks of a layout, done by synthesised programs."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oddfleet.capture.profile import profile_of
from oddfleet.comm.group import Group
from oddfleet.layouts.protocol import Context, Layout, Listener
from oddfleet.layouts.remote import predict_remotely
from oddfleet.layouts.spmd.describe import describe
from oddfleet.layouts.spmd.figures import written_speeds
from oddfleet.layouts.spmd.following import Following
from oddfleet.layouts.spmd.passes import Passes, Ready
from oddfleet.layouts.spmd.planning import Decisions
from oddfleet.layouts.spmd.program import Program
from oddfleet.layouts.spmd.programs import Programs
from oddfleet.layouts.spmd.search.placement import FULL
from oddfleet.pieces.buffers import Snapshot, buffer_slots, move_buffers
from oddfleet.pieces.piece import Piece
from oddfleet.rows.backward import backward
from oddfleet.rows.batch import Batch
from oddfleet.rows.containers import join_parts
from oddfleet.rows.join import Part, detached
from oddfleet.rows.loss import add_outcome
from oddfleet.rows.memory import free_caches
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.shares import Split
from oddfleet.spec.spmd import SPMD
from oddfleet.spec.tally import Tally


class SPMDLayout(Layout):
    rows_by_replica = captures = True
    data_parallel = False

    def __init__(self, options: SPMD, context: Context) -> None:
        self._options, self._context, self._group, self._replica = options, context, context.group, context.replica
        if options.gflops:
            written_speeds(options, self._group.size, self._replica.size)
        if options.stored == "always":
            context.holdings.require_cut("elements", "spmd:stored=always")
        move_buffers(context.objective.model, self._group.device)
        self._programs = Programs(options, context)
        self._passes = Passes(context, self._programs)
        self._following = Following(self._replica.size)
        self._settled = False
        """Whether the parameters are placed for training, and not just for an evaluation before it."""
        self._latest: Program | None = None
        self._description: tuple[Program | None, str] = (None, "")
        self._before: Snapshot | None = None
        self._carries: list[Part] = []

    def prepare(self, batch: Batch, split: Split) -> Rehearsal:
        if not self._settled:
            self._plan(batch, split, "training")
            self._settled = True
        mine = self._passes.rows(split)
        rows = mine[: self._context.limit.rows(batch)] or batch.held[:1]
        return Rehearsal(profile_of(self._passes.capture(batch, rows), batch, rows))

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, listener: Listener
    ) -> Tally:
        group, tally = self._group, Tally()
        busy, forward = group.stopwatch().start(), group.stopwatch()
        self._before, self._carries, last_pass = Snapshot(buffer_slots(self._context.objective.model)), [], False
        own_rows, own_flops = 0, 0.0

        def work(ready: Ready) -> None:
            nonlocal last_pass, own_rows, own_flops
            this, self._latest = ready.this, ready.program
            with forward, group.span("forward", rows=this.own_rows):
                outcome = ready.forward()
            last_pass, own_rows = this.last, own_rows + ready.program.own_rows(len(this.rows))
            own_flops += ready.program.own_flops[0]
            with group.span("backward", rows=this.own_rows):
                backward(outcome.mean, 0 if this.stand_in else outcome.weight * factor)
            if not this.stand_in:
                add_outcome(tally, outcome)
            if outcome.carry is not None:
                self._carries.append((this.own_rows, detached(outcome.carry)))

        self._context.holdings.drop_gradients()
        with contextlib.ExitStack() as hooks:
            for piece in (piece for piece in trained if len(piece.ranks) > 1):
                hook = piece.tensor.register_post_accumulate_grad_hook(lambda _, p=piece: listener.add(p, last_pass))
                hooks.callback(hook.remove)
            self._passes.run("training", batch, split, listener.peers, self._following.split, work)
        tally.carries, tally.growth = bool(self._carries), self._context.limit.growth(batch)
        tally.busy_seconds, tally.forward_seconds = busy.read(), forward.read()
        tally.loads = self._following.note(self._latest, own_rows, own_flops)
        return self._counted_once(tally, split)

    def commit(self, tallies: Sequence[Tally]) -> None:
        self._before = None
        first = (self._group.rank - self._replica.rank) % len(tallies)
        self._following.observe(tallies[first : first + self._replica.size])

    def roll_back(self) -> None:
        if self._before is not None:
            self._before.restore()
        self._before = None

    def carry(self, tallies: Sequence[Tally]) -> Any:
        if not any(tally.carries for tally in tallies):
            return None
        alone = self._replica is self._group
        parts = [part for part in self._carries if part[0] and (alone or not self._replica.rank)]
        return join_parts(self._group.alone() if alone else self._group, "carry", parts, 0)

    def recover(self, reasons: set[str]) -> None:
        self.roll_back()
        self._passes.forget()
        self._context.holdings.drop_gradients()
        free_caches(self._group.device)

    def evaluate(self, batch: Batch, split: Split, peers: Group) -> Tally:
        if self._programs.decisions is None:
            self._plan(batch, split, "evaluation")
        tally = Tally()

        def work(ready: Ready) -> None:
            outcome = ready.forward()
            if not ready.this.stand_in:
                add_outcome(tally, outcome)

        self._passes.run("evaluation", batch, split, peers, self._following.split, work)
        return self._counted_once(tally, split)

    def predict(
        self, batch: Batch, split: Split, peers: Group, call: Callable[[Any, Any], Any], padding: int | None
    ) -> Any:
        return predict_remotely(self._context, batch, self._passes.rows(split), peers, call, padding)

    def describe(self) -> str:
        if self._latest and self._programs.decisions and self._description[0] is not self._latest:
            self._description = self._latest, describe(self._latest, self._programs.decisions)
        return self._description[1]

    def work_shares(self) -> Sequence[float] | None:
        return self._latest.work_shares if self._latest else None

    def predicted_seconds(self) -> float | None:
        program = self._latest
        return program.seconds(self._following.speeds(program), self._passes.count) if program else None

    def state_dict(self) -> dict[str, Any]:
        decisions = self._programs.decisions
        return {"decisions": decisions.as_json(), "seed": self._passes.seed} if decisions and self._settled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adopt(Decisions.from_json(state["decisions"]))
        self._passes.seed, self._settled = state["seed"], True

    def _plan(self, batch: Batch, split: Split, kind: str) -> None:
        limit, mine = self._context.limit, self._passes.rows(split)
        rows = min(max(len(mine), 1), limit.rows(batch, kind))
        norms_span = self._passes.norms_span(self._group)
        seeds, counts = zip(*self._group.exchange("the rows", [torch.initial_seed(), len(mine)]), strict=True)
        self._passes.seed, leader = seeds[0], counts.index(max(counts))
        decisions = self._programs.plan(lambda n: self._passes.capture(batch, mine[:n]), rows, leader, norms_span)
        if any(strategy.timed_out for strategy in decisions.strategies.values()) and self._group.rank == 0:
            warnings.warn(
                f"The search for a program reached its limit of {self._options.search_seconds:g} s, and the best so "
                "far is used. For a longer search, raise the option search_seconds of spmd.",
                stacklevel=6,
            )
        self._adopt(decisions)

    def _adopt(self, decisions: Decisions) -> None:
        self._programs.adopt(decisions)
        self._passes.forget()
        self.already_summed = {name for name, at in decisions.homes.items() if at == FULL}
        fixed = self._context.shares or self._options.gflops or not decisions.roomy
        self._following = Following(self._replica.size, None if fixed else decisions.ratios["rows"])

    def _counted_once(self, tally: Tally, split: Split) -> Tally:
        """Every rank has a term of each sum, but the rows and their counts are the replica's."""
        if self._replica.rank == 0:
            return dataclasses.replace(tally, rows=len(self._passes.rows(split)))
        metrics = {name: [total, 0.0] for name, (total, _) in tally.metrics.items()}
        return dataclasses.replace(tally, count=0.0, metrics=metrics)

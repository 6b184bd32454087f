"""The `spmd` layout: each microbatch is captured, and run by its program on all ranks of a replica."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from oddfleet.capture.graph import Graph
from oddfleet.capture.profile import profile_of
from oddfleet.capture.trace import capture
from oddfleet.comm.group import Group
from oddfleet.layouts.activations import resident
from oddfleet.layouts.context import Context
from oddfleet.layouts.data.batch_norm import InPlaceOfBatchNorm, unchecked_batch_norm, uses_batch
from oddfleet.layouts.driver import Driver, Microbatch, StatisticsWarning, require_one_pass
from oddfleet.layouts.protocol import Layout, LayoutView
from oddfleet.layouts.remote import predict_remotely
from oddfleet.layouts.spmd.describe import describe
from oddfleet.layouts.spmd.figures import written_speeds
from oddfleet.layouts.spmd.following import Following
from oddfleet.layouts.spmd.planning import Decisions
from oddfleet.layouts.spmd.program import Program
from oddfleet.layouts.spmd.programs import Programs
from oddfleet.layouts.spmd.search.placement import FULL
from oddfleet.pieces.buffers import move_buffers
from oddfleet.rows.batch import Batch
from oddfleet.rows.generators import derive_seed
from oddfleet.rows.loss import Outcome, checked
from oddfleet.spec.causes import Cause
from oddfleet.spec.errors import Error
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.spmd import SPMD
from oddfleet.spec.tally import Tally
from oddfleet.torch_compat import BatchNorm

_MOST_COUNTS = 1024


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
        self._following = Following(self._replica.size)
        self._settled = False
        """Whether the parameters are placed for training, and not just for an evaluation before it."""
        self._latest: Program | None = None
        self._description: tuple[Program | None, str] = (None, "")
        self._norms = [module for module in context.objective.model.modules() if isinstance(module, BatchNorm)]
        self._warn = StatisticsWarning(context.group)
        self._seed = 0
        """For what the loss draws in Python. It is the same on all ranks, and moves on with each batch."""
        self._evaluated = 0
        self._counts: dict[Hashable, int] = {}
        self._latest_count = 1

    def prepare(self, driver: Driver) -> Rehearsal:
        if not self._settled:
            self._plan(driver)
            self._settled = True
        batch = driver.batch
        rows = driver.rows[: self._context.limit.rows(batch)] or batch.held[:1]
        return Rehearsal(profile_of(self._capture(batch, rows), batch, rows))

    def run(self, driver: Driver) -> Tally:
        if driver.phase == "prediction":
            return predict_remotely(self._context, driver)
        if self._programs.decisions is None:
            self._plan(driver)
        count = self._count(driver)
        if driver.phase == "training":
            self._latest_count, self._seed, self._evaluated = count, derive_seed(self._seed), 0
        else:
            self._evaluated += 1
        with driver.reporting_gradients():
            ran = [(self._run(driver, microbatch, count), len(microbatch.rows)) for microbatch in driver.cut(count)]
        tally = driver.tally()
        if driver.phase == "training" and ran:
            self._latest = ran[-1][0]
            own_rows = sum(program.own_rows(rows) for program, rows in ran)
            own_flops = sum(program.own_flops[0] for program, _ in ran)
            tally.loads = self._following.note(self._latest, own_rows, own_flops)
        if self._replica.rank == 0:
            return tally
        # Every rank has a term of each sum, but the rows, their counts and their carry are the replica's.
        driver.outputs = [(0, carry) for _, carry in driver.outputs]
        metrics = {name: [total, 0.0] for name, (total, _) in tally.metrics.items()}
        return dataclasses.replace(tally, rows=0, count=0.0, metrics=metrics)

    def recover(self, causes: set[Cause]) -> None:
        self._counts.clear()

    def rebalance(self, tallies: Sequence[Tally]) -> dict[str, float]:
        first = (self._group.rank - self._replica.rank) % len(tallies)
        self._following.observe(tallies[first : first + self._replica.size])
        return {}

    def view(self) -> LayoutView:
        program = self._latest
        if program is None:
            return LayoutView()
        if self._programs.decisions and self._description[0] is not program:
            self._description = program, describe(program, self._programs.decisions)
        seconds = program.seconds(self._following.speeds(program), self._latest_count)
        return LayoutView(self._description[1], program.work_shares, seconds)

    def state_dict(self) -> dict[str, Any]:
        decisions = self._programs.decisions
        return {"decisions": decisions.as_json(), "seed": self._seed} if decisions and self._settled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adopt(Decisions.from_json(state["decisions"]))
        self._seed, self._settled = state["seed"], True

    def _plan(self, driver: Driver) -> None:
        batch, mine = driver.batch, driver.rows
        rows = min(max(len(mine), 1), self._context.limit.rows(batch, driver.phase))
        norms_span = self._norms_span(self._group)
        seeds, counts = zip(*self._group.exchange("the rows", [torch.initial_seed(), len(mine)]), strict=True)
        self._seed, leader = seeds[0], counts.index(max(counts))
        decisions = self._programs.plan(lambda n: self._capture(batch, mine[:n]), rows, leader, norms_span)
        if any(strategy.timed_out for strategy in decisions.strategies.values()) and self._group.rank == 0:
            warnings.warn(
                f"The search for a program reached its limit of {self._options.search_seconds:g} s, and the best so "
                "far is used. For a longer search, raise the option search_seconds of spmd.",
                stacklevel=6,
            )
        self._adopt(decisions)

    def _adopt(self, decisions: Decisions) -> None:
        self._programs.adopt(decisions)
        self._counts.clear()
        self.already_summed = {name for name, at in decisions.homes.items() if at == FULL}
        fixed = self._context.shares or self._options.gflops or not decisions.roomy
        self._following = Following(self._replica.size, None if fixed else decisions.ratios["rows"])

    def _count(self, driver: Driver) -> int:
        """A replica agrees once for each size of batch, so that later steps can begin without waiting."""
        rows = len(driver.rows)
        growth = self._context.limit.growth(driver.batch)
        key = driver.phase, rows, growth
        if key not in self._counts:
            if len(self._counts) > _MOST_COUNTS:
                self._counts.clear()
            planned = self._programs.decisions and self._programs.decisions.most_rows
            by_plan = math.ceil(rows / max(int(planned / growth), 1)) if planned else 0
            self._counts[key] = max(self._replica.exchange("the number of passes", max(driver.count(), by_plan)))
        if self._norms_span(driver.peers):
            return int(max(driver.peers.exchange("the start of the passes", self._counts[key])))
        return self._counts[key]

    def _run(self, driver: Driver, microbatch: Microbatch, count: int) -> Program:
        rows, around = microbatch.rows, self._programs.around
        norms_span = self._norms_span(driver.peers)
        around.peers = driver.peers if norms_span else self._replica
        around.stand_in = microbatch.stand_in
        with driver.guard(microbatch):
            graph = self._capture(driver.batch, rows)
            self._check_apart(graph, count, driver.peers)
            program = self._programs.get(graph, len(rows), self._following.split(len(rows)), norms_span)
            around.meet = self._programs.check_alike(program.graph)
            driver.run(microbatch, functools.partial(self._forward, graph, program, driver.batch, rows))
        around.meet()
        return program

    def _norms_span(self, peers: Group) -> bool:
        """Whether BatchNorm takes in the rows of other replicas."""
        return peers.size > self._replica.size and any(map(uses_batch, self._norms))

    def _capture(self, batch: Batch, rows: range) -> Graph:
        seed = derive_seed(self._seed, self._evaluated, self._group.rank // self._replica.size, rows.start)
        few = len(rows) < 2 and self._norms_span(self._group)  # Other replicas bring more.
        with InPlaceOfBatchNorm(unchecked_batch_norm) if few else contextlib.nullcontext():
            return capture(self._context.objective, batch, rows or batch.held[:1], seed)

    def _forward(self, graph: Graph, program: Program, batch: Batch, rows: range) -> Outcome:
        bound = graph.bind(batch, rows, self._replica.device)
        sources = [
            self._programs.shard(tensor.parameter) if tensor.parameter else bound[tensor.value.index]
            for tensor in program.graph.sources
        ]
        with resident(piece.tensor for piece in self._context.holdings.pieces):
            return checked(program(graph.result, sources), len(rows))

    def _check_apart(self, graph: Graph, count: int, peers: Group) -> None:
        """A graph holds one pass of one replica, and sees no other rows."""
        if peers.size > self._replica.size and (graph.couples_rows or graph.shares_statistics):
            raise Error(
                f"The loss {'calls all_rows' if graph.couples_rows else 'takes statistics of the whole batch'}, and "
                "under spmd a replica sees only its own rows. Use replicas=1, or the layout data or sharded."
            )
        if graph.couples_rows:
            require_one_pass(count)
        if graph.shares_statistics or any(map(uses_batch, self._norms)):
            self._warn("BatchNorm or a balance loss", count)

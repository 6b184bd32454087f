"""The `spmd` layout: each microbatch is captured, and run by its program on all ranks of a replica."""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from oddfleet.comm.group import Group
from oddfleet.config.errors import Cause, Replan, UnsafeSplit
from oddfleet.config.options import SPMD
from oddfleet.config.profile import DryRun
from oddfleet.config.shares import Split
from oddfleet.data.batch import Batch
from oddfleet.data.loss import Outcome, checked
from oddfleet.data.modes import derive_seed
from oddfleet.data.splitting import Level
from oddfleet.data.stats import StepStats
from oddfleet.graph.capture import capture, profile_of
from oddfleet.graph.ir import Graph
from oddfleet.layouts.activations import resident
from oddfleet.layouts.base import Layout, LayoutView
from oddfleet.layouts.data.batch_norm import InPlaceOfBatchNorm, unchecked_batch_norm, uses_batch
from oddfleet.layouts.driver import ALL_ROWS, Context, Driver, Microbatch
from oddfleet.layouts.rebalancing import PaceWindow, SampleBalancer
from oddfleet.layouts.remote import needs_one_caller, predict_remotely
from oddfleet.layouts.spmd.cost import written_speeds
from oddfleet.layouts.spmd.planning import Decisions
from oddfleet.layouts.spmd.problem import FULL
from oddfleet.layouts.spmd.program import Program, Programs, describe
from oddfleet.state.buffers import move_buffers
from oddfleet.torch_compat import BatchNorm

# The ratio of samples follows the ranks' measured times, since changing it moves no weight. So does the forecast.

_STEPS = 5


class SampleRebalancer:
    def __init__(self, ranks: int, start: tuple[float, ...] | None = None) -> None:
        """Without a start, the planned ratio stays."""
        self._balance = SampleBalancer(ranks, None) if start and ranks > 1 else None
        if self._balance and start:
            self._balance.shares = start
        self._ranks = ranks
        self._speeds = PaceWindow(_STEPS)

    def speeds(self, program: Program) -> tuple[float, ...]:
        """The FLOP/s that each rank has lately reached on the model, or else those that the search was given."""
        given = program.prices.figures.flops_per_second
        return tuple(seen or speed for seen, speed in itertools.zip_longest(self._speeds.typical(), given))

    def split(self, samples: int) -> Split | None:
        return self._balance.split(samples) if self._balance else None

    def note(self, program: Program | None, own_samples: int, own_flops: float) -> dict[str, Any]:
        """For this rank's statistics."""
        if not (program and own_flops):
            return {}
        all_flops, by_samples = program.own_flops
        part = by_samples / (all_flops or 1)
        return {"flops": own_flops, "rows": own_samples if part else 0, "part": part, "talks": program.talks}

    def observe(self, rank_stats: Sequence[StepStats]) -> None:
        """Of the replica's ranks."""
        if len(rank_stats) != self._ranks:
            return
        self._speeds.add(
            [t.loads["flops"] / t.busy_seconds if t.loads and t.busy_seconds else None for t in rank_stats]
        )
        if self._balance and any(stats.loads.get("rows") for stats in rank_stats):
            self._balance.observe([_of_samples(stats) for stats in rank_stats])


def _of_samples(stats: StepStats) -> StepStats:
    """Other work counts against a rank's samples only if no collective lies between the two."""
    seconds = stats.busy_seconds * stats.loads.get("part", 0)
    lead_seconds = stats.lead_seconds
    if lead_seconds is not None:
        lead_seconds = 0 if stats.loads.get("talks", True) else lead_seconds + stats.busy_seconds - seconds
    return StepStats(stats.loads.get("rows", 0), growth=stats.growth, busy_seconds=seconds, lead_seconds=lead_seconds)


_MOST_COUNTS = 1024


class SPMDLayout(Layout):
    samples_by_replica = captures = True
    data_parallel = False

    def __init__(self, options: SPMD, context: Context) -> None:
        self._options = options
        self._context = context
        self._group = context.group
        self._replica = context.replica
        if options.gflops:
            written_speeds(options, self._group.size, self._replica.size)
        if options.stored == "always":
            context.sharded_state.require_cut("elements", "spmd:stored=always")
        move_buffers(context.objective.model, self._group.device)
        self._programs = Programs(options, context)
        self._rebalancer = SampleRebalancer(self._replica.size)
        self._settled = False
        """Whether the parameters are placed for training, and not just for an evaluation before it."""
        self._latest: Program | None = None
        self._description: tuple[Program | None, str] = (None, "")
        self._norms = [module for module in context.objective.model.modules() if isinstance(module, BatchNorm)]
        self._seed = 0
        """For what the loss draws in Python. It is the same on all ranks, and moves on with each batch."""
        self._evaluated = 0
        self._counts: dict[Hashable, int] = {}
        self._latest_count = 1

    def prepare(self, driver: Driver) -> DryRun:
        if not self._settled:
            self._plan(driver)
            self._settled = True
        batch = driver.batch
        samples = batch.first(min(max(len(driver.samples), 1), self._context.limit.samples(batch)))
        return DryRun(profile_of(self._capture(batch, samples), batch, samples))

    def run(self, driver: Driver) -> StepStats:
        if needs_one_caller(driver):
            return predict_remotely(self._context, driver)
        if self._programs.decisions is None:
            with driver.terms.used_for("dry run"):
                self._plan(driver)
        count = self._count(driver)
        if driver.phase == "training":
            self._latest_count = count
            self._seed = derive_seed(self._seed)
            self._evaluated = 0
        else:
            self._evaluated += 1
        with driver.reporting_gradients():
            ran = [(self._run(driver, microbatch, count), len(microbatch.samples)) for microbatch in driver.cut(count)]
        stats = driver.stats()
        if driver.phase == "training" and ran:
            self._latest = ran[-1][0]
            own_samples = sum(program.own_samples(samples) for program, samples in ran)
            own_flops = sum(program.own_flops[0] for program, _ in ran)
            stats.loads = self._rebalancer.note(self._latest, own_samples, own_flops)
        if self._replica.rank == 0:
            return stats
        # Every rank has a term of each sum, but the samples, their counts and their carry are the replica's.
        driver.outputs = [(0, carry) for _, carry in driver.outputs]
        metrics = {name: [total, 0.0] for name, (total, _) in stats.metrics.items()}
        return dataclasses.replace(stats, samples=0, count=0.0, metrics=metrics)

    def recover(self, causes: set[Cause]) -> None:
        self._counts.clear()

    def rebalance(self, rank_stats: Sequence[StepStats]) -> dict[str, float]:
        first = (self._group.rank - self._replica.rank) % len(rank_stats)
        self._rebalancer.observe(rank_stats[first : first + self._replica.size])
        return {}

    def view(self) -> LayoutView:
        program = self._latest
        if program is None:
            return LayoutView()
        if self._programs.decisions and self._description[0] is not program:
            self._description = program, describe(program, self._programs.decisions)
        seconds = program.seconds(self._rebalancer.speeds(program), self._latest_count)
        return LayoutView(self._description[1], program.work_shares, seconds)

    def state_dict(self) -> dict[str, Any]:
        decisions = self._programs.decisions
        return {"decisions": decisions.as_json(), "seed": self._seed} if decisions and self._settled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adopt(Decisions.from_json(state["decisions"]))
        self._seed = state["seed"]
        self._settled = True

    def _plan(self, driver: Driver) -> None:
        batch = driver.batch
        mine = driver.samples
        samples = min(max(len(mine), 1), self._context.limit.samples(batch, driver.phase))
        norms_span = self._norms_span(self._group)
        seeds, counts = zip(*self._group.exchange("the rows", [torch.initial_seed(), len(mine)]), strict=True)
        self._seed = seeds[0]
        leader = counts.index(max(counts))
        if self._keeps_passes(driver):
            samples = min(max(len(mine), 1), driver.chosen_size or batch.samples)
        fewest = samples if driver.keeps_passes else 1
        decisions = self._programs.plan(lambda n: self._capture(batch, mine[:n]), samples, fewest, leader, norms_span)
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
        self._rebalancer = SampleRebalancer(self._replica.size, None if fixed else decisions.ratios["rows"])

    def _count(self, driver: Driver) -> int:
        """A replica agrees once for each size of batch, so that later steps can begin without waiting."""
        samples = len(driver.samples)
        growth = self._context.limit.growth(driver.batch)
        key = driver.phase, samples, growth, self._keeps_passes(driver)
        driver.require_room()
        if key not in self._counts:
            if len(self._counts) > _MOST_COUNTS:
                self._counts.clear()
            planned = self._programs.decisions and self._programs.decisions.most_rows
            by_plan = math.ceil(samples / max(int(planned / growth), 1)) if planned and not driver.keeps_passes else 0
            self._counts[key] = max(self._replica.exchange("the number of passes", max(driver.count(), by_plan)))
        if self._norms_span(driver.peers):
            return int(max(driver.peers.exchange("the start of the passes", self._counts[key])))
        return self._counts[key]

    def _run(self, driver: Driver, microbatch: Microbatch, count: int) -> Program:
        samples = microbatch.samples
        around = self._programs.around
        norms_span = self._norms_span(driver.peers)
        around.peers = driver.peers if norms_span else self._replica
        around.is_dummy = microbatch.is_dummy
        with driver.guard(microbatch):
            graph = self._capture(driver.batch, samples)
            self._check_apart(graph, driver, len(samples))
            program = self._programs.get(graph, len(samples), self._rebalancer.split(len(samples)), norms_span)
            around.meet = self._programs.check_alike(program.graph)
            driver.run(microbatch, functools.partial(self._forward, graph, program, driver.batch, samples))
        around.meet()
        return program

    def _keeps_passes(self, driver: Driver) -> bool:
        takes_statistics = driver.terms.splitting.takes_statistics or any(map(uses_batch, self._norms))
        driver.keeps_passes |= takes_statistics and not self._context.splits_always
        return driver.keeps_passes

    def _norms_span(self, peers: Group) -> bool:
        """Whether BatchNorm takes in the samples of other replicas."""
        return peers.size > self._replica.size and any(map(uses_batch, self._norms))

    def _capture(self, batch: Batch, samples: range) -> Graph:
        seed = derive_seed(self._seed, self._evaluated, self._group.rank // self._replica.size, samples.start)
        few = len(samples) < 2 and self._norms_span(self._group)  # Other replicas bring more.
        with InPlaceOfBatchNorm(unchecked_batch_norm) if few else contextlib.nullcontext():
            return capture(self._context.objective, batch, samples or batch.first(1), seed)

    def _forward(self, graph: Graph, program: Program, batch: Batch, samples: range) -> Outcome:
        bound = graph.bind(batch, samples, self._replica.device)
        sources = [
            self._programs.local_tensor(tensor.parameter) if tensor.parameter else bound[tensor.value.index]
            for tensor in program.graph.sources
        ]
        with resident(shard.tensor for shard in self._context.sharded_state.shards):
            return checked(program(graph.result, sources), len(samples))

    def _check_apart(self, graph: Graph, driver: Driver, samples: int) -> None:
        """A graph holds one pass of one replica, and sees no other samples."""
        if graph.couples_samples and samples < driver.terms.samples and driver.samples:
            raise Replan(ALL_ROWS)
        if (
            graph.shares_statistics
            and 0 < len(driver.samples) < driver.terms.samples
            and not self._context.splits_always
        ):
            raise Replan(UnsafeSplit(Level.WHOLE, "a router takes statistics of the whole batch"))

"""The `pipeline` layout. Every step captures the loss, finds its program, and runs this rank's order of passes."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.transfer import Channels
from oddfleet.config.errors import Cause, Error, NoGraph, OutOfMemory, Replan, UnsafeSplit
from oddfleet.config.options import Pipeline
from oddfleet.config.profile import DryRun
from oddfleet.data.coupling import sharing
from oddfleet.data.fingerprint import fingerprint, require_same_batch
from oddfleet.data.limit import retry_if_full
from oddfleet.data.splitting import Level
from oddfleet.data.stats import StepStats
from oddfleet.graph.capture import capture, profile_of
from oddfleet.graph.ir import Graph
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.base import Layout, LayoutView
from oddfleet.layouts.data.batch_norm import InPlaceOfBatchNorm, refuse_single_value, unchecked_batch_norm
from oddfleet.layouts.driver import ALL_ROWS, Backprop, Context, Driver
from oddfleet.layouts.pipeline import planning
from oddfleet.layouts.pipeline.program import Captured, Recomputing, StagedGraph
from oddfleet.layouts.pipeline.runtime import ScheduleRunner, TiedWeights, channels_between
from oddfleet.layouts.pipeline.schedule import Action, Schedule
from oddfleet.layouts.pipeline.stages import schedule_for
from oddfleet.layouts.remote import needs_one_caller, predict_remotely
from oddfleet.nn.routing import GlobalBalanceLoss
from oddfleet.state.buffers import buffer_slots, move_buffers
from oddfleet.state.shard import whole_box
from oddfleet.torch_compat import BatchNorm

# Cutting a replica's samples into microbatches, each with its graph and its program.

_KEPT_PROGRAMS = 64


class Microbatches:
    def __init__(self, options: Pipeline, context: Context, recomputing: Recomputing) -> None:
        self._options = options
        self._context = context
        self._replica = context.replica
        self._recomputing = recomputing
        self._programs: dict[Hashable, StagedGraph] = {}
        norms = {name: m for name, m in context.objective.model.named_modules() if isinstance(m, BatchNorm)}
        self._cumulative = {name: m for name, m in norms.items() if m.momentum is None and m.track_running_stats}
        self._met_single_value = False
        sizes = context.group.exchange("the sizes of microbatches", context.limit.microbatch_size)
        self.is_unasked = (options.microbatches or 1) == 1 and not any(sizes)
        """Whether it is oddfleet's own choice that there are several."""
        if norms:
            context.objective.contexts.append(lambda: InPlaceOfBatchNorm(self._batch_norm))

    def adopt(self, stage_plan: planning.StagePlan) -> None:
        self._stage_plan = stage_plan
        self._programs = {}

    def of(self, driver: Driver, room: float) -> list[Captured]:
        """Of this replica's samples. With less `room` than 1 there are more of them."""
        samples = driver.samples
        peers = driver.peers
        stage_plan = self._stage_plan
        drawn = int(torch.randint(2**62, (), device="cpu"))
        mine = [fingerprint(self._context.group, driver.batch), self._context.limit.samples(driver.batch), drawn]
        marks, limits, seeds = zip(*peers.exchange("the start of the passes", mine), strict=True)
        require_same_batch(peers, marks, "to the pipeline")
        count = stage_plan.stages.microbatches
        if count > 1 and not self._options.microbatches:  # They keep the size that fits, and is worth its overhead.
            count = max(round(count * len(samples) / stage_plan.chain.rows), 1)
        count = min(max(round(count / room**0.5), -(-len(samples) // min(limits))), len(samples))
        if driver.keeps_passes:
            count = min(count, 1)
        microbatches: list[Captured] = []
        for some, _, _ in driver.cut(count):
            if (
                microbatches
                and len(microbatches[-1].samples) == len(some)
                and not microbatches[-1].graph.of_these_samples
            ):
                microbatches.append(microbatches[-1]._replace(samples=some))
                continue
            self._met_single_value = False
            graph = capture(self._context.objective, driver.batch, some, seeds[0])
            self._check(graph, len(some) < driver.terms.samples)
            microbatches.append(Captured(some, graph, self._program(graph)))
        return microbatches

    def _batch_norm(self, x: Tensor, mean: Tensor | None, variance: Tensor | None, **settings: Any) -> Tensor:
        """A microbatch with one value a channel has no statistics of its own, so it takes the running ones."""
        if x.numel() != x.shape[1]:
            return F.batch_norm(x, mean, variance, **settings)
        self._met_single_value = True
        sharing("BatchNorm")  # The graph then says that it takes statistics, as those of more samples do.
        if mean is None or variance is None:
            return unchecked_batch_norm(x, None, None, **settings)
        settings["training"] = False
        # Copies, since other microbatches change them before this one's backward.
        return F.batch_norm(x, mean.clone(), variance.clone(), **settings)

    def _check(self, graph: Graph, in_parts: bool) -> None:
        if self._met_single_value and not in_parts:
            refuse_single_value("a BatchNorm")
        if graph.couples_samples and in_parts:
            raise Replan(ALL_ROWS)
        if in_parts and self.is_unasked and not self._context.splits_always and planning.takes_statistics(graph):
            raise Replan(UnsafeSplit(Level.WHOLE, "BatchNorm or a router takes statistics of the whole batch"))
        if in_parts and (name := next((n for n, norm in self._cumulative.items() if norm.training), None)):
            raise Error(
                f"The BatchNorm {name} has momentum=None, which a pipeline can follow only with the batch in one "
                "pass. Give it a momentum, or use microbatches=1, or the layout data or sharded."
            )

    def _program(self, graph: Graph) -> StagedGraph:
        program = self._programs.pop(graph.key, None)
        if program is None:
            stage_plan = self._stage_plan
            types = {member.device.partition(":")[0] for member in self._replica.members}
            widens = len(types) > 1 and self._context.objective.autocast_dtype is not None
            program = StagedGraph(
                graph, stage_plan.of_parameter, stage_plan.stages, self._recomputing, self._replica.device, widens
            )
        self._programs[graph.key] = program
        if len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program


_LEAST_ROOM = 2**-8  # After running out of memory this often, a stage holds a single microbatch for sure.


class PipelineLayout(Layout):
    samples_by_replica = captures = True
    data_parallel = False

    def __init__(self, options: Pipeline, context: Context) -> None:
        model = context.objective.model
        planning.read_cuts(options, model, len(planning.read_order(options, context)))
        context.sharded_state.require_cut("tensors", options.name)
        move_buffers(model, context.group.device)
        context.objective.contexts.append(GlobalBalanceLoss(model))
        self._options = options
        self._context = context
        self._replica = context.replica
        slots = {slot.name: slot for slot in buffer_slots(model)}
        self._recomputing = Recomputing(options.activations, repeated_blocks(model), slots)
        self._channels = Channels(self._replica)
        self._stage_plan: planning.StagePlan | None = None
        self._is_final = False
        self._microbatches = Microbatches(options, context, self._recomputing)
        self._room = 1.0
        is_one_pass = options.microbatches == 1 and self._replica.size == context.group.size
        self.splits_statistics = self._microbatches.is_unasked and not is_one_pass and context.group.size > 1

    def prepare(self, driver: Driver) -> DryRun:
        group = self._context.group
        batch = driver.batch
        require_same_batch(group, group.exchange("the first batch", fingerprint(group, batch)), "at the first step")
        if not self._is_final:
            self._plan(driver)
            self._is_final = True
        samples = batch.first(2)
        return DryRun(profile_of(capture(self._context.objective, batch, samples, 0), batch, samples))

    def run(self, driver: Driver) -> StepStats:
        if needs_one_caller(driver):
            return predict_remotely(self._context, driver)
        if driver.backprop:
            return self._train(driver, driver.backprop)
        if self._stage_plan is None:
            with torch.enable_grad(), driver.terms.used_for("dry run"):
                self._plan(driver)
        self._infer(driver, self._microbatches.of(driver, self._room))
        return driver.stats()

    def recover(self, causes: set[Cause]) -> None:
        if not causes.isdisjoint([OutOfMemory("training"), OutOfMemory("evaluation")]):
            self._room /= 2

    def rebalance(self, rank_stats: Sequence[StepStats]) -> dict[str, float]:
        context = self._context
        size = self._replica.size
        if context.shares or size == 1 or not context.may_move or len(rank_stats) < context.group.size:
            return {}
        replicas = [rank_stats[first : first + size] for first in range(0, len(rank_stats), size)]
        busiest = max(replicas, key=lambda ranks: max(stats.busy_seconds for stats in ranks))
        if busiest[0].loads["count"] and self._planned().follow([t.busy_seconds for t in busiest], **busiest[0].loads):
            self._adopt(self._planned())
        return {}

    def view(self) -> LayoutView:
        stage_plan = self._stage_plan
        if stage_plan is None:
            return LayoutView()
        if self._context.shares:  # Nothing was measured.
            return LayoutView(stage_plan.text, stage_plan.work_shares)
        seconds = stage_plan.seconds if self._replica.size > 1 else None
        return LayoutView(stage_plan.text, stage_plan.work_shares, seconds, planning.decided_options(stage_plan.stages))

    def state_dict(self) -> dict[str, Any]:
        return (
            dataclasses.asdict(self._stage_plan) | {"room": self._room} if self._stage_plan and self._is_final else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._room = state.pop("room")
        self._is_final = True
        self._adopt(planning.StagePlan.from_json(state))

    @property
    def _works(self) -> bool:
        return self._replica.rank in self._planned().stages.order

    def _planned(self) -> planning.StagePlan:
        assert self._stage_plan is not None
        return self._stage_plan

    def _plan(self, driver: Driver) -> None:
        self._adopt(
            planning.plan_stages(self._options, self._context, self._recomputing, driver.batch, max(driver.split))
        )

    def _adopt(self, stage_plan: planning.StagePlan) -> None:
        sharded_state = self._context.sharded_state
        ranks = stage_plan.rank_of_levels(stage_plan.stages)
        sharded_state.place(
            {n: {whole_box(p.shape): (ranks[stage_plan.of_parameter[n]],)} for n, p in sharded_state.parameters.items()}
        )
        self._stage_plan = stage_plan
        self._microbatches.adopt(stage_plan)
        self._tied = TiedWeights(self._replica, sharded_state, self._channels)
        self._schedule: Callable[[int, float, float], Schedule]
        self._schedule = functools.cache(functools.partial(schedule_for, stage_plan.chain, stage_plan.stages))

    def _train(self, driver: Driver, backprop: Backprop) -> StepStats:
        stage_plan = self._planned()
        microbatches = self._microbatches.of(driver, self._room)
        count = len(microbatches)
        size = len(driver.samples) * self._context.limit.growth(driver.batch) / stage_plan.chain.rows
        schedule = self._schedule(count, float(f"{size:.2g}"), self._room) if microbatches else None
        order = schedule.orders[stage_plan.stages.order.index(self._replica.rank)] if schedule and self._works else ()
        self._run(driver, microbatches, order, bool(schedule and schedule.joined), backprop.factor)
        if driver.peers.size > 1:
            fraction = len(driver.samples) / driver.batch.samples if driver.peers.size > self._replica.size else 1
            changed = {name for microbatch in microbatches for name in microbatch.program.changed_buffers}
            backprop.buffers.collect_statistics(changed, fraction)
        return dataclasses.replace(driver.stats(), loads={"count": count, "size": size})

    def _infer(self, driver: Driver, microbatches: list[Captured]) -> None:
        chunks = [chunk for chunk, rank in enumerate(self._planned().stages.ranks) if rank == self._replica.rank]
        order = [Action("F", chunk, microbatch) for chunk in chunks for microbatch in range(len(microbatches))]
        self._run(driver, microbatches, order, False, 1)

    def _run(
        self, driver: Driver, microbatches: list[Captured], order: Sequence[Action], joined: bool, factor: float
    ) -> None:
        ranks = self._planned().stages.ranks
        channels = [*channels_between(ranks), *self._tied.find(microbatches, ranks)]
        mine = [[microbatch.program.signature for microbatch in microbatches], self._tied.stamps()]
        signatures, stamps = zip(*self._replica.exchange("the programs", mine), strict=True)
        if astray := [rank for rank, theirs in enumerate(signatures) if theirs != signatures[0]]:
            raise NoGraph(
                f"The loss does something else on rank {self._replica.name(astray[0])} than on rank "
                f"{self._replica.name(0)}, so the stages don't fit together. Give all ranks the same Python values "
                "and modes, and freeze the same parameters on all, or use the layout data."
            )
        self._channels.begin(channels)
        run = ScheduleRunner(self._replica, self._channels, self._tied, driver, microbatches, ranks)
        with retry_if_full(self._require_room, driver.phase):
            self._tied.lend(ChainMap(*stamps))
            run(order, joined, factor)

    def _require_room(self, error: BaseException) -> None:
        if self._room < _LEAST_ROOM:
            raise Error(
                f"Not even one microbatch fits beside this stage's weights ({error}). Use activations=recompute, "
                "shorter rows, or a lower memory for this rank, which gives it fewer layers."
            ) from error

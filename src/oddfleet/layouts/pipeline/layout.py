"""The `pipeline` layout: it plans the stages, cuts each batch into microbatches, and runs this rank's passes."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.transfer import Channels
from oddfleet.config.errors import Cause, Error, NoGraph, OutOfMemory, PeerError, Replan, UnsafeSplit
from oddfleet.config.options import Pipeline
from oddfleet.config.profile import DryRun
from oddfleet.data.coupling import sharing
from oddfleet.data.fingerprint import fingerprint, require_same_batch
from oddfleet.data.limit import retry_if_full
from oddfleet.data.splitting import Level
from oddfleet.data.stats import StepStats
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.base import Layout, LayoutView
from oddfleet.layouts.data.batch_norm import InPlaceOfBatchNorm, refuse_single_value, unchecked_batch_norm
from oddfleet.layouts.driver import ALL_ROWS, Backprop, Context, Driver
from oddfleet.layouts.pipeline import planning
from oddfleet.layouts.pipeline.captured import CapturedStages
from oddfleet.layouts.pipeline.eager import EagerStages
from oddfleet.layouts.pipeline.runtime import ScheduleRunner, Staged, TiedWeights, channels_between
from oddfleet.layouts.pipeline.schedule import Action, Schedule
from oddfleet.layouts.pipeline.stages import schedule_for
from oddfleet.layouts.remote import needs_one_caller, predict_remotely
from oddfleet.nn.routing import GlobalBalanceLoss
from oddfleet.state.buffers import move_buffers
from oddfleet.state.shard import whole_box
from oddfleet.torch_compat import BatchNorm


class _Statistics:
    """Refusing microbatches that would change what BatchNorm, a router or `all_rows` sees."""

    def __init__(self, options: Pipeline, context: Context) -> None:
        self._context = context
        norms = {name: m for name, m in context.objective.model.named_modules() if isinstance(m, BatchNorm)}
        self._cumulative = {name: m for name, m in norms.items() if m.momentum is None and m.track_running_stats}
        self._met_single_value = False
        self._samples = 0
        sizes = context.group.exchange("the sizes of microbatches", context.limit.microbatch_size)
        self.is_unasked = (options.microbatches or 1) == 1 and not any(sizes)
        """Whether it is oddfleet's own choice that there are several microbatches."""
        if norms:
            context.objective.contexts.append(lambda: InPlaceOfBatchNorm(self._batch_norm))

    def begin(self, samples: int) -> None:
        """A batch of so many."""
        self._samples = samples
        self._met_single_value = False

    def check(self, samples: range, couples_samples: bool, takes_statistics: bool) -> None:
        in_parts = len(samples) < self._samples
        if self._met_single_value and not in_parts:
            refuse_single_value("a BatchNorm")
        if couples_samples and in_parts:
            raise Replan(ALL_ROWS)
        if in_parts and self.is_unasked and not self._context.splits_always and takes_statistics:
            raise Replan(UnsafeSplit(Level.WHOLE, "BatchNorm or a router takes statistics of the whole batch"))
        if in_parts and (name := next((n for n, norm in self._cumulative.items() if norm.training), None)):
            raise Error(
                f"The BatchNorm {name} has momentum=None, which a pipeline can follow only with the batch in one "
                "pass. Give it a momentum, or use microbatches=1, or the layout data or sharded."
            )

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
        self._channels = Channels(self._replica)
        self._statistics = _Statistics(options, context)
        self._captured = CapturedStages(options, context, self._statistics.check)
        self._eager = EagerStages(options, context, self._statistics.check, self._channels.advance)
        self._stage_plan: planning.StagePlan | None = None
        self._is_final = False
        self._room = 1.0
        is_one_pass = options.microbatches == 1 and self._replica.size == context.group.size
        self.splits_statistics = self._statistics.is_unasked and not is_one_pass and context.group.size > 1

    def prepare(self, driver: Driver) -> DryRun:
        group = self._context.group
        batch = driver.batch
        require_same_batch(group, group.exchange("the first batch", fingerprint(group, batch)), "at the first step")
        if not self._is_final:
            self._plan(driver)
            self._is_final = True
        return DryRun(self._kind.profile(driver))

    def run(self, driver: Driver) -> StepStats:
        if needs_one_caller(driver):
            return predict_remotely(self._context, driver)
        if driver.backprop:
            return self._train(driver, driver.backprop)
        if self._stage_plan is None:
            with torch.enable_grad(), driver.terms.used_for("dry run"):
                self._plan(driver)
        self._infer(driver, self._microbatches(driver))
        return driver.stats()

    def recover(self, causes: set[Cause]) -> None:
        if not causes.isdisjoint([OutOfMemory("training"), OutOfMemory("evaluation")]):
            self._room /= 2
        self._eager.recover(causes)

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
        return LayoutView(stage_plan.text, stage_plan.work_shares, seconds, stage_plan.decided_options())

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

    @property
    def _kind(self) -> planning.StageKind:
        return self._eager if self._planned().is_eager else self._captured

    def _planned(self) -> planning.StagePlan:
        assert self._stage_plan is not None
        return self._stage_plan

    def _plan(self, driver: Driver) -> None:
        """With the faster kind of stages. Where nothing is timed, those without a graph are only the second choice."""
        context = self._context
        is_timed = not context.shares and self._replica.size > 1
        kinds: dict[Any, planning.StageKind] = {"captured": self._captured, "eager": self._eager}
        if self._options.stages != "auto":
            kinds = {self._options.stages: kinds[self._options.stages]}
        plans: list[tuple[planning.StagePlan, float]] = []
        refusals: list[Error] = []
        for name, kind in kinds.items():
            if plans and not (is_timed and repeated_blocks(context.objective.model)):
                break
            options = dataclasses.replace(self._options, stages=name)
            try:
                plans.append(planning.plan_stages(options, context, kind, driver))
            except PeerError:
                raise
            except Error as error:  # The ranks have raised it together.
                refusals.append(error)
        if not plans and all(isinstance(error, NoGraph) for error in refusals):
            raise NoGraph("\n".join(map(str, refusals))) from refusals[0]
        if not plans:
            raise next(error for error in refusals if not isinstance(error, NoGraph))
        self._adopt(min(plans, key=lambda each: each[1])[0])

    def _adopt(self, stage_plan: planning.StagePlan) -> None:
        sharded_state = self._context.sharded_state
        ranks = stage_plan.rank_of_levels(stage_plan.stages)
        sharded_state.place(
            {n: {whole_box(p.shape): (ranks[stage_plan.of_parameter[n]],)} for n, p in sharded_state.parameters.items()}
        )
        self._stage_plan = stage_plan
        self.runs_parts = stage_plan.is_eager
        self._kind.adopt(stage_plan.of_parameter, stage_plan.stages)
        self._tied = TiedWeights(self._replica, sharded_state, self._channels)
        self._schedule: Callable[[int, float, float], Schedule]
        self._schedule = functools.cache(functools.partial(schedule_for, stage_plan.chain, stage_plan.stages))

    def _microbatches(self, driver: Driver) -> Sequence[Staged]:
        """Of this replica's samples. After running out of memory there are more of them."""
        samples = driver.samples
        peers = driver.peers
        stage_plan = self._planned()
        drawn = int(torch.randint(2**62, (), device="cpu"))
        mine = [fingerprint(self._context.group, driver.batch), self._context.limit.samples(driver.batch), drawn]
        marks, limits, seeds = zip(*peers.exchange("the start of the passes", mine), strict=True)
        require_same_batch(peers, marks, "to the pipeline")
        count = stage_plan.stages.microbatches
        if count > 1 and not self._options.microbatches:  # They keep the size that fits, and is worth its overhead.
            count = max(round(count * len(samples) / stage_plan.chain.rows), 1)
        count = min(max(round(count / self._room**0.5), -(-len(samples) // min(limits))), len(samples))
        if driver.keeps_passes:
            count = min(count, 1)
        self._statistics.begin(driver.terms.samples)
        return self._kind.microbatches(driver, [each.samples for each in driver.cut(count)], seeds[0])

    def _train(self, driver: Driver, backprop: Backprop) -> StepStats:
        stage_plan = self._planned()
        microbatches = self._microbatches(driver)
        count = len(microbatches)
        size = (
            len(driver.samples)
            * self._context.limit.growth(driver.batch)
            * driver.relative_size
            / stage_plan.chain.rows
        )
        schedule = self._schedule(count, float(f"{size:.2g}"), self._room) if microbatches else None
        order = schedule.orders[stage_plan.stages.order.index(self._replica.rank)] if schedule and self._works else ()
        self._run(driver, microbatches, order, bool(schedule and schedule.joined), backprop.factor)
        if driver.peers.size > 1:
            fraction = len(driver.samples) / driver.batch.samples if driver.peers.size > self._replica.size else 1
            changed = {name for microbatch in microbatches for name in microbatch.changed_buffers}
            backprop.buffers.collect_statistics(changed, fraction)
        return dataclasses.replace(driver.stats(), loads={"count": count, "size": size})

    def _infer(self, driver: Driver, microbatches: Sequence[Staged]) -> None:
        chunks = [chunk for chunk, rank in enumerate(self._planned().stages.ranks) if rank == self._replica.rank]
        order = [Action("F", chunk, microbatch) for chunk in chunks for microbatch in range(len(microbatches))]
        self._run(driver, microbatches, order, False, 1)

    def _run(
        self, driver: Driver, microbatches: Sequence[Staged], order: Sequence[Action], joined: bool, factor: float
    ) -> None:
        ranks = self._planned().stages.ranks
        channels = [*channels_between(ranks, announced=self._planned().is_eager), *self._tied.find(microbatches, ranks)]
        mine = [[microbatch.signature for microbatch in microbatches], self._tied.stamps()]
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
            with self._kind.running(self._tied):
                run(order, joined, factor)
            self._tied.settle()
            self._channels.finish()

    def _require_room(self, error: BaseException) -> None:
        if self._room < _LEAST_ROOM:
            raise Error(
                f"Not even one microbatch fits beside this stage's weights ({error}). Use activations=recompute, "
                "shorter rows, or a lower memory for this rank, which gives it fewer layers."
            ) from error

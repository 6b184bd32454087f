"""The `pipeline` layout: it plans the stages, cuts each batch into microbatches, and runs this rank's passes."""

import dataclasses
import functools
import statistics
import zlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.group import Posted
from oddfleet.comm.transfer import Channels
from oddfleet.config.errors import Cause, Error, NoGraph, OutOfMemory, PeerError, Replan, StaleGraph, UnsafeSplit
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
from oddfleet.layouts.pipeline.cost import is_timed
from oddfleet.layouts.pipeline.eager import EagerStages
from oddfleet.layouts.pipeline.quantization import GRADIENT_BITS, Quantizer
from oddfleet.layouts.pipeline.runtime import Routes, ScheduleRunner, Staged, TiedWeights, channels_between
from oddfleet.layouts.pipeline.schedule import Action
from oddfleet.layouts.pipeline.stages import Timetable, timetable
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
        self.is_unasked = (planning.given_microbatches(options) or 1) == 1 and not any(sizes)
        """Whether it is oddfleet's own choice that there are several microbatches."""
        self.most_samples: int | None = min(filter(None, sizes), default=None)
        """The least `microbatch_size` of any rank."""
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
        self._shapes = planning.read_shapes(options, model, context.group.size, context.shares)
        self._own = next(n for n, shape in enumerate(self._shapes) if context.group.rank in sum(shape.replicas, ()))
        self.holders = {} if options.are_unlike or options.has_groups else None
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
        self._plans: list[planning.StagePlan] = []
        """One for each shape."""
        self._agreed: object = None
        """The signature of the latest batch that was trained on."""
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
        stage_plan = self._planned()
        pace = stage_plan.seconds and stage_plan.seconds / stage_plan.chain.rows
        return DryRun(
            self._kind.profile(driver), pace if self._options.are_unlike and is_timed(self._context) else None
        )

    def run(self, driver: Driver) -> StepStats:
        if needs_one_caller(driver):
            return predict_remotely(self._context, driver)
        if driver.backprop:
            return self._train(driver, driver.backprop)
        if not self._plans:
            with torch.enable_grad(), driver.terms.used_for("dry run"):
                self._plan(driver)
        self._infer(driver, self._microbatches(driver))
        return driver.stats()

    def recover(self, causes: set[Cause]) -> None:
        if not causes.isdisjoint([OutOfMemory("training"), OutOfMemory("evaluation")]):
            self._room /= 2
        if StaleGraph() in causes:
            self._captured.speculation.back_off()
        self._eager.recover(causes)

    def rebalance(self, rank_stats: Sequence[StepStats]) -> dict[str, float]:
        context = self._context
        if not is_timed(context) or not context.may_move or len(rank_stats) < context.group.size:
            return {}
        has_changed = False
        for shape, stage_plan in zip(self._shapes, self._plans, strict=True):
            replicas = [[rank_stats[rank] for rank in ranks] for ranks in shape.replicas]
            busiest = max(replicas, key=lambda ranks: max(stats.busy_seconds for stats in ranks))
            if busiest[0].loads["count"]:
                has_changed |= stage_plan.follow([stats.busy_seconds for stats in busiest], **busiest[0].loads)
        if has_changed:
            self._adopt(self._plans)
        return {}

    def view(self) -> LayoutView:
        plans = self._plans
        if not plans:
            return LayoutView()
        work_shares = [share for stage_plan in plans for share in stage_plan.work_shares]
        if self._context.shares:  # Nothing was measured.
            return LayoutView(self._text, work_shares)
        seconds = None
        if is_timed(self._context) and all(stage_plan.seconds for stage_plan in plans):
            seconds = statistics.harmonic_mean([stage_plan.seconds or 0 for stage_plan in plans])
        return LayoutView(self._text, work_shares, seconds, planning.decided_options(plans, self._shapes))

    def state_dict(self) -> dict[str, Any]:
        if not (self._plans and self._is_final):
            return {}
        first, *others = map(dataclasses.asdict, self._plans)
        return first | {"room": self._room} | ({"other_replicas": others} if others else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._room = state["room"]
        self._is_final = True
        self._adopt([planning.StagePlan.from_json(each) for each in (state, *state.get("other_replicas", ()))])

    @property
    def _kind(self) -> planning.StageKind:
        return self._eager if self._planned().is_eager else self._captured

    def _planned(self) -> planning.StagePlan:
        """For this rank's replica."""
        return self._plans[self._own]

    def _plan(self, driver: Driver) -> None:
        """With the faster kind of stages. Where nothing is timed, those without a graph are only the second choice."""
        context = self._context
        kinds: dict[Any, planning.StageKind] = {"captured": self._captured, "eager": self._eager}
        if self._options.stages != "auto":
            kinds = {self._options.stages: kinds[self._options.stages]}
        plans: list[planning.StagePlan] = []
        refusals: list[Error] = []
        for name, kind in kinds.items():
            model = context.objective.model
            if plans and not (is_timed(context) and repeated_blocks(model) and self._prefers_no_graph(plans)):
                break
            options = dataclasses.replace(self._options, stages=name)
            try:
                plans = planning.plan_stages(options, context, self._shapes, kind, driver)
            except PeerError:
                raise
            except Error as error:  # The ranks have raised it together.
                refusals.append(error)
        if not plans and all(isinstance(error, NoGraph) for error in refusals):
            raise NoGraph("\n".join(map(str, refusals))) from refusals[0]
        if not plans:
            raise next(error for error in refusals if not isinstance(error, NoGraph))
        self._adopt(plans)

    def _prefers_no_graph(self, plans: Sequence[planning.StagePlan]) -> bool:
        context = self._context
        mine = context.group.rank == 0 and planning.is_faster_without_a_graph(plans, context.objective.model)
        return bool(context.group.exchange("the kind of stages", mine)[0])

    def _adopt(self, plans: list[planning.StagePlan]) -> None:
        sharded_state = self._context.sharded_state
        placements = []
        holders: defaultdict[str, tuple[int, ...]] = defaultdict(tuple)
        for shape, stage_plan in zip(self._shapes, plans, strict=True):
            groups = [stage_plan.stages.members(first) for first in stage_plan.rank_of_levels(stage_plan.stages)]
            places = {name: groups[stage_plan.of_parameter[name]] for name in sharded_state.parameters}
            for ranks in shape.replicas:
                placements.append({n: {whole_box(p.shape): places[n]} for n, p in sharded_state.parameters.items()})
                for name, group in places.items():
                    holders[name] += tuple(ranks[place] for place in group)
        sharded_state.place(placements)
        self.holders = None if self.holders is None else dict(holders)
        self._plans = plans
        self._text = planning.described(plans, self._shapes)
        self._agreed = None
        stage_plan = self._planned()
        self.runs_parts = stage_plan.is_eager
        self._kind.adopt(stage_plan.of_parameter, stage_plan.stages)
        self._tied = TiedWeights(self._replica, sharded_state, self._channels)
        self._timetable: Callable[[int, float, float], Timetable]
        self._timetable = functools.cache(functools.partial(timetable, stage_plan.chain, stage_plan.stages))

    def _microbatches(self, driver: Driver) -> Sequence[Staged]:
        """Of this replica's samples. After running out of memory there are more of them."""
        samples = driver.samples
        stage_plan = self._planned()
        seed = driver.terms.seed
        if seed is None:
            seed = driver.peers.exchange("the start of the passes", int(torch.randint(2**62, (), device="cpu")))[0]
        most_samples = 1 if driver.batch.holds_microbatches else self._statistics.most_samples or driver.batch.samples
        count = stage_plan.stages.microbatches
        if count > 1 and not planning.given_microbatches(self._options):
            # They keep the size that fits, and is worth its overhead.
            count = max(round(count * len(samples) / stage_plan.chain.rows), 1)
        count = min(max(round(count / self._room**0.5), -(-len(samples) // most_samples)), len(samples))
        if driver.keeps_passes:
            count = min(count, 1)
        self._statistics.begin(driver.terms.samples)
        return self._kind.microbatches(driver, [each.samples for each in driver.cut(count)], seed)

    def _train(self, driver: Driver, backprop: Backprop) -> StepStats:
        stage_plan = self._planned()
        growth = self._context.limit.growth(driver.batch) * driver.relative_size
        size = len(driver.samples) * growth / stage_plan.chain.rows
        with self._captured.speculation.verifying():  # Which captures while a GPU runs the last passes.
            microbatches = self._microbatches(driver)
            count = len(microbatches)
            table = self._timetable(count, float(f"{size:.2g}"), self._room) if microbatches else None
            order = table.order_of(self._replica.rank) if table else []
            self._run(driver, microbatches, table.routes if table else {}, order, bool(table and table.joined))
        if driver.peers.size > 1:
            own = {action.microbatch for action in order}
            all_samples = driver.batch.samples if driver.peers.size > self._replica.size else len(driver.samples)
            fraction = sum(len(microbatches[number].samples) for number in own) / (all_samples or 1)
            changed = {name for microbatch in microbatches for name in microbatch.changed_buffers}
            backprop.buffers.collect_statistics(changed, fraction)
        loads = {"count": count, "size": size}
        return dataclasses.replace(driver.stats(), loads=loads, bubble_seconds=stage_plan.bubble_seconds * growth)

    def _infer(self, driver: Driver, microbatches: Sequence[Staged]) -> None:
        routes = self._timetable(len(microbatches), 1, 1).routes if microbatches else {}
        order = [Action("F", *key) for key, rank in sorted(routes.items()) if rank == self._replica.rank]
        self._run(driver, microbatches, routes, order, False)

    def _run(
        self, driver: Driver, microbatches: Sequence[Staged], routes: Routes, order: Sequence[Action], joined: bool
    ) -> None:
        """A rank whose passes are those of the last step starts at once, which saves a round trip.

        Any other first hears whether all agree. So no message meets a receive of another size.
        """
        replica = self._replica
        channels = [
            *channels_between(routes, announced=self._planned().is_eager),
            *self._tied.find(microbatches, routes),
        ]
        tied = self._tied.outline()
        signature = zlib.crc32(repr([[each.signature for each in microbatches], sorted(routes.items()), tied]).encode())
        known = signature, driver.batch.shapes, replica.failures
        mine = [
            fingerprint(self._context.group, driver.batch),
            signature,
            self._tied.stamps(),
            self._captured.speculation.has_assumed,
        ]
        posted = replica.post("the programs", mine, b"")
        # A frozen tied weight is sent only if it has changed, so such a step can't begin before the stamps are known.
        is_known = driver.backprop and known == self._agreed and all(names == trained for _, names, trained in tied)
        stamps = {} if is_known else self._agree(posted)
        self._channels.begin(channels)
        quantizers = self._quantizers() if driver.backprop else {}
        run = ScheduleRunner(
            replica,
            self._channels,
            self._tied,
            driver,
            microbatches,
            routes,
            fills_gaps=self._options.schedule == "auto" and not self._context.shares,
            quantizers=quantizers,
        )
        with retry_if_full(self._require_room, driver.phase):
            self._tied.lend(stamps)
            with self._kind.running(self._tied):
                run(order, joined, driver.backprop.factor if driver.backprop else 1)
            self._tied.settle()
            self._channels.finish()
        for quantizer in set(quantizers.values()):
            quantizer.refuse_masks()
        if is_known:
            self._agree(posted)
        if driver.backprop:
            self._agreed = known

    def _quantizers(self) -> dict[tuple[str, int], Quantizer]:
        bits = self._options.bits
        if not bits:
            return {}
        factors = self._planned().chain.compression[self._replica.rank]
        by_kind = {"F": Quantizer(bits), "B": Quantizer(GRADIENT_BITS, is_forward=False)}
        return {(kind, rank): by_kind[kind] for kind in by_kind for rank, factor in enumerate(factors) if factor != 1}

    def _agree(self, posted: Posted) -> Mapping[str, Any]:
        """Returns the stamps of all tied weights."""
        replica = self._replica
        reports = [message.head["value"] for message in replica.collect(posted)]
        marks, signatures, stamps, have_assumed = zip(*reports, strict=True)
        require_same_batch(replica, marks, "to the pipeline")
        astray = [rank for rank, theirs in enumerate(signatures) if theirs != signatures[0]]
        if astray and any(have_assumed):
            raise Replan(StaleGraph())
        if astray:
            raise NoGraph(
                f"The loss does something else on rank {replica.name(astray[0])} than on rank {replica.name(0)}, so "
                "the stages don't fit together. Give all ranks the same Python values and modes, and freeze the same "
                "parameters on all, or use the layout data."
            )
        return ChainMap(*stamps)

    def _require_room(self, error: BaseException) -> None:
        if self._room < _LEAST_ROOM:
            raise Error(
                f"Not even one microbatch fits beside this stage's weights ({error}). Use activations=recompute, "
                "shorter rows, or a lower memory for this rank, which gives it fewer layers."
            ) from error

"""Planning a pipeline: from the user's options and the first batch, from shapes alone, and again as speeds change."""

import bisect
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy
from torch import nn

from oddfleet.config.errors import Error
from oddfleet.config.options import Activations, Pipeline
from oddfleet.config.shares import normalise
from oddfleet.config.units import format_bytes, format_names, format_table
from oddfleet.data.batch import Batch
from oddfleet.graph.capture import capture
from oddfleet.graph.ir import Graph
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.cost_model import Estimate, Estimator, Situation, Subject, no_room
from oddfleet.layouts.driver import Context
from oddfleet.layouts.pipeline.cost import LevelCosts, Trial, counted, crossing_bytes, make_chain
from oddfleet.layouts.pipeline.program import Recomputing
from oddfleet.layouts.pipeline.schedule import chunk_devices
from oddfleet.layouts.pipeline.split_points import Flow, SplitPoints, rank_parameters
from oddfleet.layouts.pipeline.stages import (
    Chain,
    Stages,
    busy_seconds,
    choose_stages,
    likely_seconds,
    microbatch_counts,
    peak_bytes,
    step_seconds,
)
from oddfleet.layouts.rebalancing import PaceWindow, pays_off

# What the user asked of a pipeline, checked against the fleet and the model.


def read_order(options: Pipeline, context: Context) -> tuple[int, ...]:
    """The ranks of a replica that get a stage."""
    places = context.by_place(context.shares or [1] * context.group.size)
    working = tuple(place for place, shares in enumerate(places) if any(shares))
    if not options.order:
        return working
    order = tuple(int(word) if word.strip().isdecimal() else -1 for word in options.order.split("/"))
    if sorted(order) != list(working):
        raise Error(
            f"The option order is '{options.order}'. List each rank of a replica that has a share once, from the first "
            f"stage on, as in order={'/'.join(map(str, reversed(working)))}."
        )
    return order


def decided_options(stages: Stages) -> dict[str, Any]:
    """With these and each rank's share of the work, a pipeline that measures nothing comes out alike."""
    order = "" if list(stages.order) == sorted(stages.order) else "/".join(map(str, stages.order))
    return {"microbatches": stages.microbatches, "order": order}


def read_cuts(options: Pipeline, model: nn.Module, stages: int) -> list[str]:
    names = [name.strip() for name in options.cuts.split("/")] if options.cuts else []
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in modules:
            near = [other for other in modules if other.endswith(f".{name}")]
            near = near or [other for other in modules if other.count(".") == name.count(".")] or modules
            raise Error(
                f"The option cuts names '{name}', which is no module of the model. It has {format_names(near, 8)}. "
                "Name one of those, or leave cuts out to have them chosen."
            )
    if names and len(names) != (needed := len(chunk_devices(options.schedule, stages)) - 1):
        raise Error(
            f"The option cuts names {len(names)} modules, and {options.schedule} on {stages} ranks needs {needed}. "
            "Name the module at which each chunk but the first begins, or leave cuts out to have them chosen."
        )
    return names


def levels_of_cuts(names: list[str], levels: SplitPoints, of_parameter: Mapping[str, int]) -> tuple[int, ...]:
    """A module without parameters begins its stage at the next that has some."""
    cuts = []
    for name in names:
        nodes = levels.flow.bound
        first = next((n for n, node in enumerate(nodes) if f"{node.module}.".startswith(f"{name}.")), len(nodes))
        own = [level for parameter, level in of_parameter.items() if parameter.startswith(f"{name}.")]
        later = (of_parameter[parameter] for node in nodes[first:] for parameter in levels.flow.parameters[node])
        cuts.append(min(own) if own else next(later, 0))
    for name, (before, cut) in zip(names, itertools.pairwise([0, *cuts]), strict=True):
        if cut <= before:
            raise Error(
                f"The cut at {name} leaves a stage with no parameters of its own. Name modules in the order in which "
                "they run, with a layer between any two, or leave cuts out to have them chosen."
            )
    return tuple(cuts)


def check_stage_count(levels: SplitPoints, stages: int) -> None:
    most = 1 + sum(map(levels.can_cut_after, range(levels.count - 1)))
    if most < stages:
        raise Error(
            f"This model can be cut into {most} stage{'s' * (most > 1)} at most, since each needs parameters of its "
            f"own, and there are {stages} ranks for it. Use the layout data or sharded, the option replicas, or "
            "shares of 0 for some ranks."
        )


_SETTLING_STEPS = 4  # The first is slow for reasons of its own.
_WINDOW_STEPS = 6
_DRIFT = 1.1
_GAIN_A_MOVE, _PAYBACK_STEPS = 0.04, 50


@dataclasses.dataclass
class StagePlan:
    """A pipeline's plan: made from the first batch, and made again when the devices' speeds turn out otherwise."""

    of_parameter: dict[str, int]
    """Each one's level."""
    chain: Chain
    stages: Stages
    microbatch_counts: list[int]
    """Those that may be chosen."""
    any_order: bool
    any_cuts: bool

    def __post_init__(self) -> None:
        self._slowness = PaceWindow(_WINDOW_STEPS)
        self._steps = 0
        self._describe()

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        stages: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in state["stages"].items()}
        chain = Chain(**state["chain"])
        counts = state["microbatch_counts"]
        return cls(state["of_parameter"], chain, Stages(**stages), counts, state["any_order"], state["any_cuts"])

    def rank_of_levels(self, stages: Stages) -> list[int]:
        count = len(self.chain.stored_bytes)
        return [rank for rank, some in zip(stages.ranks, stages.levels(count), strict=True) for _ in range(count)[some]]

    def follow(self, seconds: Sequence[float], count: int, size: float) -> bool:
        """Take in each rank's busy seconds in a step of `count` microbatches. Returns whether the stages changed."""
        expected = busy_seconds(self.chain, self.stages, count, size)
        self._steps = self._steps + 1
        if self._steps == 1:
            return False
        self._slowness.add([took / expected[rank] if expected.get(rank) else 1 for rank, took in enumerate(seconds)])
        settles = self._steps == _SETTLING_STEPS
        if not settles and not (self._slowness.is_full and self._slowness.has_drifted(self.stages.order, _DRIFT)):
            return False
        if settles:  # The timing before the first step is one more opinion on how the ranks compare.
            mean = statistics.fmean(each or 1 for each in self._slowness.typical(statistics.fmean))
            self._slowness.add([mean] * len(seconds))
        self.chain = self.chain.scaled([each or 1 for each in self._slowness.typical()])
        self._slowness.clear()

        old = self.stages
        for any_order, any_cuts in dict.fromkeys(
            [(False, False), (False, self.any_cuts), (self.any_order, self.any_cuts)]
        ):
            new, seconds_then = choose_stages(self.chain, self.stages, any_order, any_cuts, self.microbatch_counts)
            moving_seconds = self._moving_seconds(old, new)
            least_gain = _GAIN_A_MOVE if moving_seconds else 0
            if pays_off(
                likely_seconds(self.chain, self.stages), seconds_then, moving_seconds, _PAYBACK_STEPS, least_gain
            ):
                self.stages = new
        self._describe()
        return self.stages is not old

    def _moving_seconds(self, old: Stages, new: Stages) -> float:
        moves = zip(self.chain.stored_bytes, self.rank_of_levels(old), self.rank_of_levels(new), strict=True)
        return sum(size_bytes / self.chain.bytes_per_second[a][b] for size_bytes, a, b in moves if a != b)

    def _describe(self) -> None:
        chain = self.chain
        stages = self.stages
        count = len(self.chain.stored_bytes)
        seconds = step_seconds(chain, stages)
        self.seconds = seconds if seconds < math.inf else None
        work = [0.0] * len(chain.budgets)
        for level, rank in enumerate(self.rank_of_levels(stages)):
            work[rank] += sum(chain.seconds[stages.order[0]][level])
        self.work_shares = [part / sum(work) for part in work]

        firsts = {level: name.rpartition(".")[0] or name for name, level in reversed(self.of_parameter.items())}
        samples = [
            (
                number,
                rank,
                firsts.get(some.start, "the end"),
                format_bytes(sum(chain.stored_bytes[some])),
                format_bytes(chain.crossing_bytes[some.stop - 1] or 0) if number + 1 < len(stages.ranks) else "",
            )
            for number, (rank, some) in enumerate(zip(stages.ranks, stages.levels(count), strict=True))
        ]
        title = f"Schedule {stages.kind}, with {stages.microbatches} microbatch{'es' * (stages.microbatches > 1)}"
        self.text = f"{title}\n{format_table(('stage', 'rank', 'begins at', 'stores', 'sends on a step'), samples)}"


# Planning a pipeline from the first batch: capture, measure, and choose.

_FEWEST_SAMPLES_FOR_STATISTICS = 8
_MICROBATCHES_A_STAGE = 4  # Where nothing is measured.
_TRIALS = (16, 4)  # The parts of a replica's samples that are timed.
_MOST_TIMED_ELEMENTS = 50_000_000  # In a trial's largest tensor, so that it fits beside anything.


def plan_stages(options: Pipeline, context: Context, recomputing: Recomputing, batch: Batch, samples: int) -> StagePlan:
    """For replicas with `samples` samples of batches like this. All ranks get the same plan."""
    group = context.group
    order = read_order(options, context)
    names = read_cuts(options, context.objective.model, len(order))
    limit = min(group.exchange("the most rows in a pass", context.limit.samples(batch)))
    few, many = (len(batch.first(min(max(2, samples // parts), max(limit, 2)))) for parts in _TRIALS)
    flow = Flow(capture(context.objective, batch, batch.held[:few], 0))
    of_parameter = group.exchange("the levels", rank_parameters(flow, context.sharded_state.parameters))[0]
    trials = [Trial(SplitPoints(flow, of_parameter), batch, batch.held[:few])]
    largest = max((value.numel for node in flow.bound for value in node.outputs), default=1)
    many = min(many, few * _MOST_TIMED_ELEMENTS // max(largest, 1))
    if many > few and not context.shares and context.replica.size > 1:
        larger = Flow(capture(context.objective, batch, batch.held[:many], 0))
        trials.append(Trial(SplitPoints(larger, of_parameter), batch, batch.held[:many]))
    check_stage_count(trials[0].levels, len(order))
    cuts = levels_of_cuts(names, trials[0].levels, of_parameter)

    chain = make_chain(context, trials, samples, of_parameter, recomputing)
    counts = _counts(options, context, flow.graph, samples, -(-samples // limit), len(order))
    counts = group.exchange("the numbers of microbatches", [1] if batch.collation == "none" else counts)[0]
    wanted = Stages(options.schedule, order, cuts, warmup=options.warmup)
    any_order = not (options.order or context.shares or names)
    any_cuts = not names
    stages, _ = choose_stages(chain, wanted, any_order, any_cuts, counts)
    return StagePlan(of_parameter, chain, stages, counts, any_order, any_cuts)


def takes_statistics(graph: Graph) -> bool:
    """Whether a microbatch's samples affect each other, through BatchNorm or a balance loss."""
    norms = (node for node in graph.nodes if getattr(node.op, "__name__", "") == "batch_norm.default")
    return graph.shares_statistics or any(node.args[5] for node in norms)


def _counts(options: Pipeline, context: Context, graph: Graph, samples: int, fewest: int, stages: int) -> list[int]:
    if options.microbatches or graph.couples_samples:
        return [max(options.microbatches or 1, fewest)]
    most = samples // _FEWEST_SAMPLES_FOR_STATISTICS if takes_statistics(graph) else samples
    if context.shares and stages > 1:
        fewest = max(fewest, min(_MICROBATCHES_A_STAGE * stages, most))
    return microbatch_counts(fewest, most, stages)


_MOST_LEVELS = 200  # The search for cuts takes their square.


class PipelineEstimator(Estimator):
    """What a step takes: the layout's own choice of stages, on levels whose work is counted, not timed."""

    doubt = 0.04

    def __init__(self, subject: Subject) -> None:
        subject.require_cut("tensors")
        flow = Flow(subject.graph(subject.few))
        parameters = dict(subject.model.named_parameters())
        of_parameter = rank_parameters(flow, parameters)
        self._levels = levels = SplitPoints(flow, of_parameter)
        crossing = crossing_bytes(levels)
        # Where there are too many levels, the cuts that would send most are left out.
        possible = sorted((size, level + 1) for level, size in enumerate(crossing[:-1]) if size is not None)
        cheap = sorted(start for size, start in possible if size <= possible[:_MOST_LEVELS][-1][0])
        starts = [0, *cheap[:: -(-len(cheap) // (2 * _MOST_LEVELS)) or 1]]
        blocks = repeated_blocks(subject.model)

        @functools.cache
        def costs_under(activations: Activations) -> tuple[LevelCosts, numpy.ndarray]:
            """With each level's part of the work."""
            recomputing = Recomputing(activations, blocks, {})
            stored_bytes = subject.sizes.stored_bytes
            costs = LevelCosts(levels, of_parameter, parameters, stored_bytes, recomputing, subject.few, starts)
            work = counted(levels, recomputing)
            return costs, costs.merged(work) / work.sum()

        self._costs_under = costs_under
        self._of_parameter = {name: bisect.bisect_right(starts, level) - 1 for name, level in of_parameter.items()}

    def estimate(self, options: Pipeline, situation: Situation) -> Estimate:
        demands = situation.demands
        size = situation.size // options.replicas
        replicas = options.replicas
        check_stage_count(self._levels, size)
        if demands.splitting != "free" and replicas > 1:
            raise Error("A replica would see only its own rows.")
        samples = -(-demands.samples // replicas)
        chain = self._chain(situation, size, samples)
        if sum(chain.stored_bytes) > sum(chain.budgets):
            raise no_room(sum(chain.stored_bytes) / size, sum(chain.budgets) / size)
        fewest = -(-samples // int(min(situation.most_samples, samples)))
        counts = microbatch_counts(fewest, samples if demands.splitting == "free" else 1, size)
        counts = [options.microbatches] if options.microbatches else counts
        wanted = Stages(options.schedule, tuple(range(size)), (), warmup=options.warmup)
        stages, _ = choose_stages(chain, wanted, True, True, counts, situation.seconds_to_beat)
        stage_plan = StagePlan(self._of_parameter, chain, stages, counts, True, True)
        if stage_plan.seconds is None:
            raise Error("The activations of a microbatch don't fit beside a stage's weights.")

        stored = [0.0] * size
        for rank, size_bytes in zip(stage_plan.rank_of_levels(stages), chain.stored_bytes, strict=True):
            stored[rank] += size_bytes / sum(chain.stored_bytes)
        syncing = situation.syncing(replicas, max(stored))
        sent = [0.0] * size
        for cut, pair in zip(stages.cuts, itertools.pairwise(stages.ranks), strict=True):
            for rank in pair:
                sent[rank] += 2 * (chain.crossing_bytes[cut - 1] or 0)
        besides = [
            stored[rank % size] * pace.update_seconds
            + sent[rank % size] * pace.byte_seconds
            + syncing.own_seconds[rank]
            + situation.capture_seconds(rank)
            for rank, pace in enumerate(situation.paces)
        ]
        busy = busy_seconds(chain, stages, stages.microbatches)
        seconds = stage_plan.seconds + max(besides)
        return Estimate(
            options,
            normalise(stage_plan.work_shares * replicas),
            seconds + syncing.exposed_seconds(seconds),
            [busy[rank % size] + own for rank, own in enumerate(besides)],
            [each + demands.largest_bytes for each in peak_bytes(chain, stages)] * replicas,
            "the pipeline's bubble and its transfers",
            decided=decided_options(stages),
            details=stage_plan.text,
        )

    def _chain(self, situation: Situation, size: int, samples: int) -> Chain:
        costs, work = self._costs_under(situation.activations)
        paces = [max(situation.paces[place::size]) for place in range(size)]
        totals = [samples * pace.sample_seconds * situation.demands.captured_factor for pace in paces]
        network = situation.network.among(range(size))
        return costs.chain(
            samples,
            [work * total for total in totals],
            [pace.pass_seconds / total for pace, total in zip(paces, totals, strict=True)],
            network.staged_latency_seconds,
            network.staged_bytes_per_second,
            situation.replica_rooms(size),
        )

"""What a pipeline's step would take: the layout's own choice of stages, on levels whose work is counted, not timed."""

import bisect
import contextlib
import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy

from oddfleet.config.errors import Error, NoRoom
from oddfleet.config.options import Activations, LayoutOptions, Pipeline
from oddfleet.config.shares import normalise, split_samples
from oddfleet.config.syncs import Exact
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.cost_model import Estimate, Estimator, Situation, Subject, no_room, with_replicas
from oddfleet.layouts.pipeline.captured import graph_costs
from oddfleet.layouts.pipeline.cost import LevelCosts, Shape, rates_between
from oddfleet.layouts.pipeline.planning import (
    StagePlan,
    check_stage_count,
    compressed,
    decided_options,
    described,
    given_microbatches,
    read_shapes,
    unit_starts,
)
from oddfleet.layouts.pipeline.program import Recomputing
from oddfleet.layouts.pipeline.shapes import odd_orders
from oddfleet.layouts.pipeline.split_points import Flow, SplitPoints, rank_parameters
from oddfleet.layouts.pipeline.stages import (
    Stages,
    busy_seconds,
    choose_stages,
    folded,
    may_fold,
    microbatch_counts,
    peak_bytes,
)

_MOST_LEVELS = 200  # The search for cuts takes their square.
_ROUGH_LEVELS_A_STAGE = 8
_MOST_SIMULATED_RANKS = 4  # With more, bounds choose the stages, and only those are simulated.
_RINGS = 8  # In which replicas of any sizes are taken to sum, for a bound.
_HOPELESS = 1.2
_SLIGHT_CAPTURE = 0.03  # Of a step. Below that, stages without a graph can't gain enough to be worth an estimate.


class _Kind(NamedTuple):
    is_eager: bool
    of_parameter: dict[str, int]
    costs_under: Callable[[Activations], LevelCosts]

    def coarser(self, levels: int) -> "_Kind":
        """With about so many levels. The cuts that would send most are left out."""
        crossing = self.costs_under("keep").crossing_bytes[:-1]
        possible = sorted((size, level + 1) for level, size in enumerate(crossing) if size is not None)
        cheap = sorted(start for size, start in possible if size <= possible[:levels][-1][0])
        return self.merged([0, *cheap[:: -(-len(cheap) // (2 * levels)) or 1]])

    def merged(self, starts: list[int]) -> "_Kind":
        places = {name: bisect.bisect_right(starts, level) - 1 for name, level in self.of_parameter.items()}
        return _Kind(self.is_eager, places, functools.cache(lambda option: self.costs_under(option).merged(starts)))


class _Planned(NamedTuple):
    plan: StagePlan
    peak_bytes: list[float]


def _kinds_of_the_graph(subject: Subject) -> list[_Kind]:
    """Stages without a graph are the graph's own, cut only where a unit begins, with B and W as one."""
    flow = Flow(subject.graph(subject.few))
    parameters = dict(subject.model.named_parameters())
    of_parameter = rank_parameters(flow, parameters)
    levels = SplitPoints(flow, of_parameter)
    blocks = repeated_blocks(subject.model)

    @functools.cache
    def costs_under(activations: Activations) -> LevelCosts:
        recomputing = Recomputing(activations, blocks, {})
        return graph_costs(levels, of_parameter, parameters, subject.sizes.stored_bytes, recomputing, subject.few)

    def joined(activations: Activations) -> LevelCosts:
        costs = costs_under(activations)
        work = costs.work @ [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
        return dataclasses.replace(costs, work=work, kept_bytes=[0] * len(work))

    captured = _Kind(False, of_parameter, costs_under).coarser(_MOST_LEVELS)
    eager = _Kind(True, of_parameter, joined).merged(unit_starts(subject.model, of_parameter))
    return [eager] if subject.is_packed else [captured, eager] if blocks else [captured]


class PipelineEstimator(Estimator):
    doubt = 0.04
    has_rough_estimates = True

    def __init__(self, subject: Subject) -> None:
        subject.require_cut("tensors")
        self._model = subject.model
        self._coarser = functools.cache(lambda number, levels: self._kinds[number].coarser(levels))
        self._planned: dict[Hashable, _Planned | None] = {}
        if subject.refusal and subject.trace:
            trace = subject.trace
            costs_under = functools.partial(trace.costs, subject.sizes.stored_bytes)
            self._kinds = [_Kind(True, trace.of_parameter, functools.cache(costs_under))]
        else:
            self._kinds = _kinds_of_the_graph(subject)

    def variants(self, plain: Pipeline, situation: Situation) -> list[LayoutOptions]:
        odd = odd_orders(situation) if situation.demands.splitting == "free" and situation.size > 2 else []
        return [*with_replicas(plain, situation), *(dataclasses.replace(plain, order=order) for order in odd)]

    def estimate(self, options: Pipeline, situation: Situation) -> Estimate:
        kinds = [kind for kind in self._kinds if options.stages in ("auto", "eager" if kind.is_eager else "captured")]
        if not kinds:
            raise Error(f"This model can't take stages={options.stages}.")
        if situation.is_rough:
            return self._roughly(options, situation)
        best = self._estimate(kinds[0], options, situation)
        if kinds[1:] and max(map(situation.capture_seconds, range(situation.size))) > _SLIGHT_CAPTURE * best.seconds:
            with contextlib.suppress(Error):
                best = min(best, self._estimate(kinds[1], options, situation), key=lambda each: each.seconds)
        return best

    def _roughly(self, options: Pipeline, situation: Situation) -> Estimate:
        """On few levels, and without the cost of a capture where stages can do without one."""
        replicas = options.replicas_among(situation.size)
        if len(replicas) > 1:
            # Whatever the cuts, the replicas' gradients cross the links between them after the passes.
            rings = [[ranks[place * len(ranks) // _RINGS] for ranks in replicas] for place in range(_RINGS)]
            syncing = situation.syncing_among([(ring, 1 / _RINGS) for ring in rings], situation.sync)
            least = situation.least_seconds + syncing.exposed_seconds(situation.seconds_to_beat) / 2
            if least > _HOPELESS * situation.seconds_to_beat:
                raise Error("Its replicas would take too long to sum their gradients.")
        stages = options.order.count("/") + 1 if options.order else len(replicas[0])
        levels = 2 ** math.ceil(math.log2(max(_ROUGH_LEVELS_A_STAGE * stages, 16)))
        return self._estimate(self._coarser(0, levels), options, situation)

    def _estimate(self, kind: _Kind, options: Pipeline, situation: Situation) -> Estimate:
        demands = situation.demands
        shapes = read_shapes(options, self._model, situation.size, None)
        replicas = [ranks for shape in shapes for ranks in shape.replicas]
        check_stage_count(kind.costs_under(situation.activations), max(len(shape.groups) for shape in shapes))
        if demands.splitting != "free" and len(replicas) > 1:
            raise Error("A replica would see only its own rows.")
        speeds = [1.0]
        if options.are_unlike:
            speeds = [sum(1 / situation.paces[rank].sample_seconds for rank in ranks) for ranks in replicas]
        parts = [speed / sum(speeds) / len(shape.replicas) for speed, shape in zip(speeds, shapes, strict=True)]
        rows = [
            max(round(part * demands.samples) if options.are_unlike else math.ceil(part * demands.samples - 1e-9), 1)
            for part in parts
        ]
        planned = [self._plan(kind, options, situation, *each) for each in zip(shapes, rows, strict=True)]
        plans = [each.plan for each in planned]
        passes_seconds = plans[0].seconds or 0
        if options.are_unlike:
            parts, passes_seconds = _evened_out(plans, demands.samples)

        shares, busy, besides, peaks = numpy.zeros((4, situation.size))
        holders: list[tuple[int, ...]] = [()] * len(plans[0].chain.stored_bytes)
        for shape, part, (stage_plan, own_peaks) in zip(shapes, parts, planned, strict=True):
            chain = stage_plan.chain
            stages = stage_plan.stages
            own_busy = busy_seconds(chain, stages, stages.microbatches)
            stored, sent = _loads(stage_plan)
            groups = [stages.members(first) for first in stage_plan.rank_of_levels(stages)]
            for ranks in shape.replicas:
                holders = [
                    (*had, *(ranks[place] for place in group)) for had, group in zip(holders, groups, strict=True)
                ]
                for place, rank in enumerate(ranks):
                    pace = situation.paces[rank]
                    shares[rank] = part * stage_plan.work_shares[place]
                    busy[rank] = own_busy[place] * (part * demands.samples / chain.rows if options.are_unlike else 1)
                    besides[rank] = stored[place] * pace.update_seconds + sent[place] * pace.byte_seconds
                    peaks[rank] = own_peaks[place] + demands.largest_bytes

        gradient_parts = Counter[tuple[int, ...]]()
        for ranks, size_bytes in zip(holders, plans[0].chain.gradient_bytes, strict=True):
            gradient_parts.update({ranks: size_bytes / (demands.gradient_bytes or 1)})
        syncing = situation.syncing_among(gradient_parts.items(), situation.sync if len(replicas) > 1 else Exact())
        besides += syncing.own_seconds
        seconds = passes_seconds + float(besides.max())
        return Estimate(
            options,
            normalise(shares.tolist()),
            seconds + syncing.exposed_seconds(seconds) * (len(replicas) > 1),  # A stage's own sum is in its plan.
            (busy + besides).tolist(),
            peaks.tolist(),
            "the pipeline's bubble and its transfers",
            decided=decided_options(plans, shapes),
            details="" if situation.is_rough else described(plans, shapes),
            cut_bytes=sum(2 * sum(plan.chain.sent_bytes(plan.stages)) for plan in plans),
        )

    def _plan(self, kind: _Kind, options: Pipeline, situation: Situation, shape: Shape, samples: int) -> _Planned:
        """Large fleets have many replicas that are alike, in one plan or in several, so each kind is planned once."""
        demands = situation.demands
        places = list(zip(*shape.replicas, strict=True))
        paces = [max(situation.paces[rank] for rank in ranks) for ranks in places]
        rooms = [min(situation.room_bytes[rank] for rank in ranks) - demands.largest_bytes for ranks in places]
        network = situation.network.among(shape.replicas[0])
        rates = rates_between(shape.groups, network.bytes_per_second, network.staged_bytes_per_second)
        links = network.staged_latency_seconds, rates
        fewest = -(-samples // int(min(situation.most_samples, samples)))
        counts = microbatch_counts(fewest, samples if demands.splitting == "free" else 1, len(places))
        counts = [given] if (given := given_microbatches(options)) else counts
        wanted = Stages.on(shape.groups, options.schedule, (), options.warmup)
        asked = id(kind), situation.is_rough, situation.activations, samples, wanted, bool(options.order), *counts
        key = *asked, options.are_unlike, options.bits, *paces, *rooms, *(each.tobytes() for each in links)
        if key not in self._planned:
            costs = kind.costs_under(situation.activations)
            if sum(costs.stored_bytes) > sum(rooms):
                raise no_room(sum(costs.stored_bytes) / len(places), sum(rooms) / len(places))
            factor = 1 if kind.is_eager else demands.captured_factor
            totals = [samples * pace.sample_seconds * factor for pace in paces]
            seconds = [costs.work / costs.work.sum() * total for total in totals]
            overheads = [pace.pass_seconds / total for pace, total in zip(paces, totals, strict=True)]
            may_skip_capture = kind.is_eager or (situation.is_rough and self._kinds[-1].is_eager)
            starts = [] if may_skip_capture else [max(map(situation.capture_seconds, ranks)) for ranks in places]
            chain = costs.chain(samples, seconds, overheads, *links, rooms, starts)
            chain = compressed(chain, options, self._model, shape, situation.network.hosts, situation.network.sites)
            to_beat = 0 if situation.is_rough or len(places) > _MOST_SIMULATED_RANKS else situation.seconds_to_beat
            folds = may_fold(wanted) and not options.are_unlike
            if folds and situation.is_rough:  # It should rather be too low, so it counts on the fold.
                chain = dataclasses.replace(chain, loans=[])
            stages, _ = choose_stages(chain, wanted, not options.order, True, counts, to_beat)
            if folds:
                stages = folded(chain, stages, not options.order, counts)
            plan = StagePlan(kind.of_parameter, chain, stages, counts, True, True, kind.is_eager, situation.is_rough)
            self._planned[key] = None
            if plan.seconds is not None:
                self._planned[key] = _Planned(plan, peak_bytes(chain, stages, is_rough=situation.is_rough))
        planned = self._planned[key]
        if planned is None:
            raise NoRoom("The activations of a microbatch don't fit beside a stage's weights.")
        return planned


def _evened_out(plans: list[StagePlan], samples: int) -> tuple[list[float], float]:
    """The parts of the batch with which unlike replicas end together, and when that is. A bubble stays as it is."""
    paces = [((plan.seconds or 0) - plan.bubble_seconds) / plan.chain.rows for plan in plans]
    bubbles = [plan.bubble_seconds for plan in plans]
    end = (samples + sum(map(operator.truediv, bubbles, paces))) / sum(1 / pace for pace in paces)
    parts = list(normalise([max(end - bubble, pace) / pace for bubble, pace in zip(bubbles, paces, strict=True)]))
    split = split_samples(samples, parts)
    return parts, max(bubble + rows * pace for bubble, rows, pace in zip(bubbles, split, paces, strict=True))


def _loads(stage_plan: StagePlan) -> tuple[list[float], list[float]]:
    """Each rank's part of the stored bytes, and the bytes that it sends and receives in a step."""
    chain = stage_plan.chain
    stages = stage_plan.stages
    stored = [0.0] * len(chain.budgets)
    sent = [0.0] * len(chain.budgets)
    crossing = [0, *(chain.crossing_bytes[cut - 1] or 0 for cut in stages.cuts), 0]
    for chunk, (first, some) in enumerate(zip(stages.ranks, stages.levels(len(chain.stored_bytes)), strict=True)):
        group = stages.members(first)
        for rank, slowness in zip(group, chain.slowness(group), strict=True):
            stored[rank] += sum(chain.stored_bytes[some]) / sum(chain.stored_bytes)
            sent[rank] += 2 * (crossing[chunk] + crossing[chunk + 1]) / slowness
    return stored, sent

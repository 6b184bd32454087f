"""What a pipeline's step would take: the layout's own choice of stages, on levels whose work is counted, not timed."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from oddfleet.config.errors import Error
from oddfleet.config.options import Activations, Pipeline
from oddfleet.config.shares import normalise
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.cost_model import Estimate, Estimator, Situation, Subject, no_room
from oddfleet.layouts.pipeline.captured import graph_costs
from oddfleet.layouts.pipeline.cost import LevelCosts
from oddfleet.layouts.pipeline.dataflow import units_of
from oddfleet.layouts.pipeline.planning import StagePlan, check_stage_count
from oddfleet.layouts.pipeline.program import Recomputing
from oddfleet.layouts.pipeline.split_points import Flow, SplitPoints, rank_parameters
from oddfleet.layouts.pipeline.stages import Chain, Stages, busy_seconds, choose_stages, microbatch_counts, peak_bytes

_MOST_LEVELS = 200  # The search for cuts takes their square.
_SLIGHT_CAPTURE = 0.03  # Of a step. Below that, stages without a graph can't gain enough to be worth an estimate.


class _Kind(NamedTuple):
    is_eager: bool
    of_parameter: dict[str, int]
    costs_under: Callable[[Activations], LevelCosts]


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

    def kind(is_eager: bool, starts: list[int]) -> _Kind:
        def merged(activations: Activations) -> LevelCosts:
            costs = costs_under(activations).merged(starts)
            joined = costs.work @ [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
            return dataclasses.replace(costs, work=joined, kept_bytes=[0] * len(starts)) if is_eager else costs

        places = {name: bisect.bisect_right(starts, level) - 1 for name, level in of_parameter.items()}
        return _Kind(is_eager, places, functools.cache(merged))

    # Where there are too many levels, the cuts that would send most are left out.
    crossing = costs_under("keep").crossing_bytes[:-1]
    possible = sorted((size, level + 1) for level, size in enumerate(crossing) if size is not None)
    cheap = sorted(start for size, start in possible if size <= possible[:_MOST_LEVELS][-1][0])
    captured = kind(False, [0, *cheap[:: -(-len(cheap) // (2 * _MOST_LEVELS)) or 1]])
    by_id = {id(parameters[name]): level for name, level in of_parameter.items()}
    firsts = {min((by_id[id(p)] for p in unit.parameters()), default=0) for unit in units_of(subject.model).values()}
    eager = kind(True, sorted({0, *firsts}))
    return [eager] if subject.is_packed else [captured, eager] if blocks else [captured]


class PipelineEstimator(Estimator):
    doubt = 0.04

    def __init__(self, subject: Subject) -> None:
        subject.require_cut("tensors")
        if subject.refusal and subject.trace:
            trace = subject.trace
            costs_under = functools.partial(trace.costs, subject.sizes.stored_bytes)
            self._kinds = [_Kind(True, trace.of_parameter, functools.cache(costs_under))]
        else:
            self._kinds = _kinds_of_the_graph(subject)

    def estimate(self, options: Pipeline, situation: Situation) -> Estimate:
        kinds = [kind for kind in self._kinds if options.stages in ("auto", "eager" if kind.is_eager else "captured")]
        if not kinds:
            raise Error(f"This model can't take stages={options.stages}.")
        best = self._estimate(kinds[0], options, situation)
        if kinds[1:] and max(map(situation.capture_seconds, range(situation.size))) > _SLIGHT_CAPTURE * best.seconds:
            with contextlib.suppress(Error):
                best = min(best, self._estimate(kinds[1], options, situation), key=lambda each: each.seconds)
        return best

    def _estimate(self, kind: _Kind, options: Pipeline, situation: Situation) -> Estimate:
        demands = situation.demands
        size = situation.size // options.replicas
        replicas = options.replicas
        check_stage_count(kind.costs_under(situation.activations), size)
        if demands.splitting != "free" and replicas > 1:
            raise Error("A replica would see only its own rows.")
        samples = -(-demands.samples // replicas)
        chain = self._chain(kind, situation, size, samples)
        if sum(chain.stored_bytes) > sum(chain.budgets):
            raise no_room(sum(chain.stored_bytes) / size, sum(chain.budgets) / size)
        fewest = -(-samples // int(min(situation.most_samples, samples)))
        counts = microbatch_counts(fewest, samples if demands.splitting == "free" else 1, size)
        counts = [options.microbatches] if options.microbatches else counts
        wanted = Stages(options.schedule, tuple(range(size)), (), warmup=options.warmup)
        stages, _ = choose_stages(chain, wanted, True, True, counts, situation.seconds_to_beat)
        stage_plan = StagePlan(kind.of_parameter, chain, stages, counts, True, True, kind.is_eager)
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
            + (0 if kind.is_eager else situation.capture_seconds(rank))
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
            decided=stage_plan.decided_options(),
            details=stage_plan.text,
        )

    def _chain(self, kind: _Kind, situation: Situation, size: int, samples: int) -> Chain:
        costs = kind.costs_under(situation.activations)
        work = costs.work / costs.work.sum()
        factor = 1 if kind.is_eager else situation.demands.captured_factor
        paces = [max(situation.paces[place::size]) for place in range(size)]
        totals = [samples * pace.sample_seconds * factor for pace in paces]
        network = situation.network.among(range(size))
        return costs.chain(
            samples,
            [work * total for total in totals],
            [pace.pass_seconds / total for pace, total in zip(paces, totals, strict=True)],
            network.staged_latency_seconds,
            network.staged_bytes_per_second,
            situation.replica_rooms(size),
        )

"""What a step of the `pipeline` layout takes: its own choice of stages, on levels whose work is counted, not timed."""

import bisect
import functools
import itertools

import numpy

from oddfleet.layouts.estimating import Estimator, Subject
from oddfleet.layouts.pipeline.chunk import Recomputing
from oddfleet.layouts.pipeline.costing import LevelCosts, crossing_bytes
from oddfleet.layouts.pipeline.flow import Flow
from oddfleet.layouts.pipeline.levels import Levels, rank_parameters
from oddfleet.layouts.pipeline.staging import Staging
from oddfleet.layouts.pipeline.timing import counted
from oddfleet.layouts.pipeline.wishes import check_stage_count, decided_options
from oddfleet.layouts.units import repeated_blocks
from oddfleet.spec.errors import Error
from oddfleet.spec.estimate import Estimate, Situation, no_room
from oddfleet.spec.options import Activations
from oddfleet.spec.pipeline import Pipeline
from oddfleet.spec.shares import normalise
from oddfleet.spec.stages import Chain, Stages, busy_seconds, choose_stages, microbatch_counts, peak_bytes

_MOST_LEVELS = 200  # The search for cuts takes their square.


class PipelineEstimator(Estimator):
    doubt = 0.04

    def __init__(self, subject: Subject) -> None:
        subject.require_cut("tensors")
        flow, parameters = Flow(subject.graph(subject.few)), dict(subject.model.named_parameters())
        of_parameter = rank_parameters(flow, parameters)
        self._levels = levels = Levels(flow, of_parameter)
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
        demands, size, replicas = situation.demands, situation.size // options.replicas, options.replicas
        check_stage_count(self._levels, size)
        if demands.splitting == "coupled" and replicas > 1:
            raise Error("all_rows needs the batch in one pass.")
        rows = -(-demands.rows // replicas)
        chain = self._chain(situation, size, rows)
        if sum(chain.stored_bytes) > sum(chain.budgets):
            raise no_room(sum(chain.stored_bytes) / size, sum(chain.budgets) / size)
        fewest = -(-rows // int(min(situation.most_rows, rows)))
        counts = microbatch_counts(fewest, 1 if demands.splitting == "coupled" else rows, size)
        counts = [options.microbatches] if options.microbatches else counts
        wanted = Stages(options.schedule, tuple(range(size)), (), warmup=options.warmup)
        stages, _ = choose_stages(chain, wanted, True, True, counts, situation.seconds_to_beat)
        staging = Staging(self._of_parameter, chain, stages, counts, True, True)
        if staging.seconds is None:
            raise Error("The activations of a microbatch don't fit beside a stage's weights.")

        stored = [0.0] * size
        for rank, size_bytes in zip(staging.rank_of_levels(stages), chain.stored_bytes, strict=True):
            stored[rank] += size_bytes / sum(chain.stored_bytes)
        syncing, sent = situation.syncing(replicas, max(stored)), [0.0] * size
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
        busy, seconds = busy_seconds(chain, stages, stages.microbatches), staging.seconds + max(besides)
        return Estimate(
            options,
            normalise(staging.work_shares * replicas),
            seconds + syncing.exposed_seconds(seconds),
            [busy[rank % size] + own for rank, own in enumerate(besides)],
            [each + demands.largest_bytes for each in peak_bytes(chain, stages)] * replicas,
            "the pipeline's bubble and its transfers",
            in_parts=stages.microbatches > 1 or replicas > 1,
            decided=decided_options(stages),
            details=staging.text,
        )

    def _chain(self, situation: Situation, size: int, rows: int) -> Chain:
        costs, work = self._costs_under(situation.activations)
        paces = [max(situation.paces[place::size]) for place in range(size)]
        totals = [rows * pace.row_seconds * situation.demands.captured_factor for pace in paces]
        network = situation.network.among(range(size))
        return costs.chain(
            rows,
            [work * total for total in totals],
            [pace.pass_seconds / total for pace, total in zip(paces, totals, strict=True)],
            network.staged_latency_seconds,
            network.staged_bytes_per_second,
            situation.replica_rooms(size),
        )

"""What a step of the `pipeline` layout takes: its own choice of stages, on levels whose work is counted, not timed."""

import bisect
import functools
import itertools

import numpy

from oddfleet.layouts.estimating import Estimator, Subject
from oddfleet.layouts.pipeline.chunk import Recomputing
from oddfleet.layouts.pipeline.costing import activation_bytes, level_bytes, loans_of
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
        self._few, self._blocks = subject.few, repeated_blocks(subject.model)
        crossing = [
            sum(value.nbytes for value in values) / self._few if levels.can_cut_after(level) else None
            for level, values in enumerate(levels.crossing)
        ]
        # Where there are too many levels, the cuts that would send most are left out.
        possible = sorted((size, level + 1) for level, size in enumerate(crossing[:-1]) if size is not None)
        cheap = sorted(start for size, start in possible if size <= possible[:_MOST_LEVELS][-1][0])
        self._starts = [0, *cheap[:: -(-len(cheap) // (2 * _MOST_LEVELS)) or 1]]
        self._crossing = [crossing[start - 1] for start in [*self._starts[1:], levels.count]]
        self._stored = self._merged(level_bytes(levels, of_parameter, parameters, subject.sizes.stored_bytes))
        places = numpy.searchsorted(self._starts, list(of_parameter.values()), side="right") - 1
        self._of_parameter = dict(zip(of_parameter, places.tolist(), strict=True))
        self._loans = [
            [*(bisect.bisect_right(self._starts, level) - 1 for level in ends), size_bytes]
            for *ends, size_bytes in loans_of(levels, of_parameter, parameters)
        ]
        self._of_a_row = functools.cache(self._count)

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
        work, held, kept = self._of_a_row(situation.activations)
        paces = [max(situation.paces[place::size]) for place in range(size)]
        totals = [rows * pace.row_seconds * situation.demands.captured_factor for pace in paces]
        network = situation.network.among(range(size))
        return Chain(
            rows,
            [(work * total).tolist() for total in totals],
            [pace.pass_seconds / total for pace, total in zip(paces, totals, strict=True)],
            self._stored.tolist(),
            (rows * held).tolist(),
            (rows * kept).tolist(),
            [size_bytes and rows * size_bytes for size_bytes in self._crossing],
            network.staged_latency_seconds.tolist(),
            network.staged_bytes_per_second.tolist(),
            situation.replica_rooms(size),
            self._loans,
        )

    def _count(self, activations: Activations) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
        """Each level's part of the work, and a row's bytes from F to B and from B to W."""
        recomputing = Recomputing(activations, self._blocks, {})
        work, (held, kept) = counted(self._levels, recomputing), activation_bytes(self._levels, recomputing)
        return self._merged(work) / work.sum(), self._merged(held) / self._few, self._merged(kept) / self._few

    def _merged(self, by_level: "numpy.typing.ArrayLike") -> numpy.ndarray:
        return numpy.add.reduceat(numpy.asarray(by_level, dtype=float), self._starts)

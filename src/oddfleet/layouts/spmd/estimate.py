"""What a step of the `spmd` layout takes: a short run of its own search, with its prices scaled to the ranks' paces."""

import dataclasses

import numpy

from oddfleet.layouts.estimating import Estimator, Subject
from oddfleet.layouts.spmd.planning import Planning
from oddfleet.layouts.spmd.reading import read_graph
from oddfleet.layouts.spmd.search.alternate import search
from oddfleet.layouts.spmd.search.placement import AXES
from oddfleet.layouts.spmd.search.prices import Figures, Prices, merged
from oddfleet.layouts.spmd.search.problem import Load, Option, Problem, costs
from oddfleet.layouts.spmd.weigh import Weight, weigh
from oddfleet.layouts.units import repeated_blocks
from oddfleet.spec.errors import Error
from oddfleet.spec.estimate import Estimate, Situation, no_room
from oddfleet.spec.fleet import UNEVEN_COLLECTIVES, Collective
from oddfleet.spec.shares import normalise
from oddfleet.spec.spmd import SPMD

_SEARCH_SECONDS = 3
_MOST_RANKS, _MOST_OPERATORS = 8, 2500
_LEAST_KNOWN = 0.8
_LEAST_ROOM_TO_GAIN = 1.2  # A search takes seconds, so it needs a plan to beat that is so far from the limit.


class SPMDEstimator(Estimator):
    doubt = 0.08
    searches = True

    def __init__(self, subject: Subject) -> None:
        self._subject, sizes = subject, subject.sizes
        self._operators = len(subject.graph(subject.few).nodes)
        self._weights = {
            name: Weight(
                tuple(p.shape), p.nbytes, name in sizes.trained, sizes.stored_bytes[name], sizes.cut == "elements"
            )
            for name, p in subject.model.named_parameters()
        }

    def estimate(self, options: SPMD, situation: Situation) -> Estimate:
        demands, size, replicas = situation.demands, situation.size // options.replicas, options.replicas
        if situation.seconds_to_beat < _LEAST_ROOM_TO_GAIN * situation.least_seconds:
            raise Error("Another layout is so near the limit that a search for a program isn't worth its time.")
        if size > _MOST_RANKS or self._operators > _MOST_OPERATORS:
            raise Error(f"Programs are searched for up to {_MOST_RANKS} ranks and {_MOST_OPERATORS:,} operators.")
        if replicas > 1 and demands.splitting != "free":
            raise Error("A replica would see only its own rows.")
        own_rows = -(-demands.rows // replicas)
        fitting = (sum(situation.room_bytes) / replicas - demands.stored_bytes) / (situation.row_bytes or 1)
        passes = -(-own_rows // max(1, int(min(situation.most_rows, fitting, own_rows))))
        if passes > 1 and demands.splitting == "coupled":
            raise Error("all_rows needs the batch in one pass, and its activations don't fit.")
        rows = -(-own_rows // passes)

        blocks = [] if options.activations == "keep" else list(repeated_blocks(self._subject.model)) or [""]
        calls = read_graph(self._subject.graph(rows), set(blocks))
        weighed = weigh(calls, Planning(options, self._weights, False).ways(calls, rows), self._weights, options)
        plain = [cost for cost in costs(weighed.problem, weighed.plain) if cost]
        work = sum(load.amount for cost in plain for load in cost.forward + cost.backward)
        if work < _LEAST_KNOWN * rows * demands.flops * demands.captured_factor:
            raise Error("Much of the work is in operators that it has no rule to split.")
        figures = self._figures(situation, size, rows, work)
        updating = sum(load.amount for cost in plain for load in cost.update) / figures.flops_per_second[0]
        problem = _with_updates_times(weighed.problem, situation.paces[0].update_seconds / (updating or 1))
        start = dict.fromkeys(AXES, normalise(figures.flops_per_second))
        found = search(problem, figures, start, AXES, weighed.plain, _SEARCH_SECONDS)
        if any(found.missing_bytes):
            rank = found.missing_bytes.index(max(found.missing_bytes))
            raise no_room(found.memory_bytes[rank], figures.memory_bytes[rank])

        spent, prices = [cost for cost in costs(problem, found.picks) if cost], Prices(figures, found.ratios)
        again = [cost._replace(update=(), summed_bytes=0) for cost in spent]
        loads = prices.by_rank(merged(load for cost in spent for load in cost.forward + cost.backward))
        updates = prices.by_rank(merged(load for cost in spent for load in cost.update))
        capturing = max(map(situation.capture_seconds, range(situation.size)))
        seconds = found.seconds + (passes - 1) * prices.step_seconds(again) + passes * capturing
        syncing = situation.syncing(replicas, max(found.memory_bytes) / sum(found.memory_bytes))
        return Estimate(
            options,
            normalise(loads.tolist() * replicas),
            seconds + max(syncing.own_seconds) + syncing.exposed_seconds(seconds),
            ((passes * loads + updates) / numpy.array(figures.flops_per_second)).tolist() * replicas,
            [each + demands.largest_bytes for each in found.memory_bytes] * replicas,
            "the program's collectives",
            in_parts=passes > 1,
        )

    @staticmethod
    def _figures(situation: Situation, size: int, rows: int, work: float) -> Figures:
        """`work` is that of a pass of `rows`, in the search's units."""
        demands, network = situation.demands, situation.network.among(range(size))
        paces = [max(situation.paces[place::size]) for place in range(size)]
        speeds = tuple(work / (rows * p.row_seconds * demands.captured_factor + p.pass_seconds) for p in paces)
        # Of the whole tensor, of which a rank keeps its own part.
        seconds_per_byte = network.dealing_seconds(numpy.full((size, size), 1 / size))
        seconds_per_byte += 2 * (size - 1) / size * max(pace.byte_seconds for pace in paces)
        dealing = Collective("all_to_all", 2 * network.lap_seconds, 1 / seconds_per_byte)
        collectives = {name: dataclasses.replace(dealing, name=name) for name in ("all_to_all", *UNEVEN_COLLECTIVES)}
        collectives["all_reduce"] = Collective("all_reduce", 4 * network.lap_seconds, 0.5 / seconds_per_byte)
        rooms = tuple(situation.replica_rooms(size))
        return Figures(speeds, rooms, collectives, hidden_seconds=work * (1 - demands.forward_part) / sum(speeds))


def _with_updates_times(problem: Problem, factor: float) -> Problem:
    def scaled(option: Option) -> Option:
        update = tuple(Load(factor * load.amount, load.units) for load in option.cost.update)
        return option._replace(cost=option.cost._replace(update=update))

    return problem._replace(
        choices=[each._replace(options=tuple(map(scaled, each.options))) for each in problem.choices]
    )

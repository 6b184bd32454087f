"""Making a graph's strategy: the way of each of its calls. One rank searches, and the others get the result as JSON.

The first search also places the parameters. Later ones, for graphs of another outline, take those places as given.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy

from oddfleet.config.errors import Error
from oddfleet.config.fleet import UNEVEN_COLLECTIVES, Collective
from oddfleet.config.options import SPMD
from oddfleet.config.shares import normalise
from oddfleet.config.units import format_bytes
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.cost_model import Estimate, Estimator, Situation, Subject, no_room, no_room_for_one_pass
from oddfleet.layouts.spmd.calls import Call, Calls, read_graph
from oddfleet.layouts.spmd.cost import ShardingStrategy, Weight, allowed, cost_model, find_strategies
from oddfleet.layouts.spmd.problem import (
    AXES,
    FleetFigures,
    Load,
    Option,
    Prices,
    Problem,
    RatioAxis,
    Ratios,
    TensorPlacement,
    Units,
    costs,
    merged,
)
from oddfleet.layouts.spmd.search import search


@dataclass(frozen=True)
class GraphStrategy:
    ways: list[str]
    """The names of the shardings of the calls that aren't slight. Plans store all fields by name."""
    rows: int
    """Of the pass that it was made for."""
    timed_out: bool

    def fitted(self, graph: Calls, shardings: Mapping[Call, list[ShardingStrategy]]) -> dict[Call, ShardingStrategy]:
        """At other sizes. Where a split doesn't carry over, as for a single row, the call runs whole."""
        names = dict(zip(graph.weighty, self.ways, strict=True))
        return {
            call: next((w for w in found if str(w) == names.get(call)), found[0]) for call, found in shardings.items()
        }


@dataclass
class Decisions:
    """All that planning has settled."""

    figures: FleetFigures
    ratios: dict[RatioAxis, tuple[float, ...]]
    homes: dict[str, TensorPlacement]
    strategies: dict[str, GraphStrategy]
    """By the outline's digest."""
    most_rows: int | None = None
    """In a pass, where memory is the limit."""
    roomy: bool = True
    """Whether any ratio of rows fits the memory."""

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        figures: dict[str, Any] = {
            name: tuple(v) if isinstance(v, list) else v for name, v in fields["figures"].items()
        }
        figures["collectives"] = {name: Collective(**each) for name, each in figures["collectives"].items()}
        return cls(
            FleetFigures(**figures),
            {axis: tuple(ratios) for axis, ratios in fields["ratios"].items()},
            {
                name: TensorPlacement(at[0], at[1], at[2], at[3] and Units(*at[3]))
                for name, at in fields["homes"].items()
            },
            {outline: GraphStrategy(**strategy) for outline, strategy in fields["strategies"].items()},
            fields["most_rows"],
            fields["roomy"],
        )


@dataclass(frozen=True)
class Planning:
    options: SPMD
    weights: Mapping[str, Weight]
    other_replicas: bool
    """Whether BatchNorm takes in their rows."""

    def name_of(self, graph: Calls) -> str:
        return graph.digests[0] + "+" * self.other_replicas

    def shardings(self, graph: Calls, rows: int) -> dict[Call, list[ShardingStrategy]]:
        found = find_strategies(graph, rows, self.other_replicas)
        return {call: allowed(shardings, self.weights, self.options) for call, shardings in found.items()}

    def first(
        self,
        graph_of: Callable[[int], Calls],
        rows: int,
        fewest_rows: int,
        figures: FleetFigures,
        shares: tuple[float, ...] | None,
    ) -> Decisions:
        """For a pass of `rows`, or of fewer if nothing else fits the memory."""
        deadline = time.monotonic() + self.options.search_seconds
        all_rows = rows
        ratios = dict.fromkeys(AXES, shares or normalise(figures.flops_per_second))
        while True:
            decisions, missing = self._search(graph_of(rows), rows, figures, ratios, not shares, deadline)
            if not any(missing):
                return dataclasses.replace(decisions, most_rows=rows if rows < all_rows else None)
            if rows <= fewest_rows:
                raise self._no_room(missing, figures, any(s.timed_out for s in decisions.strategies.values()))
            rows = max((rows + 1) // 2, fewest_rows)

    def later(self, graph: Calls, rows: int, decisions: Decisions) -> GraphStrategy:
        deadline = time.monotonic() + self.options.search_seconds
        (strategy,) = self._search(graph, rows, decisions.figures, decisions.ratios, False, deadline)[
            0
        ].strategies.values()
        return strategy

    def _search(
        self, graph: Calls, rows: int, figures: FleetFigures, ratios: Ratios, free: bool, deadline: float
    ) -> tuple[Decisions, tuple[float, ...]]:
        priced = cost_model(graph, self.shardings(graph, rows), self.weights, self.options)
        backward = sum(load.amount for cost in costs(priced.problem, priced.plain) if cost for load in cost.backward)
        figures = dataclasses.replace(figures, hidden_seconds=backward / sum(figures.flops_per_second))
        found = search(priced.problem, figures, ratios, AXES if free else (), priced.plain, deadline - time.monotonic())
        shardings = [str(sharding) for call, sharding in priced.chosen(found.picks).items() if not call.slight]
        strategies = {self.name_of(graph): GraphStrategy(shardings, rows, found.timed_out)}
        decisions = Decisions(figures, dict(found.ratios), priced.placements(found.picks), strategies)
        spent = [cost for cost in costs(priced.problem, found.picks) if cost]
        all_rows = [load.amount for cost in spent for load in cost.memory if load.units and load.units.axis == "rows"]
        decisions.roomy = all(
            used + sum(all_rows) * (1 - ratio) <= budget
            for used, ratio, budget in zip(found.memory_bytes, found.ratios["rows"], figures.memory_bytes, strict=True)
        )
        return decisions, found.missing_bytes

    def _no_room(self, missing: tuple[float, ...], figures: FleetFigures, timed_out: bool) -> Error:
        short = ", ".join(
            f"rank {rank} lacks {format_bytes(lack)} beyond its {format_bytes(figures.memory_bytes[rank])}"
            for rank, lack in enumerate(missing)
            if lack
        )
        advice = ["Add devices or memory", "use shorter rows or a lower microbatch_size", "leave out fixed shares"]
        advice += ["raise search_seconds, as the search ran out of time"] * timed_out
        advice += ["use an optimizer that updates each element apart"] * (
            not all(w.splittable for w in self.weights.values())
        )
        return Error(
            f"No spmd program fits the memory: in the closest, {format_bytes(sum(missing))} is missing ({short}). "
            f"{', '.join(advice)}, or use the layout sharded."
        )


_SEARCH_SECONDS = 3
_MOST_RANKS, _MOST_OPERATORS = 8, 2500
_LEAST_KNOWN = 0.8
_LEAST_SAVED = 0.2  # Of the gradients' bytes, by sending activations in their place.
_LEAST_ROOM_TO_GAIN = 1.2  # A search takes seconds, so it needs a plan to beat that is so far from the limit.


class SPMDEstimator(Estimator):
    """What a step of the `spmd` layout takes: a short run of its own search, with its prices scaled to the ranks'
    paces.
    """

    doubt = 0.08
    searches = True

    def __init__(self, subject: Subject) -> None:
        if subject.is_packed:
            raise Error("A model in 4 bits has no graph.")
        self._subject = subject
        sizes = subject.sizes
        self._operators = len(subject.graph(subject.few).nodes)
        self._layers = _layer_bytes(subject)
        self._weights = {
            name: Weight(
                tuple(p.shape), p.nbytes, name in sizes.trained, sizes.stored_bytes[name], sizes.cut == "elements"
            )
            for name, p in subject.model.named_parameters()
        }

    def estimate(self, options: SPMD, situation: Situation) -> Estimate:
        demands = situation.demands
        size = situation.size // options.replicas
        replicas = options.replicas
        if situation.seconds_to_beat < _LEAST_ROOM_TO_GAIN * situation.least_seconds:
            raise Error("Another layout is so near the limit that a search for a program isn't worth its time.")
        if size > _MOST_RANKS or self._operators > _MOST_OPERATORS:
            raise Error(f"Programs are searched for up to {_MOST_RANKS} ranks and {_MOST_OPERATORS:,} operators.")
        saved_bytes = sum(max(weight - demands.samples * sample, 0) for weight, sample in self._layers)
        if saved_bytes < _LEAST_SAVED * demands.gradient_bytes and situation.seconds_to_beat < math.inf:
            raise Error("Few of its layers have more weights than activations, so a program would split only the rows.")
        if (1 + self.doubt) * self._least_seconds(situation, size, replicas) > situation.seconds_to_beat:
            raise Error("Each layer would send its activations or its gradient, which takes too long on these links.")
        if replicas > 1 and demands.splitting != "free":
            raise Error("A replica would see only its own rows.")
        own_samples = -(-demands.samples // replicas)
        fitting = (sum(situation.room_bytes) / replicas - demands.stored_bytes) / (situation.sample_bytes or 1)
        passes = -(-own_samples // max(1, int(min(situation.most_samples, fitting, own_samples))))
        if passes > 1 and demands.splitting != "free":
            raise no_room_for_one_pass()
        rows = -(-own_samples // passes)

        blocks = [] if options.activations == "keep" else list(repeated_blocks(self._subject.model)) or [""]
        calls = read_graph(self._subject.graph(rows), set(blocks))
        priced = cost_model(
            calls, Planning(options, self._weights, False).shardings(calls, rows), self._weights, options
        )
        plain = [cost for cost in costs(priced.problem, priced.plain) if cost]
        work = sum(load.amount for cost in plain for load in cost.forward + cost.backward)
        if work < _LEAST_KNOWN * rows * demands.flops * demands.captured_factor:
            raise Error("Much of the work is in operators that it has no rule to split.")
        figures = self._figures(situation, size, rows, work)
        updating = sum(load.amount for cost in plain for load in cost.update) / figures.flops_per_second[0]
        problem = _with_updates_times(priced.problem, situation.paces[0].update_seconds / (updating or 1))
        start = dict.fromkeys(AXES, normalise(figures.flops_per_second))
        found = search(problem, figures, start, AXES, priced.plain, _SEARCH_SECONDS)
        if any(found.missing_bytes):
            rank = found.missing_bytes.index(max(found.missing_bytes))
            raise no_room(found.memory_bytes[rank], figures.memory_bytes[rank])

        spent = [cost for cost in costs(problem, found.picks) if cost]
        prices = Prices(figures, found.ratios)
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
        )

    def _least_seconds(self, situation: Situation, size: int, replicas: int) -> float:
        """A layer whose work is split must sum its gradient, beside the passes, or its activations, between them."""
        samples = situation.demands.samples / replicas
        rate = _collectives(situation, size)["all_reduce"].bytes_per_second
        gradient_bytes = sum(weight for weight, sample in self._layers if weight <= samples * sample)
        activation_bytes = sum(samples * sample for weight, sample in self._layers if weight > samples * sample)
        seconds = max(situation.least_seconds, gradient_bytes / rate) + activation_bytes / rate
        return seconds + situation.syncing(replicas, 1 / size).exposed_seconds(seconds)

    @staticmethod
    def _figures(situation: Situation, size: int, rows: int, work: float) -> FleetFigures:
        """`work` is that of a pass of `rows`, in the search's units."""
        demands = situation.demands
        paces = [max(situation.paces[place::size]) for place in range(size)]
        speeds = tuple(work / (rows * p.sample_seconds * demands.captured_factor + p.pass_seconds) for p in paces)
        rooms = tuple(situation.replica_rooms(size))
        hidden_seconds = work * (1 - demands.forward_part) / sum(speeds)
        return FleetFigures(speeds, rooms, _collectives(situation, size), hidden_seconds=hidden_seconds)


def _collectives(situation: Situation, size: int) -> dict[str, Collective]:
    """Among the ranks of a replica."""
    network = situation.network.among(range(size))
    # Of the whole tensor, of which a rank keeps its own part.
    seconds_per_byte = network.dealing_seconds(numpy.full((size, size), 1 / size))
    seconds_per_byte += 2 * (size - 1) / size * max(pace.byte_seconds for pace in situation.paces)
    dealing = Collective("all_to_all", 2 * network.lap_seconds, 1 / seconds_per_byte)
    collectives = {name: dataclasses.replace(dealing, name=name) for name in ("all_to_all", *UNEVEN_COLLECTIVES)}
    collectives["all_reduce"] = Collective("all_reduce", 4 * network.lap_seconds, 0.5 / seconds_per_byte)
    return collectives | {name: known for name, known in network.collectives.items() if name in collectives}


def _layer_bytes(subject: Subject) -> list[tuple[int, float]]:
    """For each operator with trained weights: their bytes, and those that a sample brings in or takes out, if fewer."""
    layers = []
    for node in subject.graph(subject.few).nodes:
        weights = [x for x in node.inputs if x.storage.source and x.storage.source.name in subject.sizes.trained]
        others = [x for x in node.inputs if x not in weights]
        if weights and others:
            sample_bytes = min(sum(x.nbytes for x in side) for side in (others, node.outputs)) / subject.few
            layers.append((sum(x.nbytes for x in weights), sample_bytes))
    return layers


def _with_updates_times(problem: Problem, factor: float) -> Problem:
    def scaled(option: Option) -> Option:
        update = tuple(Load(factor * load.amount, load.units) for load in option.cost.update)
        return option._replace(cost=option.cost._replace(update=update))

    return problem._replace(
        choices=[each._replace(options=tuple(map(scaled, each.options))) for each in problem.choices]
    )

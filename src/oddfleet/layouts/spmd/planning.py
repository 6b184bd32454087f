"""Making a graph's strategy: the way of each of its calls. One rank searches, and the others get the result as JSON.

The first search also places the parameters. Later ones, for graphs of another outline, take those places as given.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from oddfleet.layouts.spmd.calls import Call
from oddfleet.layouts.spmd.reading import Calls
from oddfleet.layouts.spmd.search.alternate import search
from oddfleet.layouts.spmd.search.placement import AXES, Axis, Placement, Ratios, Units
from oddfleet.layouts.spmd.search.prices import Figures
from oddfleet.layouts.spmd.search.problem import costs
from oddfleet.layouts.spmd.ways import Way, find_ways
from oddfleet.layouts.spmd.weigh import Weight, allowed, weigh
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import Collective
from oddfleet.spec.shares import normalise
from oddfleet.spec.spmd import SPMD
from oddfleet.spec.text import format_bytes


@dataclass(frozen=True)
class Strategy:
    ways: list[str]
    """Of the calls that aren't slight."""
    rows: int
    """Of the pass that it was made for."""
    timed_out: bool

    def fitted(self, graph: Calls, ways: Mapping[Call, list[Way]]) -> dict[Call, Way]:
        """At other sizes. Where a split doesn't carry over, as for a single row, the call runs whole."""
        names = dict(zip(graph.weighty, self.ways, strict=True))
        return {call: next((w for w in found if str(w) == names.get(call)), found[0]) for call, found in ways.items()}


@dataclass
class Decisions:
    """All that planning has settled."""

    figures: Figures
    ratios: dict[Axis, tuple[float, ...]]
    homes: dict[str, Placement]
    strategies: dict[str, Strategy]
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
            Figures(**figures),
            {axis: tuple(ratios) for axis, ratios in fields["ratios"].items()},
            {name: Placement(at[0], at[1], at[2], at[3] and Units(*at[3])) for name, at in fields["homes"].items()},
            {outline: Strategy(**strategy) for outline, strategy in fields["strategies"].items()},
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

    def ways(self, graph: Calls, rows: int) -> dict[Call, list[Way]]:
        found = find_ways(graph, rows, self.other_replicas)
        return {call: allowed(ways, self.weights, self.options) for call, ways in found.items()}

    def first(
        self,
        graph_of: Callable[[int], Calls],
        rows: int,
        fewest_rows: int,
        figures: Figures,
        shares: tuple[float, ...] | None,
    ) -> Decisions:
        """For a pass of `rows`, or of fewer if nothing else fits the memory."""
        deadline, all_rows = time.monotonic() + self.options.search_seconds, rows
        ratios = dict.fromkeys(AXES, shares or normalise(figures.flops_per_second))
        while True:
            decisions, missing = self._search(graph_of(rows), rows, figures, ratios, not shares, deadline)
            if not any(missing):
                return dataclasses.replace(decisions, most_rows=rows if rows < all_rows else None)
            if rows <= fewest_rows:
                raise self._no_room(missing, figures, any(s.timed_out for s in decisions.strategies.values()))
            rows = max((rows + 1) // 2, fewest_rows)

    def later(self, graph: Calls, rows: int, decisions: Decisions) -> Strategy:
        deadline = time.monotonic() + self.options.search_seconds
        (strategy,) = self._search(graph, rows, decisions.figures, decisions.ratios, False, deadline)[
            0
        ].strategies.values()
        return strategy

    def _search(
        self, graph: Calls, rows: int, figures: Figures, ratios: Ratios, free: bool, deadline: float
    ) -> tuple[Decisions, tuple[float, ...]]:
        weighed = weigh(graph, self.ways(graph, rows), self.weights, self.options)
        backward = sum(load.amount for cost in costs(weighed.problem, weighed.plain) if cost for load in cost.backward)
        figures = dataclasses.replace(figures, hidden_seconds=backward / sum(figures.flops_per_second))
        found = search(
            weighed.problem, figures, ratios, AXES if free else (), weighed.plain, deadline - time.monotonic()
        )
        ways = [str(way) for call, way in weighed.chosen(found.picks).items() if not call.slight]
        strategies = {self.name_of(graph): Strategy(ways, rows, found.timed_out)}
        decisions = Decisions(figures, dict(found.ratios), weighed.placements(found.picks), strategies)
        spent = [cost for cost in costs(weighed.problem, found.picks) if cost]
        all_rows = [load.amount for cost in spent for load in cost.memory if load.units and load.units.axis == "rows"]
        decisions.roomy = all(
            used + sum(all_rows) * (1 - ratio) <= budget
            for used, ratio, budget in zip(found.memory_bytes, found.ratios["rows"], figures.memory_bytes, strict=True)
        )
        return decisions, found.missing_bytes

    def _no_room(self, missing: tuple[float, ...], figures: Figures, timed_out: bool) -> Error:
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

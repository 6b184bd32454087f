"""The ways in which each call of a graph may run.

A rule says which dimensions are split together, but not in which units: the heads that a fused projection must keep
whole only show several views later. So splits start at the rows and at the products, and spread along the links.
"""

from collections import defaultdict
from typing import NamedTuple

from oddfleet.layouts.spmd.calls import Call, Operand, Traced
from oddfleet.layouts.spmd.reading import Calls
from oddfleet.layouts.spmd.rules.elementwise import rule_of
from oddfleet.layouts.spmd.rules.table import Linear, Link
from oddfleet.layouts.spmd.search.placement import FULL, PARTIAL, WHOLE, Placement, Units


class Way(NamedTuple):
    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    link: Link | None = None
    outer: int = 1
    units: Units | None = None

    def __str__(self) -> str:
        """It names no size that follows the batch, so it also finds this way at other shapes."""
        return f"{', '.join(map(str, self.inputs))} → {', '.join(map(str, self.outputs))}".strip()

    @property
    def splits_rows(self) -> bool:
        return self.units is not None and self.units.axis == "rows" and FULL not in self.inputs


def whole_way(call: Call) -> Way:
    inputs, pinned = len(call.inputs), call.writes or any(y.tensor.pinned for y in call.outputs)
    if call.random:  # Ranks would each draw other numbers. So one rank's draw counts, as the only term of a sum.
        return Way((WHOLE,) * inputs, tuple(WHOLE if y.tensor.pinned else PARTIAL for y in call.outputs))
    # The user's own backward need not be linear, so it must not be given a partial sum.
    at = FULL if call.is_function and not pinned and not call.slight else WHOLE
    return Way((at,) * inputs, (at,) * len(call.outputs))


def find_ways(graph: Calls, rows: int, other_replicas: bool) -> dict[Call, list[Way]]:
    """The first of each call's ways always works. With `other_replicas`, BatchNorm must take in their rows."""
    spread = _Spread(graph)
    spread.start_at_rows(rows)
    spread.start_at_products()
    ways, partial = {}, set()
    for call in graph.calls:
        found = [whole_way(call), *(split_way(call, call_link, *cut) for call_link, cut in spread.splits(call))]
        passing = [linear for linear in spread.linear[call] if any(x.tensor in partial for x in linear.operands)]
        found += [partial_way(call, linear) for linear in passing]
        if call.name == "batch_norm" and call["training"] and other_replicas:
            by_rows = spread.links[call][0]
            found = [way for way in found if way.link is by_rows and way.splits_rows]
            found = found or [split_way(call, by_rows, 1, Units("rows", by_rows.size))]
        elif call.slight or any(y.tensor.pinned for y in call.outputs):
            found = found[:1]
        elif call.writes:
            found = [way for way in found if way is found[0] or (way.link and way.link.writes)]
        ways[call] = found
        partial |= {y.tensor for way in found for y, at in zip(call.outputs, way.outputs, strict=True) if at == PARTIAL}
    return ways


def partial_way(call: Call, linear: Linear) -> Way:
    return Way(tuple(PARTIAL if x in linear.operands else WHOLE for x in call.inputs), (PARTIAL,) * len(call.outputs))


def split_way(call: Call, link: Link, outer: int, units: Units) -> Way:
    def split(x: Operand, otherwise: Placement) -> Placement:
        if x not in link.dims:
            return FULL if x is link.factored else otherwise
        dim, times = link.dims[x]
        return Placement("S", dim, times * outer, units)

    inputs, outputs = tuple(split(x, WHOLE) for x in call.inputs), tuple(split(y, PARTIAL) for y in call.outputs)
    return Way(inputs, outputs, link, outer, units)


class _Spread:
    def __init__(self, graph: Calls) -> None:
        self._graph = graph
        self.links: dict[Call, list[Link]] = {}
        self.linear: dict[Call, list[Linear]] = {}
        self._cuts: dict[tuple[Call, int], set[tuple[int, Units]]] = defaultdict(set)
        self._touching: dict[tuple[Traced, int], list[tuple[Call, int, int]]] = defaultdict(list)
        self._seen: set[tuple[Traced, int, int, Units]] = set()
        for call in graph.calls:
            found = list(rule.ways(call)) if (rule := rule_of(call)) and call.outputs else []
            self.links[call] = [way for way in found if isinstance(way, Link) and way.size]
            self.linear[call] = [way for way in found if isinstance(way, Linear)]
            for number, link in enumerate(self.links[call]):
                for x, (dim, times) in link.dims.items():
                    self._touching[x.tensor, dim].append((call, number, times))

    def splits(self, call: Call) -> list[tuple[Link, tuple[int, Units]]]:
        return [(link, cut) for number, link in enumerate(self.links[call]) for cut in sorted(self._cuts[call, number])]

    def start_at_rows(self, rows: int) -> None:
        """Also past an operator without a rule, where only sizes tell which dimension the rows may be."""
        unknown = [y.tensor for call in self._graph.calls if not self.links[call] for y in call.outputs]
        for tensor in [*self._graph.sources, *unknown] if rows > 1 else ():
            if "batch" in tensor.origins and (shape := list(tensor.value.shape)):
                dim = shape.index(rows) if rows in shape and shape[0] % rows else 0
                self._reach(tensor, dim, 1, Units("rows", rows))

    def start_at_products(self) -> None:
        for call in self._graph.calls:
            for number, link in enumerate(self.links[call]) if (rule := rule_of(call)) and rule.flops else ():
                origins = [x.tensor.origins for x in call.inputs if x in link.dims]
                of_weights = any("parameter" in each and "batch" not in each for each in origins)
                of_rows = any(units.axis == "rows" for _, units in self._cuts[call, number])
                if (of_weights or link.heads) and not of_rows and link.size > 1:
                    x, (dim, times) = next(iter(link.dims.items()))
                    self._reach(x.tensor, dim, times, Units("weights", link.size))

    def _reach(self, *first: object) -> None:
        waiting: list[tuple[Traced, int, int, Units]] = [first]  # type: ignore[list-item]
        while waiting:
            if (split := waiting.pop()) in self._seen:
                continue
            self._seen.add(split)
            tensor, dim, runs, units = split
            for call, number, times in self._touching[tensor, dim]:
                link, (outer, rest) = self.links[call][number], divmod(runs, times)
                if not rest and link.size % (outer * units.number) == 0 and (outer == 1 or not link.one_run):
                    self._cuts[call, number].add((outer, units))
                    waiting += [(x.tensor, at, each * outer, units) for x, (at, each) in link.dims.items()]

"""`Program`: one graph with a way for each call, at given ratios, as this rank runs it."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oddfleet.capture.graph import is_value
from oddfleet.layouts.spmd.calls import Call
from oddfleet.layouts.spmd.lower import lower
from oddfleet.layouts.spmd.reading import Calls
from oddfleet.layouts.spmd.rules.table import Surroundings
from oddfleet.layouts.spmd.search.placement import Units
from oddfleet.layouts.spmd.search.prices import Prices
from oddfleet.layouts.spmd.search.problem import costs
from oddfleet.layouts.spmd.ways import Way
from oddfleet.layouts.spmd.weigh import Weight, weigh
from oddfleet.rows.loss import Loss
from oddfleet.rows.tree import map_leaves
from oddfleet.spec.shares import normalise
from oddfleet.spec.spmd import SPMD


class Program:
    def __init__(
        self,
        graph: Calls,
        ways: Mapping[Call, Way],
        weights: Mapping[str, Weight],
        prices: Prices,
        around: Surroundings,
    ) -> None:
        self.graph, self.ways, self.prices, self._around = graph, ways, prices, around
        self.homes = {name: weight.placed for name, weight in weights.items() if weight.placed}
        weighed = weigh(graph, {call: [way] for call, way in ways.items()}, weights, SPMD())
        self.costs = [cost for cost in costs(weighed.problem, weighed.plain) if cost is not None]
        self.talks = any(cost.transfers for cost in self.costs) or any(
            call.is_hook or (call.random and call.writes) for call in ways
        )
        """Whether ranks wait for each other within a pass."""
        self.module = lower(graph, ways, self.homes, prices, around)

    def __call__(self, result: Loss, sources: Sequence[Tensor]) -> Loss:
        """`result` is the graph's, with this step's plain numbers. The mean and metrics are this rank's terms."""
        group = self._around.uneven.group
        with torch.autocast(group.device.type, enabled=False), torch.enable_grad():
            tensors = iter(self.module(*sources))
        if group.rank and isinstance(result.metrics, Mapping):
            result = result._replace(metrics={name: v if is_value(v) else 0 for name, v in result.metrics.items()})
        return Loss(*map_leaves(lambda _, leaf: next(tensors) if is_value(leaf) else leaf, tuple(result), "", is_value))

    @functools.cached_property
    def seconds(self) -> float:
        return self.prices.step_seconds(self.costs)

    @functools.cached_property
    def part_by_rows(self) -> float:
        """Of this rank's work in a pass, the part that grows with its rows."""
        loads = [load for cost in self.costs for load in cost.forward + cost.backward]
        by_rows = [load for load in loads if load.units and load.units.axis == "rows"]
        mine = [self.prices.by_rank(these)[self._around.uneven.group.rank] for these in (by_rows, loads)]
        return float(mine[0] / (mine[1] or 1))

    @functools.cached_property
    def work_shares(self) -> tuple[float, ...]:
        """Of the work that is split."""
        loads = [load for cost in self.costs for load in cost.forward + cost.backward if load.units]
        work = self.prices.by_rank(loads)
        return normalise(work.tolist() if work.any() else [1] * len(work))

    def own_rows(self, rows: int) -> int:
        return self.prices.counts(Units("rows", rows))[self._around.uneven.group.rank]

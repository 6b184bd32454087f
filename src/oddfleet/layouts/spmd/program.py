"""`Program`: one graph with a way for each call, at given ratios, as this rank runs it."""

import dataclasses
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
from oddfleet.layouts.spmd.search.prices import Prices, merged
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
        self.talks = any(cost.transfers for cost in self.costs)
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

    def seconds(self, flops_per_second: tuple[float, ...], passes: int) -> float:
        """Of a step."""
        prices = Prices(dataclasses.replace(self.prices.figures, flops_per_second=flops_per_second), self.prices.ratios)
        again = [cost._replace(update=(), summed_bytes=0) for cost in self.costs] if passes > 1 else []
        return prices.step_seconds(self.costs) + (passes - 1) * prices.step_seconds(again)

    @functools.cached_property
    def own_flops(self) -> tuple[float, float]:
        """This rank's work in a pass, and the part of it that grows with its rows."""
        loads = merged(load for cost in self.costs for load in cost.forward + cost.backward)
        by_rows = [load for load in loads if load.units and load.units.axis == "rows"]
        rank = self._around.uneven.group.rank
        return float(self.prices.by_rank(loads)[rank]), float(self.prices.by_rank(by_rows)[rank])

    @functools.cached_property
    def work_shares(self) -> tuple[float, ...]:
        """Of the work that is split."""
        loads = [load for cost in self.costs for load in cost.forward + cost.backward if load.units]
        work = self.prices.by_rank(loads)
        return normalise(work.tolist() if work.any() else [1] * len(work))

    def own_rows(self, rows: int) -> int:
        return self.prices.counts(Units("rows", rows))[self._around.uneven.group.rank]

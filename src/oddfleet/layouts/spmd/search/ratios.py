"""The best shard ratios for a given program: a linear program over the sum of its stages' slowest ranks."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from oddfleet.layouts.spmd.search.linear import LinearProgram
from oddfleet.layouts.spmd.search.placement import AXES, Axis, Ratios
from oddfleet.layouts.spmd.search.prices import Prices, merged, stages
from oddfleet.layouts.spmd.search.problem import Cost, Load
from oddfleet.spec.shares import normalise

_SCALE = 1e3
_DIGITS = 6


def best_ratios(costs: Sequence[Cost], prices: Prices, free: Collection[Axis], budgets: Sequence[float]) -> Ratios:
    """Axes that aren't free, or that the program doesn't use, keep the ratios of `prices`."""
    figures, counted = prices.figures, Counter(stages(costs))
    memory = merged(load for cost in costs for load in cost.memory)
    used = {load.units.axis for loads in [*counted, memory] for load in loads if load.units and load.amount}
    if not (axes := [axis for axis in AXES if axis in used and axis in free]):
        return prices.ratios
    program, unit, ranks = LinearProgram(), prices.step_seconds(costs) / _SCALE or 1, range(len(budgets))
    ratio = {axis: [program.variable() for _ in ranks] for axis in axes}
    largest = {axis: program.variable() for axis in axes}
    for axis in axes:
        program.require([(variable, 1) for variable in ratio[axis]], 1, 1)
        for variable in ratio[axis]:
            program.require([(largest[axis], 1), (variable, -1)], low=0)

    def at_most(bound: int, constant: float, loads: Iterable[Load], rank: int, scale: float) -> None:
        """That rank's part of the loads, over the scale, is at most the variable plus the constant."""
        terms = [(bound, -1.0)]
        for amount, units in loads:
            if units and units.axis in ratio:
                terms.append((ratio[units.axis][rank], amount / scale))
            else:
                constant -= amount / scale * prices.fractions(units)[rank]
        program.require(terms, high=constant)

    for stage, times in counted.items():
        slowest = program.variable(times)
        for rank in ranks:
            at_most(slowest, 0, stage, rank, figures.flops_per_second[rank] * unit)
    for transfer in (transfer for cost in costs for transfer in cost.transfers):
        if transfer.units and transfer.units.axis in ratio:
            program.prices[largest[transfer.units.axis]] += figures.line(transfer, prices.padded(transfer))[1] / unit

    slack, scale = {}, sum(load.amount for load in memory) / _SCALE or 1
    for rank in ranks:
        if budgets[rank] < math.inf:
            slack[missing := program.variable()] = 1.0
            at_most(missing, budgets[rank] / scale, memory, rank, scale)
    if (values := program.solve(slack).values) is None:
        return prices.ratios
    return {**prices.ratios, **{axis: normalise(values[ratio[axis]].round(_DIGITS).clip(0).tolist()) for axis in axes}}

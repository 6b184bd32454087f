"""The cheapest program at given ratios, as an integer program.

A binary variable picks each option. For each reading of a tensor, a variable for each pair of placements carries the
producer's pick to the reader's, which keeps the relaxation tight. Each rank's memory is one row.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy

from oddfleet.layouts.spmd.search.linear import LinearProgram
from oddfleet.layouts.spmd.search.placement import Placement
from oddfleet.layouts.spmd.search.prices import EXPOSED, Prices, Vector
from oddfleet.layouts.spmd.search.problem import Choice, Cost, Extent, Picks, Problem, conversion

_FOLD_FROM = 120  # With fewer choices, repeated blocks may each go their own way.
_SCALE = 1e4  # The solver's tolerances are absolute, so a step is made to cost about this much.

_End = tuple[int, int]
"""A choice, and the number of one of its inputs or outputs."""


def choose(problem: Problem, prices: Prices, usual_seconds: float, seconds: float) -> tuple[Picks | None, bool]:
    """Also whether the time ran out. If no program fits the memory, the one that lacks least."""
    choices, leaders = problem.choices, _leaders(problem.choices)
    program, unit = LinearProgram(), usual_seconds / _SCALE
    memory: list[tuple[int, Vector]] = []
    summing: list[tuple[int, float]] = []
    seconds_of, convert = functools.cache(prices.seconds), functools.cache(conversion)

    def paying(cost: Cost, times: int, binary: bool = False) -> int:
        variable = program.variable(times * seconds_of(cost) / unit, binary=binary)
        memory.append((variable, times * prices.by_rank(cost.memory)))
        summing.append((variable, times * prices.figures.summing_seconds(cost.summed_bytes) / unit))
        return variable

    picked = {}
    for leader, times in Counter(leaders).items():
        picked[leader] = [paying(option.cost, times, binary=True) for option in choices[leader].options]
        program.require([(variable, 1) for variable in picked[leader]], 1, 1)

    def by_placement(end: _End, side: str) -> dict[Placement, list[tuple[int, float]]]:
        terms: dict[Placement, list[tuple[int, float]]] = defaultdict(list)
        for option, variable in zip(choices[end[0]].options, picked[end[0]], strict=True):
            terms[getattr(option, side)[end[1]]].append((variable, -1))
        return terms

    for (tensor, producer, readers), times in _flows(problem, leaders).items():
        shared: dict[tuple[Placement, Placement], int] = {}
        for reader in readers:
            olds, news = by_placement(producer, "outputs"), by_placement(reader, "inputs")
            for old, new in [(old, new) for old in olds for new in news]:
                if (cost := convert(tensor, old, new)) is None:
                    continue
                pair = paying(cost, times) if len(readers) == 1 else program.variable()
                if len(readers) > 1 and old != new:
                    if (old, new) not in shared:
                        shared[old, new] = paying(cost, times)
                    program.require([(shared[old, new], 1), (pair, -1)], low=0)
                olds[old].append((pair, 1))
                news[new].append((pair, 1))
            for terms in [*olds.values(), *news.values()]:
                program.require(terms, 0, 0)

    exposed = program.variable(1)
    program.require([(exposed, -1), *((variable, EXPOSED * part) for variable, part in summing)], high=0)
    program.require([(exposed, -1), *summing], high=prices.figures.hidden_seconds / unit)

    slack, most = {}, numpy.sum([size for _, size in memory], axis=0)
    for rank, budget in enumerate(prices.figures.memory_bytes):
        if most[rank] > budget:
            scale = most[rank] / _SCALE
            slack[missing := program.variable()] = most[rank] / most.max()
            terms = [(variable, size[rank] / scale) for variable, size in memory]
            program.require([(missing, -1), *terms], high=budget / scale)

    values, timed_out = program.solve(slack, seconds)
    return None if values is None else tuple(int(values[picked[leader]].argmax()) for leader in leaders), timed_out


def _leaders(choices: Sequence[Choice]) -> list[int]:
    """For each choice, the first of those that must pick alike."""
    if len(choices) < _FOLD_FROM:
        return list(range(len(choices)))
    first: dict[Hashable, int] = {}
    return [
        index if choice.role is None else first.setdefault((choice.role, choice.options), index)
        for index, choice in enumerate(choices)
    ]


def _flows(problem: Problem, leaders: Sequence[int]) -> Counter[tuple[Extent, _End, tuple[_End, ...]]]:
    """Each tensor with its producer and its readers, and how many are alike in these."""
    producers: dict[int, _End] = {}
    readers: dict[int, dict[_End, None]] = defaultdict(dict)
    for choice, leader in zip(problem.choices, leaders, strict=True):
        producers |= {tensor: (leader, place) for place, tensor in enumerate(choice.outputs)}
        for place, tensor in enumerate(choice.inputs):
            readers[tensor][leader, place] = None
    return Counter((problem.tensors[tensor], producers[tensor], tuple(ends)) for tensor, ends in readers.items())

"""The search: the best program for the ratios, then the best ratios for the program, until neither gains."""

import contextlib
import ctypes
import functools
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from oddfleet.config.shares import normalise
from oddfleet.layouts.spmd.problem import (
    AXES,
    EXPOSED,
    Choice,
    Cost,
    Extent,
    FleetFigures,
    Load,
    Picks,
    Prices,
    Problem,
    RatioAxis,
    Ratios,
    TensorPlacement,
    Vector,
    conversion,
    costs,
    merged,
    stages,
)

# A linear program, with integer variables or without, written a row at a time and solved by HiGHS.

_GAP = 1e-6
_TIME_LIMIT = 1  # The solver's status.


class Solution(NamedTuple):
    values: NDArray[numpy.float64] | None
    timed_out: bool


class LinearProgram:
    """Minimises over variables that are 0 or more."""

    def __init__(self) -> None:
        self.prices: list[float] = []
        self._binary: list[bool] = []
        self._entries: list[tuple[int, int, float]] = []
        self._limits: list[tuple[float, float]] = []

    def variable(self, price: float = 0.0, *, binary: bool = False) -> int:
        self.prices.append(price)
        self._binary.append(binary)
        return len(self.prices) - 1

    def require(self, terms: Iterable[tuple[int, float]], low: float = -math.inf, high: float = math.inf) -> None:
        self._entries += [(len(self._limits), variable, factor) for variable, factor in terms if factor]
        self._limits.append((low, high))

    def solve(self, slack: Mapping[int, float], seconds: float = math.inf) -> Solution:
        """With the slack variables at 0. If that is impossible, with their weighted sum as small as can be."""
        from scipy.optimize import Bounds, LinearConstraint, milp  # Slow to import, and only one rank searches.
        from scipy.sparse import csr_array

        rows, columns, factors = zip(*self._entries, strict=True)
        places = numpy.array([rows, columns], dtype=numpy.int32)
        matrix = csr_array((factors, tuple(places)), shape=(len(self._limits), len(self.prices)))
        constraints = LinearConstraint(matrix, *zip(*self._limits, strict=True))
        options = {"mip_rel_gap": _GAP} | ({"time_limit": max(seconds, 0)} if seconds < math.inf else {})
        prices = numpy.array(self.prices)
        upper = numpy.where(self._binary, 1, math.inf)

        def attempt(prices: NDArray[numpy.float64], most_slack: float) -> Solution:
            upper[list(slack)] = most_slack
            with _quiet():
                bounds = Bounds(0, upper)
                answer = milp(prices, integrality=self._binary, bounds=bounds, constraints=constraints, options=options)
            return Solution(answer.x, answer.status == _TIME_LIMIT)

        solution = attempt(prices, 0)
        if solution.values is None and not solution.timed_out and slack:
            prices = numpy.zeros_like(prices)
            prices[list(slack)] = list(slack.values())
            return attempt(prices, math.inf)
        return solution


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Some builds of HiGHS print a line of their own when they repair a solution, which would land in users' output."""
    flush = ctypes.CDLL(None).fflush
    output = os.dup(1)
    try:
        flush(None)
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(output, 1)
        os.close(output)


_FOLD_FROM = 120  # With fewer choices, repeated blocks may each go their own way.
_SCALE = 1e4  # The solver's tolerances are absolute, so a step is made to cost about this much.

_End = tuple[int, int]
"""A choice, and the number of one of its inputs or outputs."""


def choose(problem: Problem, prices: Prices, usual_seconds: float, seconds: float) -> tuple[Picks | None, bool]:
    """The cheapest program at given ratios, as an integer program.

    A binary variable picks each option. For each reading of a tensor, a variable for each pair of placements carries
    the producer's pick to the reader's, which keeps the relaxation tight. Each rank's memory is one row. Also whether
    the time ran out. If no program fits the memory, the one that lacks least.
    """
    choices = problem.choices
    leaders = _leaders(problem.choices)
    program = LinearProgram()
    unit = usual_seconds / _SCALE
    memory: list[tuple[int, Vector]] = []
    summing: list[tuple[int, float]] = []
    seconds_of = functools.cache(prices.seconds)
    convert = functools.cache(conversion)

    def paying(cost: Cost, times: int, binary: bool = False) -> int:
        variable = program.variable(times * seconds_of(cost) / unit, binary=binary)
        memory.append((variable, times * prices.by_rank(cost.memory)))
        summing.append((variable, times * prices.figures.summing_seconds(cost.summed_bytes) / unit))
        return variable

    picked = {}
    for leader, times in Counter(leaders).items():
        picked[leader] = [paying(option.cost, times, binary=True) for option in choices[leader].options]
        program.require([(variable, 1) for variable in picked[leader]], 1, 1)

    def by_placement(end: _End, side: str) -> dict[TensorPlacement, list[tuple[int, float]]]:
        terms: dict[TensorPlacement, list[tuple[int, float]]] = defaultdict(list)
        for option, variable in zip(choices[end[0]].options, picked[end[0]], strict=True):
            terms[getattr(option, side)[end[1]]].append((variable, -1))
        return terms

    for (tensor, producer, readers), times in _flows(problem, leaders).items():
        shared: dict[tuple[TensorPlacement, TensorPlacement], int] = {}
        for reader in readers:
            olds = by_placement(producer, "outputs")
            news = by_placement(reader, "inputs")
            for old, new in [(old, new) for old in olds for new in news]:
                cost = convert(tensor, old, new)
                if cost is None:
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

    slack = {}
    most = numpy.sum([size for _, size in memory], axis=0)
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


# The best shard ratios for a given program: a linear program over the sum of its stages' slowest ranks.

_RATIO_SCALE = 1e3
_DIGITS = 6


def best_ratios(costs: Sequence[Cost], prices: Prices, free: Collection[RatioAxis], budgets: Sequence[float]) -> Ratios:
    """Axes that aren't free, or that the program doesn't use, keep the ratios of `prices`."""
    figures = prices.figures
    counted = Counter(stages(costs))
    memory = merged(load for cost in costs for load in cost.memory)
    used = {load.units.axis for loads in [*counted, memory] for load in loads if load.units and load.amount}
    axes = [axis for axis in AXES if axis in used and axis in free]
    if not axes:
        return prices.ratios
    program = LinearProgram()
    unit = prices.step_seconds(costs) / _RATIO_SCALE or 1
    ranks = range(len(budgets))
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

    slack = {}
    scale = sum(load.amount for load in memory) / _RATIO_SCALE or 1
    for rank in ranks:
        if budgets[rank] < math.inf:
            slack[missing := program.variable()] = 1.0
            at_most(missing, budgets[rank] / scale, memory, rank, scale)
    values = program.solve(slack).values
    if values is None:
        return prices.ratios
    return {**prices.ratios, **{axis: normalise(values[ratio[axis]].round(_DIGITS).clip(0).tolist()) for axis in axes}}


_MOST_ROUNDS = 6
_ROUNDING_ATTEMPTS = 4


class SearchResult(NamedTuple):
    picks: Picks
    ratios: Ratios
    seconds: float
    memory_bytes: tuple[float, ...]
    missing_bytes: tuple[float, ...]
    timed_out: bool = False

    def order(self) -> tuple[float, float]:
        return sum(self.missing_bytes), self.seconds


def search(
    problem: Problem, figures: FleetFigures, start: Ratios, free: Collection[RatioAxis], plain: Picks, seconds: float
) -> SearchResult:
    """`plain` is a valid program to begin with. The result is never predicted to be slower."""
    deadline = time.monotonic() + seconds
    best = balanced(problem, plain, Prices(figures, start), free)
    prices = Prices(figures, start)
    seen = {plain}
    last = None
    for _ in range(_MOST_ROUNDS):
        picks = None
        timed_out = True
        left = deadline - time.monotonic()
        if left > 0:
            picks, timed_out = choose(problem, prices, best.seconds or 1, left)
        found = best if picks is None or picks in seen else balanced(problem, picks, prices, free)
        best = min(best, found, key=SearchResult.order)
        if timed_out:
            return best._replace(timed_out=True)
        if found.ratios == prices.ratios or (last and found.order() >= last.order()):
            break
        prices = Prices(figures, found.ratios)
        last = found
        seen.add(found.picks)
    return best


def balanced(problem: Problem, picks: Picks, prices: Prices, free: Collection[RatioAxis]) -> SearchResult:
    """A program at its best ratios. Rounding to whole units may undo their gain, or overfill a rank."""
    spent = [cost for cost in costs(problem, picks) if cost is not None]

    def at(ratios: Ratios) -> SearchResult:
        these = Prices(prices.figures, ratios)
        memory = these.memory_bytes(spent).tolist()
        missing = these.missing_bytes(spent).tolist()
        return SearchResult(picks, ratios, these.step_seconds(spent), tuple(memory), tuple(missing))

    candidates = [at(prices.ratios)]
    budgets = numpy.array(prices.figures.memory_bytes, dtype=float)
    for attempt in range(_ROUNDING_ATTEMPTS):
        candidates.append(at(best_ratios(spent, prices, free, budgets.tolist())))
        if not any(candidates[-1].missing_bytes) or candidates[-1] == candidates[-2]:
            break
        budgets -= numpy.array(candidates[-1].missing_bytes) * 2**attempt
    return min(reversed(candidates), key=SearchResult.order)

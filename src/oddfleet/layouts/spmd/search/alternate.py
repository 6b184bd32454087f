"""The search: the best program for the ratios, then the best ratios for the program, until neither gains."""

import time
from collections.abc import Collection
from typing import NamedTuple

import numpy

from oddfleet.layouts.spmd.search.choose import choose
from oddfleet.layouts.spmd.search.placement import Axis, Ratios
from oddfleet.layouts.spmd.search.prices import Figures, Prices
from oddfleet.layouts.spmd.search.problem import Picks, Problem, costs
from oddfleet.layouts.spmd.search.ratios import best_ratios

_MOST_ROUNDS = 6
_ROUNDING_ATTEMPTS = 4


class Found(NamedTuple):
    picks: Picks
    ratios: Ratios
    seconds: float
    memory_bytes: tuple[float, ...]
    missing_bytes: tuple[float, ...]
    timed_out: bool = False

    def order(self) -> tuple[float, float]:
        return sum(self.missing_bytes), self.seconds


def search(
    problem: Problem, figures: Figures, start: Ratios, free: Collection[Axis], plain: Picks, seconds: float
) -> Found:
    """`plain` is a valid program to begin with. The result is never predicted to be slower."""
    deadline = time.monotonic() + seconds
    best = balanced(problem, plain, Prices(figures, start), free)
    prices, seen, last = Prices(figures, start), {plain}, None
    for _ in range(_MOST_ROUNDS):
        picks, timed_out = None, True
        if (left := deadline - time.monotonic()) > 0:
            picks, timed_out = choose(problem, prices, best.seconds or 1, left)
        found = best if picks is None or picks in seen else balanced(problem, picks, prices, free)
        best = min(best, found, key=Found.order)
        if timed_out:
            return best._replace(timed_out=True)
        if found.ratios == prices.ratios or (last and found.order() >= last.order()):
            break
        prices, last = Prices(figures, found.ratios), found
        seen.add(found.picks)
    return best


def balanced(problem: Problem, picks: Picks, prices: Prices, free: Collection[Axis]) -> Found:
    """A program at its best ratios. Rounding to whole units may undo their gain, or overfill a rank."""
    spent = [cost for cost in costs(problem, picks) if cost is not None]

    def at(ratios: Ratios) -> Found:
        these = Prices(prices.figures, ratios)
        memory, missing = these.memory_bytes(spent).tolist(), these.missing_bytes(spent).tolist()
        return Found(picks, ratios, these.step_seconds(spent), tuple(memory), tuple(missing))

    candidates, budgets = [at(prices.ratios)], numpy.array(prices.figures.memory_bytes, dtype=float)
    for attempt in range(_ROUNDING_ATTEMPTS):
        candidates.append(at(best_ratios(spent, prices, free, budgets.tolist())))
        if not any(candidates[-1].missing_bytes) or candidates[-1] == candidates[-2]:
            break
        budgets -= numpy.array(candidates[-1].missing_bytes) * 2**attempt
    return min(reversed(candidates), key=Found.order)

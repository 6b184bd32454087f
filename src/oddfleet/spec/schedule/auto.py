"""`auto`: a schedule built from each stage's passes, each link's delay and each device's memory.

Every stage runs its warm-up forwards, and then B and F by turns; `gaps.py` places the Ws. That leaves the depths of
the warm-ups. The first stage goes as deep as its memory allows, since nobody waits for its Bs, and the last needs only
one forward. Those between start from the time that a microbatch takes to come back, and move while that helps.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

from oddfleet.spec.errors import Error
from oddfleet.spec.schedule.costs import Costs, fits
from oddfleet.spec.schedule.gaps import Draft, fill_gaps
from oddfleet.spec.schedule.named import STRAIGHT_KINDS, named_schedule, numbered
from oddfleet.spec.schedule.orders import Schedule
from oddfleet.spec.schedule.simulate import simulate

Depths = tuple[int, ...]

_MOST_TRIALS = 24
_ROUNDING = 1 + 1e-9
_AS_FAST = 1.0001  # Among drafts that are this close, the smallest bubble wins.


def auto_schedule(microbatches: int, costs: Costs, warmup: int | None = None) -> Schedule:
    """The fastest that was found, and never slower than a named schedule of one chunk a device that fits."""
    devices = tuple(range(len(costs.forward)))
    least = _least_seconds(microbatches, costs) * _ROUNDING
    draft = _search(microbatches, costs, _limits(microbatches, costs, warmup), least)
    orders = tuple(
        numbered(((cast(Any, letter), stage) for letter in letters), microbatches)
        for stage, letters in enumerate(draft.letters)
    )
    best, seconds = Schedule("auto", orders, devices, microbatches, joined=False), draft.seconds
    for kind in STRAIGHT_KINDS if seconds > least else ():
        # The same order is no slower when a gradient leaves before its W.
        rival = replace(best, orders=named_schedule(kind, len(devices), microbatches, warmup).orders)
        timeline = simulate(rival, costs)
        if timeline.fits and timeline.seconds * _ROUNDING < seconds:
            best, seconds = rival, timeline.seconds
    return best


def bounded_seconds(microbatches: int, costs: Costs) -> float:
    """Near those of `auto_schedule`, without building it. A stage that holds few microbatches waits for each lap."""
    seconds, lap = _least_seconds(microbatches, costs), 0.0
    there = [0.0, *accumulate(f + d for f, d in zip(costs.forward, costs.delay, strict=False))]
    for stage in reversed(range(len(costs.forward))):
        lap += costs.forward[stage] + costs.backward[stage] + 2 * (*costs.delay, 0)[stage]
        spare = costs.memory[stage] - max(costs.held[stage], costs.kept[stage])
        if spare < 0:
            return math.inf
        depth = 1 + int(min(spare / (costs.held[stage] or 1), microbatches))
        seconds = max(seconds, there[stage] + microbatches / depth * (lap + costs.weight[stage]))
    return seconds


def _search(microbatches: int, costs: Costs, limits: Depths, least: float) -> Draft:
    drafts: dict[Depths, Draft] = {}

    def best_with(candidates: Iterable[Depths]) -> Depths:
        for depths in (_within(candidate, limits) for candidate in candidates):
            if depths not in drafts and len(drafts) < _MOST_TRIALS:
                drafts[depths] = fill_gaps(depths, microbatches, costs)
        return min(drafts, key=lambda depths: _rank(drafts[depths]))

    best, previous = best_with(_guesses(costs)), None
    while best != previous and drafts[best].seconds > least:
        best, previous = best_with(_neighbours(best)), best
    variants = [drafts[best], fill_gaps(best, microbatches, costs, for_span=True)]
    if drafts[best].seconds > least:
        variants += [fill_gaps(best, microbatches, costs, slack=slack) for slack in (-math.inf, math.inf)]
    fastest = min(draft.seconds for draft in variants)
    return min((d for d in variants if d.seconds <= fastest * _AS_FAST), key=lambda draft: _rank(draft)[::-1])


def _rank(draft: Draft) -> tuple[float, float]:
    """Rounded, so that the order of a sum breaks no tie."""
    return float(f"{draft.seconds:.9e}"), float(f"{draft.span:.9e}")


def _limits(microbatches: int, costs: Costs, warmup: int | None) -> Depths:
    """The deepest warm-up of each stage."""
    limits = []
    for stage, (held, kept, memory) in enumerate(zip(costs.held, costs.kept, costs.memory, strict=True)):
        needs = [(depth - 1) * held + max(held, kept) for depth in range(1, microbatches + 1)]
        least = min(warmup or 1, microbatches) if stage == 0 else 1
        if not fits(needs[least - 1], memory):
            what, fix = (f"a warm-up of {least}", "a shorter one") if least > 1 else ("one microbatch", "smaller ones")
            raise Error(
                f"Stage {stage} needs {needs[least - 1]:g} of memory for {what}, and may hold {memory:g}. "
                f"Allow more memory, or use {fix}."
            )
        limits.append(least if warmup and stage == 0 else sum(fits(need, memory) for need in needs))
    return tuple(accumulate(limits, min))


def _within(depths: Iterable[int], limits: Depths) -> Depths:
    """No stage can run more forwards than the one before has given it."""
    allowed = [max(1, min(depth, limit)) for depth, limit in zip(depths, limits, strict=True)]
    allowed[-1], allowed[0] = 1, limits[0]
    return tuple(accumulate(allowed, min))


def _guesses(costs: Costs) -> Iterator[Depths]:
    """The forwards that fit into the wait for the first B, or that keep the slowest stage or link busy later on."""
    stages = range(len(costs.forward))
    delays = list(map(max, costs.delay, costs.occupied))
    laps = [sum(costs.forward[s:]) + sum(costs.backward[s + 1 :]) + 2 * sum(delays[s:]) for s in stages]
    arriving = [max(costs.forward[: s + 1] + costs.occupied[:s]) or math.inf for s in stages]
    period = max(*map(sum, zip(costs.forward, costs.backward, costs.weight, strict=True)), *costs.occupied, 0)
    yield tuple(math.ceil(lap / pace - 1e-9) for lap, pace in zip(laps, arriving, strict=True))
    yield tuple(math.floor(lap / pace + 1e-9) for lap, pace in zip(laps, arriving, strict=True))
    for extra in (1, 0):
        yield tuple(extra + math.ceil((laps[s] + costs.backward[s]) / (period or math.inf)) for s in stages)


def _neighbours(depths: Depths) -> Iterator[Depths]:
    for stage in range(1, len(depths) - 1):
        for change in (1, -1, max(2, depths[stage] // 2), -max(2, depths[stage] // 3)):
            depth = depths[stage] + change
            yield (*(max(earlier, depth) for earlier in depths[:stage]), depth, *depths[stage + 1 :])


def _least_seconds(microbatches: int, costs: Costs) -> float:
    """No schedule is faster. Each stage has all its work to do, and its last B has yet to reach the first stage."""
    delays = list(map(max, costs.delay, costs.occupied))
    bounds = []
    for s, (forward, backward, weight) in enumerate(zip(costs.forward, costs.backward, costs.weight, strict=True)):
        there, back = sum(costs.forward[:s]) + sum(delays[:s]), sum(costs.backward[:s]) + sum(delays[:s])
        bounds.append(there + microbatches * (forward + backward) + max(microbatches * weight, back + costs.weight[0]))
    lap = sum(costs.forward) + sum(costs.backward) + 2 * sum(delays) + costs.weight[0]
    return max(*bounds, lap + (microbatches - 1) * max(costs.occupied, default=0))

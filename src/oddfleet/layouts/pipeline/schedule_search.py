"""`auto`: a schedule built from each stage's passes, each link's delay and each device's memory.

Every stage runs its warm-up forwards, and then B and F by turns; the Ws fill the gaps. That leaves the depths of
the warm-ups. The first stage goes as deep as its memory allows, since nobody waits for its Bs, and the last needs only
one forward. Those between start from the time that a microbatch takes to come back, and move while that helps.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, cast

from oddfleet.config.errors import Error
from oddfleet.config.options import SCHEDULES, check_positive
from oddfleet.layouts.pipeline import schedule

# Where the Ws go, once each stage's warm-up depth has fixed the order of its Fs and Bs.
#
# A waiting W runs when memory is full, or when the next F or B has no input yet. If it is longer than that gap, it
# delays the pass, and whatever depends on it; if it is put off, its stage ends later. The lesser harm wins.


class ScheduleDraft(NamedTuple):
    seconds: float
    span: float
    """The longest of one stage, from its first pass to its last."""
    letters: tuple[str, ...]


DraftStep = tuple[bool, int, int]
"""Whether it is an F or a B, its stage, and its microbatch."""


def fill_gaps(
    depths: Sequence[int], microbatches: int, costs: schedule.PassCosts, *, slack: float = 0, for_span: bool = False
) -> ScheduleDraft:
    """Aims at an early end, or `for_span` at short spans. A W that does `slack` more harm than waiting still runs."""
    steps = _steps(depths, microbatches)
    starts = accumulate((sum(pair) for pair in zip(costs.forward, costs.delay, strict=False)), initial=0.0)
    grace = list(starts) if for_span else [0.0] * len(depths)
    return _place(steps, _tails(steps, microbatches, costs, grace), microbatches, costs, grace, slack)


def _steps(depths: Sequence[int], microbatches: int) -> list[DraftStep]:
    """All Fs and Bs, each after those that it needs. Depths must not rise from stage to stage."""
    steps = []
    for turn in range(-depths[0], microbatches):
        if turn >= 0:
            steps += [(False, stage, turn) for stage in reversed(range(len(depths)))]
        steps += [(True, stage, turn + depth) for stage, depth in enumerate(depths) if 0 <= turn + depth < microbatches]
    return steps


def _tails(steps: list[DraftStep], microbatches: int, costs: schedule.PassCosts, grace: list[float]) -> list[float]:
    """For each step, the least time from its start to the last end, where each stage's end counts `grace` earlier."""
    stages = len(costs.forward)
    delay = list(map(max, costs.delay, costs.occupied))
    own = [-seconds for seconds in grace]  # The stage's work that can't come before the step.
    of_stage = own.copy()
    of_pass = [[[0.0] * microbatches for _ in range(stages)] for _ in range(2)]
    of_link = [[0.0] * stages for _ in range(2)]
    tails = []
    for is_forward, stage, microbatch in reversed(steps):
        seconds = costs.forward[stage] if is_forward else costs.backward[stage]
        own[stage] += seconds if is_forward else seconds + costs.weight[stage]
        after = of_stage[stage]
        target, cut = (stage + 1, stage) if is_forward else (stage - 1, stage - 1)
        if 0 <= target < stages:
            queue = of_link[is_forward][cut] + costs.occupied[cut]
            of_link[is_forward][cut] = max(queue, delay[cut] + of_pass[is_forward][target][microbatch])
            after = max(after, of_link[is_forward][cut])
        of_stage[stage] = of_pass[is_forward][stage][microbatch] = max(own[stage], seconds + after)
        tails.append(of_stage[stage])
    return tails[::-1]


def _place(
    steps: list[DraftStep],
    tails: list[float],
    microbatches: int,
    costs: schedule.PassCosts,
    grace: list[float],
    slack: float,
) -> ScheduleDraft:
    stages = len(costs.forward)
    delay = list(map(max, costs.delay, costs.occupied))
    left = [microbatches * sum(passes) for passes in zip(costs.forward, costs.backward, costs.weight, strict=True)]
    now = [0.0] * stages
    amount = [0.0] * stages
    waiting = [0] * stages
    arrivals = [[[0.0] * microbatches for _ in range(stages)] for _ in range(2)]
    link_free = [[0.0] * stages for _ in range(2)]
    letters = [""] * stages
    for (is_forward, stage, microbatch), tail in zip(steps, tails, strict=True):
        ready = arrivals[is_forward][stage][microbatch]
        time = now[stage]
        weight = costs.weight[stage]
        kept = costs.kept[stage]
        amount[stage] += costs.held[stage] if is_forward else kept - costs.held[stage]
        while waiting[stage] and (
            time + weight <= ready
            or (time < ready and time + weight + tail <= ready + left[stage] - grace[stage] + slack)
            or not schedule.fits(amount[stage], costs.memory[stage])
        ):
            time += weight
            left[stage] -= weight
            amount[stage] -= kept
            waiting[stage] -= 1
            letters[stage] += "W"
        seconds = costs.forward[stage] if is_forward else costs.backward[stage]
        now[stage] = time = max(time, ready) + seconds
        left[stage] -= seconds
        waiting[stage] += not is_forward
        letters[stage] += "F" if is_forward else "B"
        target, cut = (stage + 1, stage) if is_forward else (stage - 1, stage - 1)
        if 0 <= target < stages:
            start = max(time, link_free[is_forward][cut])
            link_free[is_forward][cut] = start + costs.occupied[cut]
            arrivals[is_forward][target][microbatch] = start + delay[cut]
    ends = [now[stage] + waiting[stage] * costs.weight[stage] for stage in range(stages)]
    span = max(end - firsts[0] for end, firsts in zip(ends, arrivals[True], strict=True))
    return ScheduleDraft(
        max(ends), span, tuple(order + "W" * count for order, count in zip(letters, waiting, strict=True))
    )


Depths = tuple[int, ...]

_MOST_TRIALS = 24
_ROUNDING = 1 + 1e-9
_AS_FAST = 1.0001  # Among drafts that are this close, the smallest bubble wins.


def auto_schedule(microbatches: int, costs: schedule.PassCosts, warmup: int | None = None) -> schedule.Schedule:
    """The fastest that was found, and never slower than a named schedule of one chunk a device that fits."""
    devices = tuple(range(len(costs.forward)))
    least = _least_seconds(microbatches, costs) * _ROUNDING
    draft = _search(microbatches, costs, _limits(microbatches, costs, warmup), least)
    orders = tuple(
        schedule.numbered(((cast(Any, letter), stage) for letter in letters), microbatches)
        for stage, letters in enumerate(draft.letters)
    )
    best = schedule.Schedule("auto", orders, devices, microbatches, joined=False)
    seconds = draft.seconds
    for kind in schedule.STRAIGHT_KINDS if seconds > least else ():
        # The same order is no slower when a gradient leaves before its W.
        rival = replace(best, orders=schedule.named_schedule(kind, len(devices), microbatches, warmup).orders)
        timeline = schedule.simulate(rival, costs)
        if timeline.fits and timeline.seconds * _ROUNDING < seconds:
            best = rival
            seconds = timeline.seconds
    return best


def bounded_seconds(microbatches: int, costs: schedule.PassCosts) -> float:
    """Near those of `auto_schedule`, without building it. A stage that holds few microbatches waits for each lap."""
    seconds = _least_seconds(microbatches, costs)
    lap = 0.0
    there = [0.0, *accumulate(f + d for f, d in zip(costs.forward, costs.delay, strict=False))]
    for stage in reversed(range(len(costs.forward))):
        lap += costs.forward[stage] + costs.backward[stage] + 2 * (*costs.delay, 0)[stage]
        spare = costs.memory[stage] - max(costs.held[stage], costs.kept[stage])
        if spare < 0:
            return math.inf
        depth = 1 + int(min(spare / (costs.held[stage] or 1), microbatches))
        seconds = max(seconds, there[stage] + microbatches / depth * (lap + costs.weight[stage]))
    return seconds


def _search(microbatches: int, costs: schedule.PassCosts, limits: Depths, least: float) -> ScheduleDraft:
    drafts: dict[Depths, ScheduleDraft] = {}

    def best_with(candidates: Iterable[Depths]) -> Depths:
        for depths in (_within(candidate, limits) for candidate in candidates):
            if depths not in drafts and len(drafts) < _MOST_TRIALS:
                drafts[depths] = fill_gaps(depths, microbatches, costs)
        return min(drafts, key=lambda depths: _rank(drafts[depths]))

    best = best_with(_guesses(costs))
    previous = None
    while best != previous and drafts[best].seconds > least:
        best, previous = best_with(_neighbours(best)), best
    variants = [drafts[best], fill_gaps(best, microbatches, costs, for_span=True)]
    if drafts[best].seconds > least:
        variants += [fill_gaps(best, microbatches, costs, slack=slack) for slack in (-math.inf, math.inf)]
    fastest = min(draft.seconds for draft in variants)
    return min((d for d in variants if d.seconds <= fastest * _AS_FAST), key=lambda draft: _rank(draft)[::-1])


def _rank(draft: ScheduleDraft) -> tuple[float, float]:
    """Rounded, so that the order of a sum breaks no tie."""
    return float(f"{draft.seconds:.9e}"), float(f"{draft.span:.9e}")


def _limits(microbatches: int, costs: schedule.PassCosts, warmup: int | None) -> Depths:
    """The deepest warm-up of each stage."""
    limits = []
    for stage, (held, kept, memory) in enumerate(zip(costs.held, costs.kept, costs.memory, strict=True)):
        needs = [(depth - 1) * held + max(held, kept) for depth in range(1, microbatches + 1)]
        least = min(warmup or 1, microbatches) if stage == 0 else 1
        if not schedule.fits(needs[least - 1], memory):
            what, fix = (f"a warm-up of {least}", "a shorter one") if least > 1 else ("one microbatch", "smaller ones")
            raise Error(
                f"Stage {stage} needs {needs[least - 1]:g} of memory for {what}, and may hold {memory:g}. "
                f"Allow more memory, or use {fix}."
            )
        limits.append(least if warmup and stage == 0 else sum(schedule.fits(need, memory) for need in needs))
    return tuple(accumulate(limits, min))


def _within(depths: Iterable[int], limits: Depths) -> Depths:
    """No stage can run more forwards than the one before has given it."""
    allowed = [max(1, min(depth, limit)) for depth, limit in zip(depths, limits, strict=True)]
    allowed[-1] = 1
    allowed[0] = limits[0]
    return tuple(accumulate(allowed, min))


def _guesses(costs: schedule.PassCosts) -> Iterator[Depths]:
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


def _least_seconds(microbatches: int, costs: schedule.PassCosts) -> float:
    """No schedule is faster. Each stage has all its work to do, and its last B has yet to reach the first stage."""
    delays = list(map(max, costs.delay, costs.occupied))
    bounds = []
    for s, (forward, backward, weight) in enumerate(zip(costs.forward, costs.backward, costs.weight, strict=True)):
        there, back = sum(costs.forward[:s]) + sum(delays[:s]), sum(costs.backward[:s]) + sum(delays[:s])
        bounds.append(there + microbatches * (forward + backward) + max(microbatches * weight, back + costs.weight[0]))
    lap = sum(costs.forward) + sum(costs.backward) + 2 * sum(delays) + costs.weight[0]
    return max(*bounds, lap + (microbatches - 1) * max(costs.occupied, default=0))


def make_schedule(
    kind: str, stages: int, microbatches: int, costs: schedule.PassCosts, warmup: int | None = None
) -> schedule.Schedule:
    """`warmup` is the number of forwards that the first chunk runs before its first B.

    Only `auto` reads the costs, and raises if nothing fits their memory. Whether another kind fits, `simulate` says.
    """
    if kind not in SCHEDULES and "F" not in kind:
        raise Error(f"Unknown schedule '{kind}'. The schedules are {', '.join(SCHEDULES)}.")
    for name, count in (("stages", stages), ("microbatches", microbatches), ("warmup", warmup)):
        check_positive(name, count, whole=True)
    if kind == "auto":
        return auto_schedule(microbatches, costs, warmup)
    if kind not in SCHEDULES:
        return schedule.written_schedule(kind, microbatches)
    return schedule.named_schedule(kind, stages, microbatches, warmup)

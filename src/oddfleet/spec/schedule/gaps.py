"""Where the Ws go, once each stage's warm-up depth has fixed the order of its Fs and Bs.

A waiting W runs when memory is full, or when the next F or B has no input yet. If it is longer than that gap, it
delays the pass, and whatever depends on it; if it is put off, its stage ends later. The lesser harm wins.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from oddfleet.spec.schedule.costs import Costs, fits


class Draft(NamedTuple):
    seconds: float
    span: float
    """The longest of one stage, from its first pass to its last."""
    letters: tuple[str, ...]


Step = tuple[bool, int, int]
"""Whether it is an F or a B, its stage, and its microbatch."""


def fill_gaps(
    depths: Sequence[int], microbatches: int, costs: Costs, *, slack: float = 0, for_span: bool = False
) -> Draft:
    """Aims at an early end, or `for_span` at short spans. A W that does `slack` more harm than waiting still runs."""
    steps = _steps(depths, microbatches)
    starts = accumulate((sum(pair) for pair in zip(costs.forward, costs.delay, strict=False)), initial=0.0)
    grace = list(starts) if for_span else [0.0] * len(depths)
    return _place(steps, _tails(steps, microbatches, costs, grace), microbatches, costs, grace, slack)


def _steps(depths: Sequence[int], microbatches: int) -> list[Step]:
    """All Fs and Bs, each after those that it needs. Depths must not rise from stage to stage."""
    steps = []
    for turn in range(-depths[0], microbatches):
        if turn >= 0:
            steps += [(False, stage, turn) for stage in reversed(range(len(depths)))]
        steps += [(True, stage, turn + depth) for stage, depth in enumerate(depths) if 0 <= turn + depth < microbatches]
    return steps


def _tails(steps: list[Step], microbatches: int, costs: Costs, grace: list[float]) -> list[float]:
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
    steps: list[Step], tails: list[float], microbatches: int, costs: Costs, grace: list[float], slack: float
) -> Draft:
    stages = len(costs.forward)
    delay = list(map(max, costs.delay, costs.occupied))
    left = [microbatches * sum(passes) for passes in zip(costs.forward, costs.backward, costs.weight, strict=True)]
    now, amount, waiting = [0.0] * stages, [0.0] * stages, [0] * stages
    arrivals = [[[0.0] * microbatches for _ in range(stages)] for _ in range(2)]
    link_free = [[0.0] * stages for _ in range(2)]
    letters = [""] * stages
    for (is_forward, stage, microbatch), tail in zip(steps, tails, strict=True):
        ready, time = arrivals[is_forward][stage][microbatch], now[stage]
        weight, kept = costs.weight[stage], costs.kept[stage]
        amount[stage] += costs.held[stage] if is_forward else kept - costs.held[stage]
        while waiting[stage] and (
            time + weight <= ready
            or (time < ready and time + weight + tail <= ready + left[stage] - grace[stage] + slack)
            or not fits(amount[stage], costs.memory[stage])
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
    return Draft(max(ends), span, tuple(order + "W" * count for order, count in zip(letters, waiting, strict=True)))

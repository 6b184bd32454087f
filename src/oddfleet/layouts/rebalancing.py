"""Following the ranks' speeds. It is a pure function of timings that all ranks get, so they decide alike.

`SampleBalancer` moves samples, which costs nothing. A layout that moves weights keeps a `PaceWindow`, looks for a
better placement by its own cost model, and takes that if it `pays_off`.

A rank needs lead + samples · pace seconds for a step, and the best shares make that equal on all. New shares are judged
against the present ones on each recent step's own timings, so whatever slows all ranks alike cancels. They are taken
if they would have won clearly on each of the last few steps, or slightly but steadily over many.
"""

import dataclasses
import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oddfleet.config.shares import Split, normalise, split_samples
from oddfleet.data.stats import StepStats

_SETTLING_STEPS, _DOUBTFUL_STEPS = 4, 9
_MOST_POOLED = 1.25
_FEW_STEPS, _CLEAR_GAIN = 6, 0.06
_MANY_STEPS = 24
_SLIGHT_GAIN = 0.025
_STANDARD_ERRORS = 3.5
_TRIAL_COST = 0.02  # The part of the time that may go to finding out whether an idle rank has recovered.
_TRIAL_STEPS = (8, 500)
_SHORTEST_SECONDS = 1e-7


class PaceWindow:
    """Some measure of each rank's speed, over the latest steps."""

    def __init__(self, steps: int) -> None:
        self._steps: deque[Sequence[float | None]] = deque(maxlen=steps)

    @property
    def is_full(self) -> bool:
        return len(self._steps) == self._steps.maxlen

    @property
    def latest(self) -> Sequence[float | None]:
        return self._steps[-1]

    def add(self, paces: Sequence[float | None]) -> None:
        """None for a rank that did too little to tell."""
        self._steps.append(paces)

    def clear(self) -> None:
        self._steps.clear()

    def typical(self, middle: Callable[[list[float]], float] = statistics.median) -> list[float | None]:
        known = ([pace for pace in column if pace] for column in zip(*self._steps, strict=True))
        return [middle(paces) if paces else None for paces in known]

    def has_drifted(self, ranks: Sequence[int], factor: float) -> bool:
        """Whether one of these ranks was beyond another by that factor, in every step."""
        pairs = itertools.permutations(ranks, 2)
        return any(all((step[a] or 1) > factor * (step[b] or 1) for step in self._steps) for a, b in pairs)


def pays_off(now_seconds: float, then_seconds: float, moving_seconds: float, steps: float, least_gain: float) -> bool:
    """Whether a move gains more than noise could, and makes up for its own time within so many steps."""
    gain_seconds = now_seconds - then_seconds
    return gain_seconds > least_gain * now_seconds and gain_seconds * steps > moving_seconds


@dataclass(frozen=True)
class _Timing:
    samples: int
    paces: tuple[float, ...]
    """Seconds a sample, at the first batch's size. For a rank that had no samples, the last known."""
    growth: float
    leads: tuple[float, ...] | None


class SampleBalancer:
    def __init__(self, ranks: int, fixed: tuple[float, ...] | None) -> None:
        self.shares = fixed or normalise([1] * ranks)
        self.compute_seconds: float | None = None
        """What the slowest rank is expected to need for a step under these shares."""
        self._fixed = fixed is not None
        self._history: deque[_Timing] = deque(maxlen=_MANY_STEPS)
        self._paces: list[float | None] = [None] * ranks
        self._idle_steps = [0] * ranks
        self._steps = 0
        self._revised = False

    def start(self, paces: Sequence[float | None], samples: int) -> None:
        """From the dry run's timings."""
        self._paces = list(paces)
        if known := [pace for pace in paces if pace]:
            self._adopt([_Timing(samples, tuple(pace or max(known) for pace in paces), 1.0, None)])

    def split(self, samples: int, training: bool = True) -> Split:
        counts = list(split_samples(samples, self.shares))
        for rank in range(len(counts)) if training and not self._fixed else ():
            if not counts[rank] and max(counts) > 1 and self._due_for_trial(rank):
                counts[counts.index(max(counts))] -= 1
                counts[rank] = 1
        return tuple(counts)

    def observe(self, rank_stats: Sequence[StepStats]) -> None:
        for rank, stats in enumerate(rank_stats):
            self._idle_steps[rank] = 0 if stats.samples else self._idle_steps[rank] + 1
            if stats.samples:
                self._paces[rank] = max(stats.busy_seconds, _SHORTEST_SECONDS) / (stats.samples * stats.growth)
        slowest = max(pace for pace in self._paces if pace)
        leads = tuple(stats.lead_seconds for stats in rank_stats if stats.lead_seconds is not None)
        self._history.append(
            _Timing(
                samples=sum(stats.samples for stats in rank_stats),
                paces=tuple(pace or slowest for pace in self._paces),
                growth=max(stats.growth for stats in rank_stats),
                leads=leads if len(leads) == len(rank_stats) else None,
            )
        )
        self._steps += 1
        recent = list(self._history)[-_FEW_STEPS:]
        if self._steps <= _SETTLING_STEPS:
            self._adopt(_at_their_best(recent))
        elif not self._fixed and (window := self._window_that_gains(recent)):
            self._adopt(window)
            self._history = deque(recent, maxlen=_MANY_STEPS)
            self._revised = True
        elif not self._fixed and (window := self._second_thoughts()):
            self._adopt(window)
            self._revised = True
        else:
            self._predict(recent)

    def _window_that_gains(self, recent: list[_Timing]) -> list[_Timing] | None:
        if len(recent) == _FEW_STEPS and min(self._gains(recent)) > _CLEAR_GAIN:
            return recent
        if len(self._history) == _MANY_STEPS and self._steps % _FEW_STEPS == 0:
            gains = self._gains(list(self._history))
            error = statistics.stdev(gains) / math.sqrt(len(gains))
            if statistics.fmean(gains) > max(_SLIGHT_GAIN, _STANDARD_ERRORS * error):
                return list(self._history)
        return None

    def _second_thoughts(self) -> list[_Timing] | None:
        """A rank may have been slowed all through the first steps. One fast step soon after proves that."""
        if self._steps > _DOUBTFUL_STEPS or self._revised:
            return None
        window = _at_their_best(list(self._history))
        return window if min(self._gains(window)) > _CLEAR_GAIN else None

    def _gains(self, window: Sequence[_Timing]) -> list[float]:
        shares = _best_shares(window)
        leads = _leads(window)
        return [1 - _seconds(shares, timing, leads) / _seconds(self.shares, timing, leads) for timing in window]

    def _adopt(self, window: Sequence[_Timing]) -> None:
        if not self._fixed:
            self.shares = _best_shares(window)
        self._predict(window)

    def _predict(self, window: Sequence[_Timing]) -> None:
        self.compute_seconds = _seconds(self.shares, _typical(window), _leads(window))

    def _due_for_trial(self, rank: int) -> bool:
        pace = self._paces[rank]
        delay = pace / self.compute_seconds - 1 if pace and self.compute_seconds else 0
        fewest, most = _TRIAL_STEPS
        return self._idle_steps[rank] >= min(max(delay / _TRIAL_COST, fewest), most)


def _typical(window: Sequence[_Timing]) -> _Timing:
    paces = tuple(statistics.median(column) for column in zip(*(timing.paces for timing in window), strict=True))
    samples = statistics.median_high(timing.samples for timing in window)
    return _Timing(samples, paces, statistics.median(timing.growth for timing in window), None)


def _at_their_best(window: Sequence[_Timing]) -> list[_Timing]:
    """From a few steps only. Noise can only slow a step, so each rank's best counts.

    A rank whose best is within a faster rank's usual can't be told from that one, and gets the same pace.
    """
    best = [min(column) for column in zip(*(timing.paces for timing in window), strict=True)]
    usual = _typical(window).paces
    leader = None
    for rank in sorted(range(len(best)), key=best.__getitem__):
        if leader is None or best[rank] > min(usual[leader], _MOST_POOLED * best[leader]):
            leader = rank
        best[rank] = best[leader]
    return [dataclasses.replace(timing, paces=tuple(best)) for timing in window]


def _leads(window: Sequence[_Timing]) -> tuple[float, ...]:
    """The least of each rank, since the user's loop now and then does much more between steps."""
    known = [timing.leads for timing in window if timing.leads]
    return tuple(map(min, zip(*known, strict=True))) if known else (0.0,) * len(window[0].paces)


def _seconds(shares: Sequence[float], timing: _Timing, leads: Sequence[float]) -> float:
    split = split_samples(timing.samples, shares)
    return max(
        lead + samples * pace * timing.growth for lead, samples, pace in zip(leads, split, timing.paces, strict=True)
    )


def _best_shares(window: Sequence[_Timing]) -> tuple[float, ...]:
    typical = _typical(window)
    leads = _leads(window)
    speeds = {rank: 1 / (pace * typical.growth) for rank, pace in enumerate(typical.paces)}
    while True:
        finish = (typical.samples + sum(leads[rank] * speed for rank, speed in speeds.items())) / sum(speeds.values())
        latest = max(speeds, key=lambda rank: leads[rank])
        if leads[latest] < finish or len(speeds) == 1:
            break
        del speeds[latest]
    shares = normalise([max(finish - lead, 1e-12) * speeds.get(rank, 0) for rank, lead in enumerate(leads)])
    # Say so if a rank is too slow for even one sample. In a batch with fewer samples than ranks, that proves nothing.
    split = split_samples(max(typical.samples, 2 * len(shares)), shares)
    return normalise([share if samples else 0 for share, samples in zip(shares, split, strict=True)])

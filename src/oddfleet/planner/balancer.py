"""`LoadBalancer`: how many samples of a batch go where. It follows the timings that every rank gets, and sends nothing.

Samples go to takers: workers, or whole replicas under a layout whose ranks work on the same samples.
"""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from oddfleet.config.shares import Split, split_samples
from oddfleet.config.topology import Topology
from oddfleet.config.units import format_seconds
from oddfleet.data.stats import StepStats, merged
from oddfleet.layouts.rebalancing import SampleBalancer

T = TypeVar("T")


class LoadBalancer:
    def __init__(self, topology: Topology, rank: int, *, by_replica: bool) -> None:
        self._workers = topology.workers
        self._takers = topology.replicas if by_replica else [(worker,) for worker in range(len(self._workers))]
        worker = self._workers.index(rank) if rank in self._workers else None
        self.taker = next((number for number, workers in enumerate(self._takers) if worker in workers), None)
        """This rank's entry in a `Split`."""
        fixed = topology.shares and tuple(map(math.fsum, self._by_taker(topology.shares)))
        self.balance = SampleBalancer(len(self._takers), fixed)

    def start(self, paces: Sequence[float | None], samples: int) -> None:
        """Set the shares from the seconds of a sample on each rank of the fleet."""
        together = self._by_taker([paces[rank] or 0 for rank in self._workers])
        self.balance.start([max(paces) or None for paces in together], samples)

    def observe(self, rank_stats: Sequence[StepStats]) -> None:
        """Of all ranks of the fleet."""
        together = self._by_taker([rank_stats[rank] for rank in self._workers])
        self.balance.observe([merged(each) for each in together])

    def split_within(self, samples: int, place: int, count: int) -> Split:
        """All samples to a run of `count` takers, in which this rank's has that `place`."""
        assert self.taker is not None
        shares = self.balance.shares
        first = self.taker - place
        own = shares[first : first + count]
        counts = split_samples(samples, own if any(own) else [1] * count)
        return (0,) * first + counts + (0,) * (len(shares) - first - count)

    def worker_shares(self, within_takers: Sequence[float] | None) -> list[float]:
        """From the fractions of a taker's work, for one taker or for each in turn."""
        parts = itertools.cycle(within_takers or ())
        shares = {
            worker: share * next(parts, 1 / len(workers))
            for share, workers in zip(self.balance.shares, self._takers, strict=True)
            for worker in workers
        }
        return [shares[worker] for worker in sorted(shares)]

    def _by_taker(self, values: Sequence[T]) -> list[Sequence[T]]:
        return [[values[worker] for worker in workers] for workers in self._takers]


_STEPS = 20
MUCH_SLOWER = 1.5
_LEAST_SECONDS = 0.05  # Less than this is not worth the user's attention.


class _Step(NamedTuple):
    seconds: float
    predicted_seconds: float
    busy_seconds: Sequence[float]
    lead_seconds: Sequence[float]


class SlowdownWatch:
    """Noticing that steps stay much slower than their plan predicted, and saying where the time goes."""

    def __init__(self, predicted_seconds: float, names: Sequence[str]) -> None:
        self._predicted_seconds = predicted_seconds
        self._names = names
        self._slow: deque[_Step] = deque(maxlen=_STEPS)
        self._first_samples: int | None = None
        self._has_spoken = False
        self.blames_the_script = False
        """Whether its message says that the time goes between the passes, which no other plan would change."""

    @property
    def seconds(self) -> float:
        """Of a slow step, at the first batch's size."""
        return statistics.median(step.seconds / step.predicted_seconds for step in self._slow) * self._predicted_seconds

    def observe(self, seconds: float, rank_stats: Sequence[StepStats]) -> str | None:
        """A step, with all ranks' statistics. Returns a message once, when it completes a long run of slow ones."""
        samples = sum(stats.samples for stats in rank_stats)
        self._first_samples = self._first_samples or samples
        size = samples * max(stats.growth for stats in rank_stats) / (self._first_samples or 1)
        predicted = self._predicted_seconds * max(size, 1)
        if seconds < max(MUCH_SLOWER * predicted, predicted + _LEAST_SECONDS):
            self._slow.clear()
        else:
            leads = [stats.lead_seconds or 0 for stats in rank_stats]
            self._slow.append(_Step(seconds, predicted, [stats.busy_seconds for stats in rank_stats], leads))
        if self._has_spoken or len(self._slow) < _STEPS:
            return None
        self._has_spoken = True
        return self._explain()

    def _explain(self) -> str:
        seconds = statistics.median(step.seconds for step in self._slow)
        predicted = statistics.median(step.predicted_seconds for step in self._slow)
        busy = [statistics.median(own) for own in zip(*(step.busy_seconds for step in self._slow), strict=True)]
        leads = [statistics.median(own) for own in zip(*(step.lead_seconds for step in self._slow), strict=True)]
        half = (seconds - predicted) / 2
        if max(busy) - predicted > half:
            cause = (
                f"Rank {self._names[busy.index(max(busy))]} computes for {format_seconds(max(busy))} of it. Another "
                "program may be using that device, or it may be throttled or short of memory."
            )
        elif max(leads) - min(leads) > half or min(leads) > predicted + half:
            self.blames_the_script = True
            cause = (
                f"Rank {self._names[leads.index(max(leads))]} spends {format_seconds(max(leads))} between two steps' "
                "passes, in the optimizer and in your loop. Data may load slowly there."
            )
        else:
            cause = (
                f"No rank computes for more than {format_seconds(max(busy))} of it, so the rest goes to transfers. A "
                "link is slower than it was measured to be; `oddfleet probe` shows which."
            )
        return f"Steps take {format_seconds(seconds)}, and the plan predicted {format_seconds(predicted)}. {cause}"

"""Noticing that steps stay much slower than their plan predicted, and saying where the time goes."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from oddfleet.spec.tally import Tally
from oddfleet.spec.text import format_seconds

_STEPS = 20
_MUCH_SLOWER = 1.5
_LEAST_SECONDS = 0.05  # Less than this is not worth the user's attention.


class _Step(NamedTuple):
    seconds: float
    predicted_seconds: float
    busy_seconds: Sequence[float]
    lead_seconds: Sequence[float]


class Watch:
    def __init__(self, predicted_seconds: float, names: Sequence[str]) -> None:
        self._predicted_seconds, self._names = predicted_seconds, names
        self._slow: deque[_Step] = deque(maxlen=_STEPS)
        self._first_rows: int | None = None
        self._has_spoken = False

    def observe(self, seconds: float, tallies: Sequence[Tally]) -> str | None:
        """A step, with all ranks' tallies. Returns a message once, when it completes a long run of slow ones."""
        rows = sum(tally.rows for tally in tallies)
        self._first_rows = self._first_rows or rows
        size = rows * max(tally.growth for tally in tallies) / (self._first_rows or 1)
        predicted = self._predicted_seconds * max(size, 1)
        if seconds < max(_MUCH_SLOWER * predicted, predicted + _LEAST_SECONDS):
            self._slow.clear()
        else:
            leads = [tally.lead_seconds or 0 for tally in tallies]
            self._slow.append(_Step(seconds, predicted, [tally.busy_seconds for tally in tallies], leads))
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
            cause = (
                f"Rank {self._names[leads.index(max(leads))]} spends {format_seconds(max(leads))} between two steps' "
                "passes, in the optimizer and in your loop. Data may load slowly there."
            )
        else:
            cause = (
                f"No rank computes for more than {format_seconds(max(busy))} of it, so the rest goes to transfers. A "
                "link is slower than it was measured to be; `oddfleet probe` shows which."
            )
        return (
            f"Steps take {format_seconds(seconds)}, and the plan predicted {format_seconds(predicted)}. {cause} If "
            "that is to stay, save and start again, and the fleet is measured anew."
        )

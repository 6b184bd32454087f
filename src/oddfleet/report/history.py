"""The lines of `metrics.jsonl`, boiled down as they come, so that a report costs the same after any number of steps.

A line may come from a damaged file. Whatever in it is not of the expected kind counts as missing.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from oddfleet.config.results import StepResult

T = TypeVar("T")

_MOST_BUCKETS = 256
_SETTLING_STEPS = 4  # After a start they are slow, and shares still move.
_LARGEST = 1e100  # A run that gets here has diverged, and sums of such numbers would overflow.
_BY_RANK = ("seconds", "sync_seconds", "wait_seconds", "between_seconds", "bytes_sent", "messages_sent")


class RunPosition(NamedTuple):
    """How far a run has come. The time runs only while it trains, and the bytes are the main rank's."""

    step: float = 0
    seconds: float = 0
    bytes_sent: float = 0


@dataclass
class StepBucket:
    """Some steps in a row."""

    steps: int = 0
    skipped: int = 0
    lowest: float = _LARGEST
    highest: float = -_LARGEST
    """Of the losses."""
    shares: object = None
    """Of the last step, in any unit."""
    sums: dict[str, list[float]] = field(default_factory=dict)
    """Each figure's sum and count."""

    def mean(self, name: str) -> float | None:
        return self.sums[name][0] / self.sums[name][1] if name in self.sums else None

    @property
    def position(self) -> RunPosition:
        """Of its middle."""
        return RunPosition(*(self.mean(f"at/{name}") or 0 for name in RunPosition._fields))


@dataclass
class Stretch:
    """Sums over steps with the same layout, sync and number of ranks."""

    own: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The main rank's, over `steps`."""
    steps: int = 0
    by_rank: dict[str, list[float]] = field(default_factory=dict)
    """Over `rank_steps`, since these come late."""
    rank_steps: float = 0
    common_wait_seconds: float = 0
    predicted_seconds: float = 0
    predicted_steps: int = 0
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=1000))
    """The main rank's latest seconds between steps."""

    def add_ranks(self, entry: Mapping[str, Any]) -> None:
        new = {name: numbers(entry.get(name)) for name in _BY_RANK}
        steps = number(entry.get("steps")) or 0
        ranks = len((self.by_rank or new)["seconds"])
        if steps > 0 and ranks and all(len(values) == ranks for values in new.values()):
            for name, values in new.items():
                self.by_rank[name] = [a + b for a, b in zip(self.by_rank.get(name, [0] * ranks), values, strict=True)]
            self.rank_steps += steps
            self.common_wait_seconds += number(entry.get("common_wait_seconds")) or 0


STEP_KEYS = {
    *("step", "rows", "between_seconds", "start", "predicted_seconds", "shares", "ranks"),
    *StepResult.__annotations__,
}
_OF_EVALUATIONS = ("eval_loss", "eval_ema_loss", "eval_local_loss")
_MOST_LOGGED = 512


class RunHistory:
    def __init__(self) -> None:
        self.buckets: list[StepBucket] = []
        self.position = RunPosition()
        self.evaluations: dict[str, dict[RunPosition, float]] = {}
        """Of `eval_loss`, `eval_ema_loss` and `eval_local_loss`."""
        self.logged: dict[str, dict[RunPosition, float]] = {}
        """The figures of `Trainer.log`. Of one that is logged very often, ever fewer are kept."""
        self._strides: dict[str, int] = {}
        self.distances: dict[RunPosition, float] = {}
        self.restarts: list[RunPosition] = []
        self.start: Mapping[str, Any] = {}
        """The layout, the sync and the number of ranks, as of the latest start."""
        self.peak_bytes: list[float] = []
        self._early = Stretch()
        self._settled = Stretch()
        self._width, self._since_start = 1, 0
        self._shares: object = None

    @property
    def typical(self) -> Stretch:
        """Without the first steps after each start, if there are enough others."""
        return self._settled if self._settled.steps > 1 else self._early

    def add(self, line: Mapping[str, Any]) -> None:
        """A step's line, or what an evaluation adds to one."""
        step = number(line.get("step"))
        if step is None:
            return
        if "loss" in line:
            self._add_step(step, line)
        at = RunPosition(step, *self.position[1:])
        for name in _OF_EVALUATIONS:
            if name in line and (loss := number(line[name])) is not None:
                self.evaluations.setdefault(name, {})[at] = loss
        for name in ("diagnostics", "eval_diagnostics"):
            distance = number(_table(line, name).get("consensus_distance"))
            if distance is not None:
                self.distances[at] = distance
        for name, value in line.items():
            if name not in STEP_KEYS and name not in _OF_EVALUATIONS and (figure := number(value)) is not None:
                self._add_logged(name, at, figure)

    def _add_logged(self, name: str, at: RunPosition, figure: float) -> None:
        points = self.logged.setdefault(name, {})
        stride = self._strides.get(name, 0)
        if not points or at.step - next(reversed(points)).step >= stride:
            points[at] = figure
        if len(points) > _MOST_LOGGED:
            kept = list(points)[::2]
            self.logged[name] = {place: points[place] for place in kept}
            self._strides[name] = int(kept[-1].step - kept[0].step) // len(kept)

    def _add_step(self, step: float, line: Mapping[str, Any]) -> None:
        if start := _table(line, "start"):
            self._restart(start)
        given = {**_table(line, "diagnostics"), **line}
        own = {name: max(number(given.get(name)) or 0, 0) for name in _BY_RANK}
        _, seconds, bytes_sent = self.position
        seconds = seconds + own["seconds"] + own["between_seconds"]
        bytes_sent = bytes_sent + own["bytes_sent"]
        self.position = RunPosition(step, seconds, bytes_sent)
        self._since_start = self._since_start + 1

        stretch = self._settled if self._since_start > _SETTLING_STEPS else self._early
        stretch.steps += 1
        stretch.gaps.append(own["between_seconds"])
        for name, value in own.items():
            stretch.own[name] += value
        if predicted := number(line.get("predicted_seconds")):
            stretch.predicted_seconds += predicted
            stretch.predicted_steps += 1
        if entry := _table(line, "ranks"):  # It tells of the steps before this one.
            (self._settled if self._since_start > _SETTLING_STEPS + 1 else self._early).add_ranks(entry)
            self.peak_bytes = numbers(entry.get("peak_bytes"))

        figures = {"at/step": step, "at/seconds": seconds, "at/bytes_sent": bytes_sent}
        for name in ("loss", "seconds", "predicted_seconds"):
            figure = number(line.get(name))
            if figure is not None:
                figures[name] = figure
        for name, metric in _table(line, "metrics").items():
            figure = number(metric)
            if figure is not None:
                figures[f"metrics/{name}"] = figure
        self._shares = line.get("shares", self._shares)
        self._fill(figures, line.get("skipped") is True or "loss" not in figures, self._shares or line.get("rows"))

    def _restart(self, start: Mapping[str, Any]) -> None:
        if self.buckets:
            self.restarts.append(self.position)
        if start != self.start:
            self._early = Stretch()
            self._settled = Stretch()
            self.peak_bytes = []
        self.start = start
        self._since_start = 0
        self._shares = None

    def _fill(self, figures: Mapping[str, float], skipped: bool, shares: object) -> None:
        if not self.buckets or self.buckets[-1].steps == self._width:
            if len(self.buckets) == _MOST_BUCKETS:
                self.buckets = [merged(self.buckets[first : first + 2]) for first in range(0, _MOST_BUCKETS, 2)]
                self._width *= 2
            self.buckets.append(StepBucket())
        bucket = self.buckets[-1]
        bucket.steps = bucket.steps + 1
        bucket.skipped = bucket.skipped + skipped
        bucket.shares = shares
        if "loss" in figures:
            bucket.lowest = min(bucket.lowest, figures["loss"])
            bucket.highest = max(bucket.highest, figures["loss"])
        for name, value in figures.items():
            _add(bucket.sums, name, value, 1)


def merged(buckets: Sequence[StepBucket]) -> StepBucket:
    whole = StepBucket()
    for bucket in buckets:
        whole.steps = whole.steps + bucket.steps
        whole.skipped = whole.skipped + bucket.skipped
        whole.lowest = min(whole.lowest, bucket.lowest)
        whole.highest = max(whole.highest, bucket.highest)
        whole.shares = bucket.shares
        for name, (total, count) in bucket.sums.items():
            _add(whole.sums, name, total, count)
    return whole


def thinned(items: Sequence[T], most: float) -> Sequence[T]:
    """Some that are evenly apart, with the last."""
    return items[:: -math.ceil(len(items) / max(most, 1))][::-1] if items else items


def number(value: object) -> float | None:
    """None unless it is a finite one."""
    return float(value) if isinstance(value, int | float) and -_LARGEST < value < _LARGEST else None


def numbers(values: object) -> list[float]:
    """Of 0 or more. Empty unless it is a list."""
    return [max(number(value) or 0, 0) for value in values] if isinstance(values, list | tuple) else []


def _table(line: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = line.get(name)
    return value if isinstance(value, dict) else {}


def _add(sums: dict[str, list[float]], name: str, total: float, count: float) -> None:
    if pair := sums.get(name):
        pair[0] += total
        pair[1] += count
    else:
        sums[name] = [total, count]

"""The simulator: checks a schedule, and times it with every pass as early as its device and its input allow.

A transfer occupies neither device. Those in one direction between two devices queue behind each other.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from oddfleet.spec.errors import Error
from oddfleet.spec.schedule.costs import Costs, fits
from oddfleet.spec.schedule.orders import Action, Schedule


class Pass(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    passes: tuple[tuple[Pass, ...], ...]
    """One a device, in its order. The first starts at 0."""
    peaks: tuple[float, ...]
    """The most memory that each device holds."""
    fits: bool
    """Whether every peak is within its device's memory."""

    @property
    def seconds(self) -> float:
        return max(passes[-1].end for passes in self.passes)

    @property
    def busy_seconds(self) -> tuple[float, ...]:
        return tuple(sum(end - start for _, start, end in passes) for passes in self.passes)

    @property
    def bubble(self) -> float:
        """1 − the busiest device's work / the longest span of one device, from its first pass to its last."""
        span = max(passes[-1].end - passes[0].start for passes in self.passes)
        return max(0.0, 1 - max(self.busy_seconds) / span) if span else 0.0


def simulate(schedule: Schedule, costs: Costs) -> Timeline:
    _check_passes(schedule)
    peaks = tuple(_peak(order, costs) for order in schedule.orders)
    return Timeline(_time(schedule, costs), peaks, all(map(fits, peaks, costs.memory)))


def _check_passes(schedule: Schedule) -> None:
    seen: dict[tuple[str, int], list[int]] = defaultdict(list)
    for device, order in enumerate(schedule.orders):
        if not order:
            raise Error(f"The schedule gives device {device} nothing to do.")
        for place, (kind, chunk, microbatch) in enumerate(order):
            if not 0 <= chunk < len(schedule.devices) or schedule.devices[chunk] != device:
                raise Error(f"The schedule runs chunk {chunk} on device {device}, which doesn't hold it.")
            if schedule.joined and kind == "W" and order[place - 1] != ("B", chunk, microbatch):
                raise Error(f"The schedule joins B and W, but parts them for microbatch {microbatch} of chunk {chunk}.")
            seen[kind, chunk].append(microbatch)
    for chunk in range(len(schedule.devices)):
        for letter in "FBW":
            if seen[letter, chunk] != list(range(schedule.microbatches)):
                raise Error(
                    f"Chunk {chunk} must run {letter} once for each of {schedule.microbatches} microbatches, in order, "
                    f"but the schedule has {seen[letter, chunk]}."
                )


def _peak(order: tuple[Action, ...], costs: Costs) -> float:
    change = {"F": costs.held, "B": [k - h for k, h in zip(costs.kept, costs.held, strict=True)]}
    change["W"] = [-kept for kept in costs.kept]
    amount = peak = 0.0
    for kind, chunk, _ in order:
        amount += change[kind][chunk]
        peak = max(peak, amount)
    return peak


def _time(schedule: Schedule, costs: Costs) -> tuple[tuple[Pass, ...], ...]:
    devices, last = schedule.devices, len(schedule.devices) - 1
    seconds = {"F": costs.forward, "B": costs.backward, "W": costs.weight}
    sends_gradient = "W" if schedule.joined else "B"
    ready = {("F", 0, microbatch): 0.0 for microbatch in range(schedule.microbatches)}
    link_free: dict[tuple[int, int], float] = defaultdict(float)
    passes: list[list[Pass]] = [[] for _ in schedule.orders]

    def arrival(source: int, target: int, sent: float) -> float:
        link, cut = (devices[source], devices[target]), min(source, target)
        if link[0] == link[1]:
            return sent
        start = max(sent, link_free[link])
        link_free[link] = start + costs.occupied[cut]
        return start + max(costs.delay[cut], costs.occupied[cut])

    def advance(order: tuple[Action, ...], done: list[Pass]) -> bool:
        before = len(done)
        while len(done) < len(order) and (action := order[len(done)]) in ready:
            kind, chunk, microbatch = action
            start = max(ready[action], done[-1].end if done else 0.0)
            end = start + seconds[kind][chunk]
            done.append(Pass(action, start, end))
            if kind == "F" and chunk < last:
                ready["F", chunk + 1, microbatch] = arrival(chunk, chunk + 1, end)
            elif kind != "W":
                ready["B" if kind == "F" else "W", chunk, microbatch] = end
            if kind == sends_gradient and chunk > 0:
                ready["B", chunk - 1, microbatch] = arrival(chunk, chunk - 1, end)
        return len(done) > before

    while sum(map(advance, schedule.orders, passes)):
        pass
    stuck = [
        "device {} waits to run {} of chunk {} for microbatch {}".format(device, *order[len(done)])
        for device, (order, done) in enumerate(zip(schedule.orders, passes, strict=True))
        if len(done) < len(order)
    ]
    if stuck:
        raise Error(f"The schedule deadlocks: {'; '.join(stuck)}.")
    return tuple(map(tuple, passes))

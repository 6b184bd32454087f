"""A schedule: the passes that each device of a pipeline runs, in order.

The model is cut into chunks. A microbatch takes three passes through each: F, the forward; B, the gradient of the
chunk's input, for which the chunk before is waiting; and W, the gradient of its weights, which can fill any gap.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, cast

from oddfleet.config.errors import Error
from oddfleet.config.options import SCHEDULES


class Action(NamedTuple):
    kind: Literal["F", "B", "W"]
    chunk: int
    """The place in the model, from 0."""
    microbatch: int


Orders = tuple[tuple[Action, ...], ...]


@dataclass(frozen=True)
class Schedule:
    kind: str
    orders: Orders
    """One a device. Each chunk runs each kind of pass in the order of the microbatches."""
    devices: tuple[int, ...]
    """The device of each chunk."""
    microbatches: int
    joined: bool
    """B and W are one pass: W stands right after its B, and the gradient leaves only after it."""

    @property
    def letters(self) -> list[str]:
        """Each device's order as a string of F, B and W."""
        return ["".join(action.kind for action in order) for order in self.orders]

    @property
    def text(self) -> str:
        """As the option `schedule` takes it. A device's second chunk is in lower case."""
        devices = len(self.orders)
        return "/".join(
            "".join(a.kind if a.chunk < devices else a.kind.lower() for a in order) for order in self.orders
        )


def chunk_devices(kind: str, stages: int) -> tuple[int, ...]:
    down = tuple(range(stages))
    return down + down[::-1] if kind == "zb-v" or (kind not in SCHEDULES and "f" in kind) else down


@dataclass(frozen=True)
class PassCosts:
    """What the passes and transfers of one microbatch cost, in time and in memory."""

    forward: tuple[float, ...]
    """Seconds, one a chunk; so are `backward` and `weight`."""
    backward: tuple[float, ...]
    weight: tuple[float, ...]
    delay: tuple[float, ...]
    """One a cut: seconds from the start of a transfer to its arrival. A cut inside one device costs nothing."""
    occupied: tuple[float, ...]
    """One a cut: the part of the delay for which a transfer fills its direction of the link, so that others queue."""
    held: tuple[float, ...]
    """One a chunk: memory from F to B, in any unit."""
    kept: tuple[float, ...]
    """One a chunk: memory from B to W."""
    memory: tuple[float, ...]
    """One a device: the most that it may hold."""

    @classmethod
    def uniform(
        cls,
        stages: int,
        forward: float = 1,
        backward: float = 1,
        weight: float = 1,
        delay: float = 0,
        *,
        occupied: float = 0,
        held: float = 1,
        kept: float = 0.5,
        memory: float = math.inf,
        chunks: int | None = None,
    ) -> Self:
        """Equal stages. The figures are a whole stage's: where it has two of the `chunks`, each gets half."""
        count = chunks or stages

        def shared(value: float) -> tuple[float, ...]:
            return (value * stages / count,) * count

        return cls(
            forward=shared(forward),
            backward=shared(backward),
            weight=shared(weight),
            delay=(delay,) * (count - 1),
            occupied=(occupied,) * (count - 1),
            held=shared(held),
            kept=shared(kept),
            memory=(memory,) * stages,
        )


def fits(amount: float, memory: float) -> bool:
    """Whether it does but for the rounding of a sum."""
    return amount <= memory * (1 + 1e-9)


# The simulator: checks a schedule, and times it with every pass as early as its device and its input allow.
#
# A transfer occupies neither device. Those in one direction between two devices queue behind each other.


class Pass(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    passes: tuple[tuple[Pass, ...], ...]
    """One a device, in its order. The first starts at 0."""
    peaks: tuple[float, ...]
    """The most memory that each device holds."""
    fits: bool
    """Whether every peak is within its device's memory."""

    @property
    def seconds(self) -> float:
        return max(passes[-1].end for passes in self.passes if passes)

    @property
    def busy_seconds(self) -> tuple[float, ...]:
        return tuple(sum(end - start for _, start, end in passes) for passes in self.passes)

    @property
    def bubble(self) -> float:
        """1 − the busiest device's work / the longest span of one device, from its first pass to its last."""
        span = max(passes[-1].end - passes[0].start for passes in self.passes if passes)
        return max(0.0, 1 - max(self.busy_seconds) / span) if span else 0.0


def simulate(schedule: Schedule, costs: PassCosts) -> Simulation:
    _check_passes(schedule)
    peaks = tuple(_peak(order, costs) for order in schedule.orders)
    return Simulation(_time(schedule, costs), peaks, all(map(fits, peaks, costs.memory)))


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


def _peak(order: tuple[Action, ...], costs: PassCosts) -> float:
    change = {"F": costs.held, "B": [k - h for k, h in zip(costs.kept, costs.held, strict=True)]}
    change["W"] = [-kept for kept in costs.kept]
    amount = peak = 0.0
    for kind, chunk, _ in order:
        amount += change[kind][chunk]
        peak = max(peak, amount)
    return peak


def _time(schedule: Schedule, costs: PassCosts) -> tuple[tuple[Pass, ...], ...]:
    devices = schedule.devices
    last = len(schedule.devices) - 1
    seconds = {"F": costs.forward, "B": costs.backward, "W": costs.weight}
    sends_gradient = "W" if schedule.joined else "B"
    ready = {("F", 0, microbatch): 0.0 for microbatch in range(schedule.microbatches)}
    link_free: dict[tuple[int, int], float] = defaultdict(float)
    passes: list[list[Pass]] = [[] for _ in schedule.orders]

    def arrival(source: int, target: int, sent: float) -> float:
        link = (devices[source], devices[target])
        cut = min(source, target)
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
        raise Error(f"The schedule deadlocks: {'; '.join(stuck)}. Move those passes behind what they wait for.")
    return tuple(map(tuple, passes))


# The schedules that follow a rule and ignore costs (Qi et al., Zero Bubble Pipeline Parallelism, 2024).
#
# Stage s of p runs its warm-up forwards. Then, for each microbatch j: B; the oldest waiting W if j ≥ lag; the next F.
# The remaining Ws come last.
#
#     gpipe   warm-up m               B and W joined
#     1f1b    warm-up p − s           B and W joined
#     zb-h1   warm-up p − s           lag s
#     zb-h2   warm-up 2 (p − s) − 1   lag 2 s
#
# `zb-v` gives device s the chunks s, on the way down, and 2 p − 1 − s, on the way up.

ScheduleSlot = tuple[Literal["F", "B", "W"], int]
"""The next pass of a kind through a chunk."""

_LAG_PER_STAGE = {"gpipe": 0, "1f1b": 0, "zb-h1": 1, "zb-h2": 2}
STRAIGHT_KINDS = tuple(_LAG_PER_STAGE)


def named_schedule(kind: str, stages: int, microbatches: int, warmup: int | None = None) -> Schedule:
    if kind == "zb-v" and warmup in (None, 2 * stages):
        slots = [_v(stage, stages, microbatches) for stage in range(stages)]
    elif kind == "zb-v":
        slots = [_stretched_v(stage, stages, microbatches, warmup or 1) for stage in range(stages)]
    else:
        first = warmup or {"gpipe": microbatches, "zb-h2": 2 * stages - 1}.get(kind, stages)
        depths = (first,) * stages if kind == "gpipe" else _tapered(first, stages)
        slots = [
            _straight(stage, microbatches, depth, _LAG_PER_STAGE[kind] * stage) for stage, depth in enumerate(depths)
        ]
    orders = tuple(numbered(order, microbatches) for order in slots)
    return Schedule(kind, orders, chunk_devices(kind, stages), microbatches, joined=kind in ("gpipe", "1f1b"))


def written_schedule(text: str, microbatches: int) -> Schedule:
    """For fewer microbatches than it has, the last are left out. For more, it repeats."""
    lines = text.split("/")
    rounds = math.ceil(microbatches / max(lines[0].count("F"), 1))
    orders = []
    for stage, line in enumerate(lines):
        slots = [(cast(Any, x.upper()), stage if x.isupper() else 2 * len(lines) - 1 - stage) for x in line]
        orders.append(numbered(slots * rounds, microbatches))
    return Schedule(text, tuple(orders), chunk_devices(text, len(lines)), microbatches, joined=False)


def check_written(text: str, stages: int) -> int:
    """Refuse one that can't run on so many stages. Returns its number of microbatches."""
    lines = text.split("/")
    if len(lines) != stages:
        raise Error(f"The schedule has {len(lines)} stages, and the pipeline {stages}. Write one order for each stage.")
    chunks = len(chunk_devices(text, stages))
    microbatches = max(lines[0].count("F"), 1)
    for stage, line in enumerate(lines):
        for letter in "FBWfbw":
            if line.count(letter) != microbatches * (letter.isupper() or chunks > stages):
                raise Error(
                    f"Stage {stage} of the schedule has {line.count(letter)} of {letter}, and the first stage has "
                    f"{lines[0].count('F')} of F. Give every chunk one F, one B and one W for each microbatch."
                )
    simulate(written_schedule(text, microbatches), PassCosts.uniform(stages, chunks=chunks))
    return microbatches


def _tapered(first: int, stages: int) -> tuple[int, ...]:
    """Warm-up depths that fall evenly from the first stage's to 1."""
    return tuple(first - (first - 1) * stage // max(stages - 1, 1) for stage in range(stages))


def numbered(slots: Iterable[ScheduleSlot], microbatches: int) -> tuple[Action, ...]:
    """Slots beyond the last microbatch are dropped, which can't bring about a deadlock."""
    counts: Counter[ScheduleSlot] = Counter()
    order = []
    for slot in slots:
        if counts[slot] < microbatches:
            order.append(Action(*slot, counts[slot]))
            counts[slot] += 1
    return tuple(order)


def _straight(stage: int, microbatches: int, depth: int, lag: int) -> list[ScheduleSlot]:
    f, b, w = _slots(stage)
    lag = min(lag, microbatches)
    return [f] * min(depth, microbatches) + [b, f] * lag + [b, w, f] * (microbatches - lag) + [w] * lag


def _v(stage: int, stages: int, microbatches: int) -> list[ScheduleSlot]:
    """With equal passes and free links, no device has a gap, and none holds more than 1f1b's first."""
    (f, b, w) = _slots(stage)
    (f_up, b_up, w_up) = _slots(2 * stages - 1 - stage)
    rest = stages - stage
    warm_up = [f] * (2 * rest - 1) + [f_up, f] * stage + [f_up, b_up, w_up] * rest
    steady = [f, b, w, f_up, b_up, w_up] * (max(microbatches, 2 * stages - 1) - stages)
    cool_down = [b, b_up] * stage + [b, w] * rest + [w_up, w] * stage
    return warm_up + steady + cool_down


def _stretched_v(stage: int, stages: int, microbatches: int, warmup: int) -> list[ScheduleSlot]:
    """A microbatch sets out at every tick and is back within `warmup` ticks. Each device takes passes as they come."""
    stops = 4 * stages  # F through every chunk, then B.
    visits: list[tuple[int, int, list[ScheduleSlot]]] = []
    for chunk in (stage, 2 * stages - 1 - stage):
        f, b, w = _slots(chunk)
        for stop, slots in ((chunk, [f]), (stops - 1 - chunk, [b, w])):
            visits += [(tick * (stops - 1) + stop * warmup, tick, slots) for tick in range(microbatches)]
    return [slot for *_, slots in sorted(visits) for slot in slots]


def _slots(chunk: int) -> tuple[ScheduleSlot, ScheduleSlot, ScheduleSlot]:
    return ("F", chunk), ("B", chunk), ("W", chunk)

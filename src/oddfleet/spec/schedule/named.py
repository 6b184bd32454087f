"""The schedules that follow a rule and ignore costs (Qi et al., Zero Bubble Pipeline Parallelism, 2024).

Stage s of p runs its warm-up forwards. Then, for each microbatch j: B; the oldest waiting W if j ≥ lag; the next F.
The remaining Ws come last.

    gpipe   warm-up m               B and W joined
    1f1b    warm-up p − s           B and W joined
    zb-h1   warm-up p − s           lag s
    zb-h2   warm-up 2 (p − s) − 1   lag 2 s

`zb-v` gives device s the chunks s, on the way down, and 2 p − 1 − s, on the way up.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from oddfleet.spec.schedule.orders import Action, Schedule, chunk_devices

Slot = tuple[Literal["F", "B", "W"], int]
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


def _tapered(first: int, stages: int) -> tuple[int, ...]:
    """Warm-up depths that fall evenly from the first stage's to 1."""
    return tuple(first - (first - 1) * stage // max(stages - 1, 1) for stage in range(stages))


def numbered(slots: Iterable[Slot], microbatches: int) -> tuple[Action, ...]:
    """Slots beyond the last microbatch are dropped, which can't bring about a deadlock."""
    counts: Counter[Slot] = Counter()
    order = []
    for slot in slots:
        if counts[slot] < microbatches:
            order.append(Action(*slot, counts[slot]))
            counts[slot] += 1
    return tuple(order)


def _straight(stage: int, microbatches: int, depth: int, lag: int) -> list[Slot]:
    f, b, w = _slots(stage)
    lag = min(lag, microbatches)
    return [f] * min(depth, microbatches) + [b, f] * lag + [b, w, f] * (microbatches - lag) + [w] * lag


def _v(stage: int, stages: int, microbatches: int) -> list[Slot]:
    """With equal passes and free links, no device has a gap, and none holds more than 1f1b's first."""
    (f, b, w), (f_up, b_up, w_up) = _slots(stage), _slots(2 * stages - 1 - stage)
    rest = stages - stage
    warm_up = [f] * (2 * rest - 1) + [f_up, f] * stage + [f_up, b_up, w_up] * rest
    steady = [f, b, w, f_up, b_up, w_up] * (max(microbatches, 2 * stages - 1) - stages)
    cool_down = [b, b_up] * stage + [b, w] * rest + [w_up, w] * stage
    return warm_up + steady + cool_down


def _stretched_v(stage: int, stages: int, microbatches: int, warmup: int) -> list[Slot]:
    """A microbatch sets out at every tick and is back within `warmup` ticks. Each device takes passes as they come."""
    stops = 4 * stages  # F through every chunk, then B.
    visits: list[tuple[int, int, list[Slot]]] = []
    for chunk in (stage, 2 * stages - 1 - stage):
        f, b, w = _slots(chunk)
        for stop, slots in ((chunk, [f]), (stops - 1 - chunk, [b, w])):
            visits += [(tick * (stops - 1) + stop * warmup, tick, slots) for tick in range(microbatches)]
    return [slot for *_, slots in sorted(visits) for slot in slots]


def _slots(chunk: int) -> tuple[Slot, Slot, Slot]:
    return ("F", chunk), ("B", chunk), ("W", chunk)

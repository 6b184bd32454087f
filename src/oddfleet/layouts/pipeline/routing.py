"""Schedules for stages that have several ranks. Each microbatch takes a route: one rank of every stage.

A stage's ranks take microbatches by their speeds. Every rank runs each kind of pass in the order of the microbatches,
so the oldest one that is under way can always go on, and nothing deadlocks. All transfers across one cut, in one
direction, share one link.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oddfleet.config.errors import Error
from oddfleet.layouts.pipeline.schedule import Action, Pass, PassCosts, Schedule, Simulation, fits

_WORTH_WAITING = 0.3  # A W is put off for a pass whose input arrives within this part of it.


class Member(NamedTuple):
    """One rank of a stage."""

    slowness: float
    """Its seconds for a pass, over those that the stage's costs give."""
    memory: float


def deal(members: Sequence[Member], microbatches: int) -> list[int]:
    """The member for each microbatch: whichever would have finished it first."""
    loads = [0.0] * len(members)
    route = []
    for _ in range(microbatches):
        route.append(min(range(len(members)), key=lambda each: loads[each] + members[each].slowness))
        loads[route[-1]] += members[route[-1]].slowness
    return route


@dataclass
class _Device:
    stage: int
    member: Member
    waiting: dict[str, list[Action]]
    """By kind, or under a given schedule all in one list. The next pass is the last."""
    passes: list[Pass] = field(default_factory=list)
    now: float = 0
    amount: float = 0
    peak: float = 0


def route_passes(
    stages: Sequence[Sequence[Member]], microbatches: int, costs: PassCosts, given: Schedule | None = None
) -> Simulation:
    """The passes of each member, stage after stage. With a `given` schedule, each runs its part of its stage's order.

    Otherwise a free member takes an F or a B whose input has arrived, and else a W. The first stage prefers F, for
    which all others wait, and the others take turns.
    """
    devices = [device for stage in range(len(stages)) for device in _devices(stage, stages[stage], microbatches, given)]
    seconds = {"F": costs.forward, "B": costs.backward, "W": costs.weight}
    ready = {Action("F", 0, microbatch): 0.0 for microbatch in range(microbatches)}
    link_free: dict[tuple[int, int], float] = {}
    sends_gradient = "W" if given and given.joined else "B"

    def send(action: Action, source: int, sent: float) -> None:
        cut = min(source, action.chunk)
        if given and given.devices[source] == given.devices[action.chunk]:
            ready[action] = sent
            return
        start = max(sent, link_free.get((source, action.chunk), 0.0))
        link_free[source, action.chunk] = start + costs.occupied[cut]
        ready[action] = start + max(costs.delay[cut], costs.occupied[cut])

    takers = {
        (action.chunk, action.microbatch): number
        for number, device in enumerate(devices)
        for action in itertools.chain(*device.waiting.values())
    }
    nexts = [_next(device, ready, costs) for device in devices]
    # Earliest first, so that no pass is chosen while one that could come before it is unknown.
    while choices := [(*choice, number) for number, choice in enumerate(nexts) if choice]:
        start, key, number = min(choices)
        device = devices[number]
        action = device.waiting[key].pop()
        kind, chunk, microbatch = action
        device.now = start + seconds[kind][chunk] * device.member.slowness
        device.passes.append(Pass(action, start, device.now))
        held, kept = costs.held[chunk], costs.kept[chunk]
        device.amount += {"F": held, "B": kept - held, "W": -kept}[kind]
        device.peak = max(device.peak, device.amount)
        if kind == "F" and chunk + 1 < len(costs.forward):
            send(Action("F", chunk + 1, microbatch), chunk, device.now)
        elif kind != "W":
            ready[Action("B" if kind == "F" else "W", chunk, microbatch)] = device.now
        if kind == sends_gradient and chunk:
            send(Action("B", chunk - 1, microbatch), chunk, device.now)
        for affected in {number, takers.get((chunk + (1 if kind == "F" else -1), microbatch), number)}:
            nexts[affected] = _next(devices[affected], ready, costs)
    if stuck := next((device for device in devices if any(device.waiting.values())), None):
        raise Error(f"A microbatch doesn't fit in the memory of a rank of stage {stuck.stage}. Use smaller ones.")
    return Simulation(
        tuple(tuple(device.passes) for device in devices),
        tuple(device.peak for device in devices),
        all(fits(device.peak, device.member.memory) for device in devices),
    )


def _devices(stage: int, members: Sequence[Member], microbatches: int, given: Schedule | None) -> list[_Device]:
    route = deal(members, microbatches)
    devices = []
    for number, member in enumerate(members):
        if given:
            waiting = {
                "all": [action for action in reversed(given.orders[stage]) if route[action.microbatch] == number]
            }
        else:
            own = [microbatch for microbatch in reversed(range(microbatches)) if route[microbatch] == number]
            waiting = {kind: [Action(kind, stage, microbatch) for microbatch in own] for kind in ("F", "B", "W")}
        devices.append(_Device(stage, member, waiting))
    return devices


def _next(device: _Device, ready: dict[Action, float], costs: PassCosts) -> tuple[float, str] | None:
    """When it would start its next pass, as far as is known, and from which of its lists."""
    starts = {
        key: max(device.now, ready[actions[-1]])
        for key, actions in device.waiting.items()
        if actions and actions[-1] in ready
    }
    stage = device.stage
    if "F" in starts and not fits(device.amount + max(costs.held[stage], costs.kept[stage]), device.member.memory):
        del starts["F"]
    if "W" in starts and len(starts) > 1:
        patience = _WORTH_WAITING * costs.weight[stage] * device.member.slowness
        if min(starts.get("F", math.inf), starts.get("B", math.inf)) <= starts["W"] + patience:
            del starts["W"]
    is_turn_of_b = stage and len(device.waiting.get("B", ())) > len(device.waiting.get("F", ()))
    key = min(starts, key=lambda each: (starts[each], (each == "B") != bool(is_turn_of_b)), default=None)
    return None if key is None else (starts[key], key)


def rough_seconds(stages: Sequence[Sequence[Member]], microbatches: int, costs: PassCosts) -> float:
    """What routes add to the time that pooled devices would take: uneven loads, and slower passes while it fills."""
    uneven = 0.0
    filling = 0.0
    for stage, members in enumerate(stages):
        route = deal(members, microbatches)
        busiest = max(route.count(number) * member.slowness for number, member in enumerate(members))
        uneven = max(
            uneven, (busiest - microbatches) * (costs.forward[stage] + costs.backward[stage] + costs.weight[stage])
        )
        filling += (members[route[0]].slowness - 1) * costs.forward[stage] * (stage + 1 < len(stages))
    return uneven + filling

"""Advice without a fleet: whether a model fits, how fast it trains, and what a purchase or a lossy sync would gain.

Each answer is the planner's own, for the fleet as it is or as it would be.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from oddfleet.config import stored
from oddfleet.config.fleet import WIRES, Collective, Device, Fleet, Link
from oddfleet.config.fleet_file import estimate_collectives, with_collectives
from oddfleet.config.plan import Plan, plan_to_json
from oddfleet.config.syncs import AutoSync, Exact
from oddfleet.config.units import format_bandwidth, format_bytes, format_seconds, format_table
from oddfleet.planner.search import NothingFits, PlanOptions


def with_twin(fleet: Fleet, rank: int) -> Fleet:
    """With another device like this one, as the next rank. A GPU joins its host, and a lone CPU brings a new one."""
    twin = fleet.devices[rank]
    others = [other for other in fleet.devices if other.rank != rank]
    neighbours = [other for other in others if other.host == twin.host]
    is_gpu = twin.device != "cpu"
    if like := neighbours or ([] if is_gpu else others):
        between = max((fleet.link(rank, other.rank) for other in like), key=lambda link: link.bytes_per_second)
    else:
        wire = WIRES["pcie4" if is_gpu else "ethernet"]
        between = Link(0, 0, wire.latency_seconds, wire.bytes_per_second)
    new = dataclasses.replace(
        twin,
        host=twin.host if is_gpu or neighbours else f"another {twin.host}",
        device=f"cuda:{1 + sum(other.device != 'cpu' for other in neighbours)}" if is_gpu else "cpu",
    )
    origins = [*range(rank + 1), *range(rank, len(fleet.devices))]
    devices = [dataclasses.replace(new if i == rank + 1 else fleet.devices[o], rank=i) for i, o in enumerate(origins)]
    links = [
        dataclasses.replace(between if a == b else fleet.link(a, b), source=source, target=target)
        for source, a in enumerate(origins)
        for target, b in enumerate(origins)
        if source != target
    ]
    return _changed(fleet, devices, links)


def with_links_of(fleet: Fleet, bytes_per_second: float) -> Fleet:
    """With no link slower than this. Latencies stay."""
    links = [
        dataclasses.replace(link, bytes_per_second=max(link.bytes_per_second, bytes_per_second)) for link in fleet.links
    ]
    return _changed(fleet, fleet.devices, links)


def _changed(fleet: Fleet, devices: Sequence[Device], links: Sequence[Link]) -> Fleet:
    """Measured collectives keep their ratio to the estimated ones, so that only the change shows in a comparison."""
    new = dataclasses.replace(fleet, devices=tuple(devices), links=tuple(links), collectives=(), uplinks=())
    before, after = ({each.name: each for each in estimate_collectives(which)} for which in (fleet, new))

    def follow(old: Collective) -> Collective:
        then = before[old.name]
        now = after[old.name]
        latency_seconds = max(0, old.latency_seconds + now.latency_seconds - then.latency_seconds)
        return Collective(
            old.name, latency_seconds, old.bytes_per_second * now.bytes_per_second / then.bytes_per_second
        )

    followed = tuple(follow(old) for old in fleet.collectives if old.name in before)
    return with_collectives(dataclasses.replace(new, collectives=followed))


Choose = Callable[[Fleet, PlanOptions], Plan]
"""The planner, for one model. It may raise `NothingFits`."""

_FASTER = 10
_LEAST_GAIN = 1.015


@dataclass(frozen=True, kw_only=True)
class Question:
    model: str
    parameters: int
    state_bytes: int
    """Of the weights, their gradients and the optimizer's state."""
    rows: int
    length: int | None
    """Tokens in a row, for a language model."""
    in_16_bits: bool
    caveats: tuple[str, ...] = ()
    row_name: str = "images"
    """Where rows have no length."""


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    change: str
    fits: bool
    predicted_seconds: float | None = None
    speedup: float | None = None
    layout: str = ""


@dataclass(frozen=True)
class Advice:
    question: Question
    fleet: Fleet
    plan: Plan | None
    reason: str
    """Why there is no plan."""
    what_ifs: tuple[WhatIf, ...]

    def to_json(self) -> str:
        plan = self.plan
        answers = {
            "fits": plan is not None,
            "reason": self.reason,
            "predicted_seconds": plan and plan.predicted_seconds,
            "bottleneck": plan.bottleneck if plan else "",
            "what_ifs": [asdict(what_if) for what_if in self.what_ifs],
            "plan": plan and json.loads(plan_to_json(plan)),
        }
        return stored.to_json(asdict(self.question) | answers, "advice", 1)

    def __str__(self) -> str:
        question = self.question
        devices = self.fleet.devices
        hosts = len({device.host for device in devices})
        rows = (
            f"{question.rows} rows of {question.length} tokens"
            if question.length
            else f"{question.rows} {question.row_name}"
        )
        origin = "the probe's figures" if self.fleet.measured else "the fleet's description"
        opening = (
            f"{question.model}: {question.parameters:,} parameters, {rows} a step, on {len(devices)} "
            f"device{'s' * (len(devices) > 1)} in {hosts} host{'s' * (hosts > 1)}\n"
            f"All figures are predictions, from {origin}. Nothing was run."
        )
        answers = self._yes(self.plan) if self.plan else [("Fits", f"no. {self.reason}")]
        what_ifs = [
            (each.change, format_seconds(each.predicted_seconds), _gain(each.speedup), each.layout)
            if each.predicted_seconds
            else (each.change, "no plan", "", "")
            for each in self.what_ifs
        ]
        parts = [
            "\n".join([opening, *question.caveats]),
            "\n".join(f"{label + ':':12}{text}" for label, text in answers if text),
            format_table(("what if", "predicted step", "gain", "layout"), what_ifs) if what_ifs else "",
            str(replace(self.plan, bottleneck="")) if self.plan else "",
        ]
        return "\n\n".join(filter(None, parts))

    def _yes(self, plan: Plan) -> list[tuple[str, str]]:
        device = max(_at_work(self.fleet, plan), key=lambda each: plan.predicted_bytes[each.rank] / each.memory_bytes)
        need = plan.predicted_bytes[device.rank]
        fullest = f"rank {device.rank}, {device.name}: {format_bytes(need)} of {format_bytes(device.memory_bytes)}"
        seconds = plan.predicted_seconds or math.nan
        rate = self.question.rows * (self.question.length or 1) / seconds
        unit = "tokens" if self.question.length else self.question.row_name
        speed = f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s"
        return [
            ("Fits", f"yes. The fullest device is {fullest}."),
            ("Speed", f"{format_seconds(seconds)} a step, {speed}, with {_brief(plan)}."),
            ("Bottleneck", plan.bottleneck.removeprefix("The bottleneck is ")),
        ]


def advise(question: Question, fleet: Fleet, requested: PlanOptions, choose: Choose) -> Advice:
    try:
        plan = choose(fleet, requested)
        reason = ""
    except NothingFits as error:
        plan = None
        reason = f"{error}{_shortfall(question, fleet)}"
    now = plan.predicted_seconds if plan else None
    if plan:  # A search for each change would take far longer than all the rest.
        requested = replace(requested, searched=[plan.layout])

    def what_if(change: str, changed: Fleet, wished: PlanOptions) -> WhatIf:
        try:
            then = choose(changed, wished)
        except NothingFits:
            return WhatIf(change=change, fits=False)
        seconds = then.predicted_seconds
        speedup = now / seconds if now and seconds else None
        return WhatIf(change=change, fits=True, predicted_seconds=seconds, speedup=speedup, layout=_brief(then))

    what_ifs = tuple(what_if(*change) for change in _changes(question, fleet, requested, plan))
    return Advice(question, fleet, plan, reason, what_ifs)


def _changes(
    question: Question, fleet: Fleet, requested: PlanOptions, plan: Plan | None
) -> Iterator[tuple[str, Fleet, PlanOptions]]:
    def speed(device: Device) -> float:
        return (question.in_16_bits and device.half_flops_per_second) or device.flops_per_second

    if not requested.layout.ranks:
        best = max(_at_work(fleet, plan), key=speed) if plan else _largest(fleet)
        larger = with_twin(fleet, best.rank)
        yield f"one more {best.name} in {larger.devices[best.rank + 1].host}", larger, requested
    if not (plan and fleet.links):
        return
    slowest = min(link.bytes_per_second for link in fleet.links)
    change = f"the slowest links at {format_bandwidth(_FASTER * slowest)}, not {format_bandwidth(slowest)}"
    yield change, with_links_of(fleet, _FASTER * slowest), requested
    if isinstance(requested.sync, Exact):
        yield "--sync auto (may be lossy)", fleet, replace(requested, sync=AutoSync())


def _shortfall(question: Question, fleet: Fleet) -> str:
    largest = _largest(fleet)
    total_bytes = sum(device.memory_bytes for device in fleet.devices)
    more = math.ceil((question.state_bytes - total_bytes) / largest.memory_bytes)
    return f"\nThe model alone, without activations, takes at least {more:,} more {largest.name}." * (more > 0)


def _brief(plan: Plan) -> str:
    working = sum(map(bool, plan.shares))
    ranks = len(plan.shares)
    method = "bits" if plan.rounds_activations else plan.sync
    lossy = f" with {method}" if method not in ("", Exact.name) else ""
    return plan.layout + lossy + f" on {working} of {ranks} devices" * (working < ranks)


def _at_work(fleet: Fleet, plan: Plan) -> list[Device]:
    return [device for device in fleet.devices if plan.shares[device.rank]]


def _largest(fleet: Fleet) -> Device:
    return max(fleet.devices, key=lambda device: device.memory_bytes)


def _gain(speedup: float | None) -> str:
    return "it fits" if speedup is None else f"{speedup:.2f} times as fast" if speedup >= _LEAST_GAIN else "none"

"""A plan from a file, which a user may have edited, and whether it was made for this model and this fleet."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from oddfleet.config import stored
from oddfleet.config.errors import Error
from oddfleet.config.fleet import CPU, DESCRIBED, family, find_card
from oddfleet.config.plan import STAMP, VERSION, ModelMark, Plan, layout_text, stamp_of
from oddfleet.config.settings import LAYOUTS, parse_layout, parse_sync
from oddfleet.config.shares import normalise
from oddfleet.config.syncs import AutoSync, Custom, Exact
from oddfleet.config.units import format_names


def names_plan_file(layout: object) -> bool:
    return isinstance(layout, os.PathLike) or (isinstance(layout, str) and layout.lower().endswith(".json"))


def read_plan(file: str | os.PathLike[str]) -> Plan:
    return plan_from_json(stored.read_text(Path(file), "plan"), os.fspath(file))


def fetch_plan(layout: Any, rank: int, exchange: Callable[[str, Any], list[Any]]) -> Any:
    """If `layout` names a file, the plan in it, on every rank. Only rank 0 reads it. Anything else comes back as is."""
    if not names_plan_file(layout):
        return layout
    text = exchange("the plan's file", stored.read_text(Path(layout), "plan") if rank == 0 else None)[0]
    return plan_from_json(text, os.fspath(layout))


def plan_from_json(text: str, source: str) -> Plan:
    """If the choice was edited, the plan comes without all that followed from the old one."""
    fields = stored.read_json(text, "plan", VERSION, source)
    stamp = fields.pop(STAMP, None)
    plan = stored.build(Plan, fields | {"source": source}, source)
    _check_shares(plan)
    _check_sync(plan)
    plan = _with_checked_layout(plan)
    if stamp not in (None, stamp_of(plan)):
        kept = ("layout", "options", "sync", "shares", "devices", "hardware", "model", "source")
        plan = Plan(**{name: getattr(plan, name) for name in kept})
    # Dividing fractions again could change their last bit, and with it a split.
    return plan if math.isclose(sum(plan.shares), 1) else dataclasses.replace(plan, shares=normalise(plan.shares))


def _check_shares(plan: Plan) -> None:
    if not 0 < sum(plan.shares) < math.inf or min(plan.shares) < 0:
        fix = "Write a number of 0 or more for each rank, and one at least above 0, as in [3, 1]."
        raise stored.mistake(plan.source, ["shares"], plan.shares, fix)
    for key in ("devices", "hardware"):
        count = len(getattr(plan, key))
        if count not in (0, len(plan.shares)):
            raise Error(
                f"{plan.source}: `shares` has {len(plan.shares)} entries and `{key}` has {count}. Give a share for "
                f"each rank, with 0 for an idle one. For another fleet, remove `{key}`."
            )


def _check_sync(plan: Plan) -> None:
    try:
        if isinstance(parse_sync(plan.sync or Exact.name), AutoSync | Custom):
            raise Error("Name a built-in method, or remove the entry to have one chosen.")
    except Error as error:
        raise stored.mistake(plan.source, ["sync"], plan.sync, str(error)) from None


def _with_checked_layout(plan: Plan) -> Plan:
    name, _, own = (part.strip() for part in plan.layout.partition(":"))
    known = [layout.name for layout in LAYOUTS]
    if name not in known:
        fix = f"There is no such layout. {stored.suggestion(name, known)}"
        raise stored.mistake(plan.source, ["layout"], plan.layout, fix)
    plan = dataclasses.replace(plan, layout=name, options=",".join(filter(None, [own, plan.options.strip()])))
    try:
        options = parse_layout(layout_text(plan))
        working = options.working_ranks(len(plan.shares))
        options.replicas_among(len(working))
        if idle := [rank for rank, share in enumerate(plan.shares) if share and rank not in working]:
            raise Error(f"That leaves rank {idle[0]} idle, and `shares` gives it work. Change one of the two.")
    except Error as error:
        raise stored.mistake(plan.source, ["options"], plan.options, str(error)) from None
    return plan


_AFRESH = 'Plan again, with layout="auto" or oddfleet plan'


def check_plan(plan: Plan, model: ModelMark, devices: Sequence[str], hardware: Sequence[str] = ()) -> None:
    """Whether a plan was made for this model and this fleet. What a plan doesn't record is not held against it.

    Hosts' names don't count: a rented machine has a new one each time, and a described one has a made-up one.
    `devices` and `hardware` are the present ranks', in the form that a plan has them.
    """
    subject = f"The plan in {plan.source}" if plan.source else "The plan"
    if plan.model and plan.model.digest != model.digest:
        alike = ", under other names or in other shapes" * (plan.model.parameters == model.parameters)
        raise Error(
            f"{subject} was made for another model: {plan.model}. This one is {model}{alike}. {_AFRESH}, or remove "
            "`model` from the plan to use it all the same."
        )
    ranks = len(plan.shares)
    if ranks != len(devices):
        raise Error(
            f"{subject} was made for another fleet: {_listed(plan.devices, ranks)}. This one has "
            f"{_listed(devices, len(devices))}. {_AFRESH}, or start {ranks} rank{'s' * (ranks > 1)}."
        )
    if difference := _other_device(plan, devices, hardware) or _parted_ranks(plan.devices, devices):
        raise Error(
            f"{subject} was made for another fleet: {difference}. {_AFRESH}, or remove `devices` and `hardware` from "
            "the plan to use it all the same."
        )


def _other_device(plan: Plan, devices: Sequence[str], hardware: Sequence[str]) -> str | None:
    for rank, (then, now) in enumerate(zip(plan.devices, devices, strict=False)):
        if then.startswith("cpu") != now.startswith("cpu"):
            return f"its rank {rank} is {then}, and here that is {now}"
    for rank, (then, now) in enumerate(zip(plan.hardware, hardware, strict=False)):
        if not _is_same_kind(then, now):
            shuffled = sorted(map(family, plan.hardware)) == sorted(map(family, hardware))
            return f"its rank {rank} is {then}, and here that is {now}" + " (the ranks are in another order)" * shuffled
    return None


def _is_same_kind(planned: str, present: str) -> bool:
    if planned.endswith(DESCRIBED) or family(planned) == family(CPU.name):
        return True
    card = find_card(planned)
    found = find_card(present)
    if card and found:  # Drivers don't always name the memory, but where they do it must be enough.
        return family(planned) == family(present) and ("GB" not in present or found.gigabytes >= card.gigabytes)
    return planned.partition(",")[0] == present.partition(",")[0]  # A CPU's threads follow the comma.


def _parted_ranks(planned: Sequence[str], present: Sequence[str]) -> str | None:
    """A plan counts on fast links within a host. Ranks that have come together do it no harm."""
    first_on: dict[str, int] = {}
    for rank, device in enumerate(planned[: len(present)]):
        first = first_on.setdefault(_host(device), rank)
        if _host(device) and (one := _host(present[first])) != (other := _host(present[rank])):
            return (
                f"its ranks {first} and {rank} share the host {_host(device)}, and here they are on {one} and {other}"
            )
    return None


def _host(device: str) -> str:
    return device.partition(" on ")[2]


def _listed(devices: Sequence[str], ranks: int) -> str:
    return f"{ranks} rank{'s' * (ranks > 1)}" + f" ({format_names(devices)})" * bool(devices)

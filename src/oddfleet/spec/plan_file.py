"""A plan from a file, which a user may have edited."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oddfleet.spec import edited
from oddfleet.spec.errors import Error
from oddfleet.spec.parse import LAYOUTS, parse_layout
from oddfleet.spec.plan import STAMP, VERSION, Plan, layout_text, stamp_of
from oddfleet.spec.shares import normalise


def names_plan_file(layout: object) -> bool:
    return isinstance(layout, os.PathLike) or (isinstance(layout, str) and layout.lower().endswith(".json"))


def read_plan(file: str | os.PathLike[str]) -> Plan:
    return plan_from_json(edited.read_text(Path(file), "plan"), os.fspath(file))


def fetch_plan(layout: Any, rank: int, exchange: Callable[[str, Any], list[Any]]) -> Any:
    """If `layout` names a file, the plan in it, on every rank. Only rank 0 reads it. Anything else comes back as is."""
    if not names_plan_file(layout):
        return layout
    text = exchange("the plan's file", edited.read_text(Path(layout), "plan") if rank == 0 else None)[0]
    return plan_from_json(text, os.fspath(layout))


def plan_from_json(text: str, source: str) -> Plan:
    """If the choice was edited, the plan comes without all that followed from the old one."""
    fields = edited.read_json(text, "plan", VERSION, source)
    stamp = fields.pop(STAMP, None)
    plan = edited.build(Plan, fields | {"source": source}, source)
    _check_shares(plan)
    plan = _with_checked_layout(plan)
    if stamp not in (None, stamp_of(plan)):
        kept = ("layout", "options", "shares", "devices", "hardware", "model", "source")
        plan = Plan(**{name: getattr(plan, name) for name in kept})
    # Dividing fractions again could change their last bit, and with it a split.
    return plan if math.isclose(sum(plan.shares), 1) else dataclasses.replace(plan, shares=normalise(plan.shares))


def _check_shares(plan: Plan) -> None:
    if not 0 < sum(plan.shares) < math.inf or min(plan.shares) < 0:
        fix = "Write a number of 0 or more for each rank, and one at least above 0, as in [3, 1]."
        raise edited.mistake(plan.source, ["shares"], plan.shares, fix)
    for key in ("devices", "hardware"):
        if (count := len(getattr(plan, key))) not in (0, len(plan.shares)):
            raise Error(
                f"{plan.source}: `shares` has {len(plan.shares)} entries and `{key}` has {count}. Give a share for "
                f"each rank, with 0 for an idle one. For another fleet, remove `{key}`."
            )


def _with_checked_layout(plan: Plan) -> Plan:
    name, _, own = (part.strip() for part in plan.layout.partition(":"))
    known = [layout.name for layout in LAYOUTS]
    if name not in known:
        fix = f"There is no such layout. {edited.suggestion(name, known)}"
        raise edited.mistake(plan.source, ["layout"], plan.layout, fix)
    plan = dataclasses.replace(plan, layout=name, options=",".join(filter(None, [own, plan.options.strip()])))
    try:
        options = parse_layout(layout_text(plan))
        working = options.working_ranks(len(plan.shares))
        options.replica_size(len(working))
        if idle := [rank for rank, share in enumerate(plan.shares) if share and rank not in working]:
            raise Error(f"That leaves rank {idle[0]} idle, and `shares` gives it work. Change one of the two.")
    except Error as error:
        raise edited.mistake(plan.source, ["options"], plan.options, str(error)) from None
    return plan

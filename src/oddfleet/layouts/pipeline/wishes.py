"""What the user asked of a pipeline, checked against the fleet and the model."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn

from oddfleet.layouts.context import Context
from oddfleet.layouts.pipeline.levels import Levels
from oddfleet.spec.errors import Error
from oddfleet.spec.pipeline import Pipeline
from oddfleet.spec.schedule.orders import chunk_devices
from oddfleet.spec.stages import Stages
from oddfleet.spec.text import format_names


def read_order(options: Pipeline, context: Context) -> tuple[int, ...]:
    """The ranks of a replica that get a stage."""
    places = context.by_place(context.shares or [1] * context.group.size)
    working = tuple(place for place, shares in enumerate(places) if any(shares))
    if not options.order:
        return working
    order = tuple(int(word) if word.strip().isdecimal() else -1 for word in options.order.split("/"))
    if sorted(order) != list(working):
        raise Error(
            f"The option order is '{options.order}'. List each rank of a replica that has a share once, from the first "
            f"stage on, as in order={'/'.join(map(str, reversed(working)))}."
        )
    return order


def decided_options(stages: Stages) -> dict[str, Any]:
    """With these and each rank's share of the work, a pipeline that measures nothing comes out alike."""
    order = "" if list(stages.order) == sorted(stages.order) else "/".join(map(str, stages.order))
    return {"microbatches": stages.microbatches, "order": order}


def read_cuts(options: Pipeline, model: nn.Module, stages: int) -> list[str]:
    names = [name.strip() for name in options.cuts.split("/")] if options.cuts else []
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in modules:
            near = [other for other in modules if other.endswith(f".{name}")]
            near = near or [other for other in modules if other.count(".") == name.count(".")] or modules
            raise Error(
                f"The option cuts names '{name}', which is no module of the model. It has {format_names(near, 8)}. "
                "Name one of those, or leave cuts out to have them chosen."
            )
    if names and len(names) != (needed := len(chunk_devices(options.schedule, stages)) - 1):
        raise Error(
            f"The option cuts names {len(names)} modules, and {options.schedule} on {stages} ranks needs {needed}. "
            "Name the module at which each chunk but the first begins, or leave cuts out to have them chosen."
        )
    return names


def levels_of_cuts(names: list[str], levels: Levels, of_parameter: Mapping[str, int]) -> tuple[int, ...]:
    """A module without parameters begins its stage at the next that has some."""
    cuts = []
    for name in names:
        nodes = levels.flow.bound
        first = next((n for n, node in enumerate(nodes) if f"{node.module}.".startswith(f"{name}.")), len(nodes))
        own = [level for parameter, level in of_parameter.items() if parameter.startswith(f"{name}.")]
        later = (of_parameter[parameter] for node in nodes[first:] for parameter in levels.flow.parameters[node])
        cuts.append(min(own) if own else next(later, 0))
    for name, (before, cut) in zip(names, itertools.pairwise([0, *cuts]), strict=True):
        if cut <= before:
            raise Error(
                f"The cut at {name} leaves a stage with no parameters of its own. Name modules in the order in which "
                "they run, with a layer between any two, or leave cuts out to have them chosen."
            )
    return tuple(cuts)


def check_stage_count(levels: Levels, stages: int) -> None:
    most = 1 + sum(map(levels.can_cut_after, range(levels.count - 1)))
    if most < stages:
        raise Error(
            f"This model can be cut into {most} stage{'s' * (most > 1)} at most, since each needs parameters of its "
            f"own, and there are {stages} ranks for it. Use the layout data or sharded, the option replicas, or "
            "shares of 0 for some ranks."
        )

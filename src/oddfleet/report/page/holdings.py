"""Which part of the model each rank holds, from what the plan's layout decided. The model runs from 0 to 1."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oddfleet.report.page.timeline import read_stages, working_ranks
from oddfleet.spec.parse import parse_layout
from oddfleet.spec.plan import Plan, layout_text
from oddfleet.spec.text import format_bytes

_MOST_PARAMETERS = 24


class Part(NamedTuple):
    start: float
    end: float
    label: str = ""
    title: str | None = None
    is_copy: bool = False
    """Whether all ranks of the replica hold it."""


class Holdings(NamedTuple):
    by_place: Sequence[Sequence[Part]]
    """For each rank of a replica."""
    meaning: str


def holdings_of(plan: Plan) -> Holdings | None:
    """None where the plan doesn't say."""
    draw = _LAYOUTS.get(plan.layout)
    return draw(plan) if draw and (plan.decisions or draw is _data) else None


def _data(plan: Plan) -> Holdings:
    return Holdings([[Part(0, 1, "the whole model")]], "Each rank at work has a copy of the model, and its own rows.")


def _sharded(plan: Plan) -> Holdings:
    rows = plan.decisions["rows"]
    return Holdings(
        _columns(rows, max(map(len, rows.values()), default=1)),
        f"Each rank stores a slice of the parameters, and gathers the rest when its rows need them. {_shown(rows)}",
    )


def _pipeline(plan: Plan) -> Holdings:
    chain, stages = read_stages(plan)
    # By bytes, but a level without parameters needs some width too.
    widths = [size + sum(chain.stored_bytes) / len(chain.stored_bytes) / 10 for size in chain.stored_bytes]
    edges = [edge / sum(widths) for edge in itertools.accumulate(widths, initial=0)]
    modules = {
        level: name.rpartition(".")[0] or name for name, level in reversed(plan.decisions["of_parameter"].items())
    }
    by_place: list[list[Part]] = [[] for _ in chain.budgets]
    for stage, (rank, some) in enumerate(zip(stages.ranks, stages.levels(len(widths)), strict=True)):
        names = [modules[level] for level in range(some.start, some.stop) if level in modules]
        label = " to ".join(dict.fromkeys(names[:1] + names[-1:]))
        title = f"stage {stage}: {label}, {format_bytes(sum(chain.stored_bytes[some]))}"
        by_place[rank].append(Part(edges[some.start], edges[some.stop], label, title))
    return Holdings(by_place, "Microbatches flow through the stages from left to right. Width stands for stored bytes.")


def _experts(plan: Plan) -> Holdings:
    layers, dense = plan.decisions["owners"], 0.2
    places = parse_layout(layout_text(plan)).replica_size(len(working_ranks(plan)))
    by_place = [[Part(0, dense - 0.01 if layers else 1, "dense part", is_copy=True)] for _ in range(places)]
    for layer, owners in enumerate(layers):
        width = (1 - dense) / len(layers) / len(owners)
        for expert, owner in enumerate(owners):
            start = dense + (layer * len(owners) + expert) * width
            by_place[owner].append(Part(start, start + width, str(expert), f"layer {layer}, expert {expert}"))
    return Holdings(
        by_place, "Each expert lives on one rank, and tokens travel to it. Layers follow from left to right."
    )


def _spmd(plan: Plan) -> Holdings:
    decisions = plan.decisions["decisions"]
    # A placement is its kind, its dimension, its runs, and the axis and number of what the ranks share out.
    splits = {name: at[3] and decisions["ratios"][at[3][0]] for name, at in decisions["homes"].items()}
    return Holdings(
        _columns(splits, len(decisions["figures"]["flops_per_second"])),
        f"All ranks run one program. A pale parameter is whole on each, and the others are split. {_shown(splits)}",
    )


def _columns(splits: Mapping[str, Sequence[float] | None], places: int) -> list[list[Part]]:
    """A column a parameter, which the ranks share in these proportions, or each hold whole."""
    count = min(len(splits), _MOST_PARAMETERS)
    names = list(splits)
    by_place: list[list[Part]] = [[] for _ in range(places)]
    for column, name in enumerate(names[index * len(names) // count] for index in range(count)):
        left, width, sizes = column / count, 0.9 / count, splits[name]
        for place, parts in enumerate(by_place):
            if sizes and (total := sum(sizes)):
                start, part = left + width * sum(sizes[:place]) / total, sizes[place] / total
                parts.append(Part(start, start + width * part, title=f"{part:.0%} of {name}"))
            else:
                parts.append(Part(left, left + width, title=f"all of {name}", is_copy=True))
    return by_place


def _shown(parameters: Mapping[str, Any]) -> str:
    some = f", for {_MOST_PARAMETERS} of {len(parameters):,}" * (len(parameters) > _MOST_PARAMETERS)
    return f"A column is a parameter{some}."


_LAYOUTS: dict[str, Callable[[Plan], Holdings]] = {
    "data": _data,
    "sharded": _sharded,
    "pipeline": _pipeline,
    "experts": _experts,
    "spmd": _spmd,
}

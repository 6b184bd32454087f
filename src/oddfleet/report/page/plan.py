"""The plan: a picture of who holds what and does how much, the other plans that were weighed, and the fleet."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oddfleet.config.errors import Error
from oddfleet.config.plan import Plan, layout_text
from oddfleet.config.settings import parse_layout
from oddfleet.config.units import format_bandwidth, format_bytes, format_flops, format_seconds
from oddfleet.layouts.pipeline.schedule import Pass
from oddfleet.layouts.pipeline.stages import Chain, Stages, timetable
from oddfleet.report.history import numbers
from oddfleet.report.page.chart import Axis, Bar, Html, Lane, colour, html
from oddfleet.report.run import RecordedRun

# A pipeline's step: the schedule in force, simulated with the plan's costs.

_PASSES = {"F": "forward", "B": "input's gradient", "W": "weights' gradient"}
_MOST_PASSES = 4000  # More would be narrower than a pixel, and slow to schedule.


def read_stages(plan: Plan) -> list[tuple[Chain, Stages, Sequence[tuple[int, ...]]]]:
    """Of each set of replicas that are laid out alike, with their workers."""
    options = parse_layout(layout_text(plan))
    replicas = options.replicas_among(len(working_ranks(plan)))
    kinds = [[ranks] for ranks in replicas] if options.are_unlike else [list(replicas)]
    decided = zip([plan.decisions, *plan.decisions.get("other_replicas", ())], kinds, strict=True)
    return [(Chain(**each["chain"]), Stages.from_json(each["stages"]), kind) for each, kind in decided]


def working_ranks(plan: Plan) -> tuple[int, ...]:
    """A layout's decisions number only these."""
    return parse_layout(layout_text(plan)).working_ranks(len(plan.shares))


def timeline_card(plan: Plan) -> Html:
    if "stages" not in plan.decisions:
        return None
    kinds = read_stages(plan)
    chain, stages, _ = kinds[0]
    counts = [
        min(each.microbatches, max(_MOST_PASSES // (3 * len(each.ranks) * len(kinds)), 1)) for _, each, _ in kinds
    ]
    timelines = [
        timetable(chain, stages, count, count / stages.microbatches, plan.decisions.get("room", 1)).timeline
        for (chain, stages, _), count in zip(kinds, counts, strict=True)
    ]
    count = counts[0]
    whole = max(timeline.seconds for timeline in timelines)
    titled = sum(len(passes) for timeline in timelines for passes in timeline.passes) < _MOST_PASSES / 4
    is_timed, ranks = any(chain.overhead), working_ranks(plan)  # Under fixed shares only the costs' ratios are known.

    def box(each: Pass) -> Bar:
        (kind, _, microbatch), start, end = each
        length = format_seconds(end - start) if is_timed else f"{(end - start) / whole:.1%}"
        title = f"microbatch {microbatch}, {_PASSES[kind]}: {length}" if titled else None
        return Bar(start / whole, end / whole, f"--c:var(--{kind})", str(microbatch), title)

    rows = []
    for number, ((_, own, replicas), timeline) in enumerate(zip(kinds, timelines, strict=True)):
        stage_of = [stage for stage, first in enumerate(own.order) for _ in own.members(first)]
        for stage, place, passes, busy in zip(
            stage_of, own.workers, timeline.passes, timeline.busy_seconds, strict=True
        ):
            role = f"replica {number}, " * (len(kinds) > 1) + f"stage {stage}"
            rows.append(
                Lane(f"rank {ranks[replicas[0][place]]}", role, [*map(box, passes)], f"{busy / whole:.0%} busy")
            )
    some = f"{count} of its " * (count < stages.microbatches)
    source = f"measured costs: {format_seconds(whole)}" if is_timed else "counts of operations, since nothing was timed"
    return html.card(
        "The pipeline's timeline",
        html.legend([html.key(name, f"--c:var(--{kind})") for kind, name in _PASSES.items()]),
        html.lanes(rows, Axis([whole], "seconds") if is_timed else Axis([1], "fraction")),
        html.note(
            f"Schedule {stages.kind} with {some}{stages.microbatches} microbatch{'es' * (stages.microbatches > 1)}, "
            f"simulated from {source}."
        ),
        wide=True,
    )


# Which part of the model each rank holds, from what the plan's layout decided. The model runs from 0 to 1.

_MOST_PARAMETERS = 24


class Segment(NamedTuple):
    start: float
    end: float
    label: str = ""
    title: str | None = None
    is_copy: bool = False
    """Whether all ranks of the replica hold it."""


class Picture(NamedTuple):
    by_place: Sequence[Sequence[Segment]]
    """For each rank of a replica, or for each rank at work."""
    meaning: str


def picture_of(plan: Plan) -> Picture | None:
    """None where the plan doesn't say."""
    draw = _LAYOUTS.get(plan.layout)
    return draw(plan) if draw and (plan.decisions or draw is _data) else None


def _data(plan: Plan) -> Picture:
    return Picture([[Segment(0, 1, "the whole model")]], "Each rank at work has a copy of the model, and its own rows.")


def _sharded(plan: Plan) -> Picture:
    rows = plan.decisions["rows"]
    return Picture(
        _columns(rows, max(map(len, rows.values()), default=1)),
        f"Each rank stores a slice of the parameters, and gathers the rest when its rows need them. {_shown(rows)}",
    )


def _pipeline(plan: Plan) -> Picture:
    kinds = read_stages(plan)
    chain = kinds[0][0]
    # By bytes, but a level without parameters needs some width too.
    widths = [size + sum(chain.stored_bytes) / len(chain.stored_bytes) / 10 for size in chain.stored_bytes]
    edges = [edge / sum(widths) for edge in itertools.accumulate(widths, initial=0)]
    modules = {
        level: name.rpartition(".")[0] or name for name, level in reversed(plan.decisions["of_parameter"].items())
    }
    by_place: list[list[Segment]] = [[] for _ in working_ranks(plan)]
    for _, stages, replicas in kinds:
        for stage, (first, some) in enumerate(zip(stages.ranks, stages.levels(len(widths)), strict=True)):
            names = [modules[level] for level in range(some.start, some.stop) if level in modules]
            label = " to ".join(dict.fromkeys(names[:1] + names[-1:]))
            title = f"stage {stage}: {label}, {format_bytes(sum(chain.stored_bytes[some]))}"
            for ranks, place in itertools.product(replicas, stages.members(first)):
                by_place[ranks[place]].append(Segment(edges[some.start], edges[some.stop], label, title))
    return Picture(by_place, "Microbatches flow through the stages from left to right. Width stands for stored bytes.")


def _experts(plan: Plan) -> Picture:
    layers = plan.decisions["owners"]
    dense = 0.2
    places = parse_layout(layout_text(plan)).replica_size(len(working_ranks(plan)))
    by_place = [[Segment(0, dense - 0.01 if layers else 1, "dense part", is_copy=True)] for _ in range(places)]
    for layer, owners in enumerate(layers):
        width = (1 - dense) / len(layers) / len(owners)
        for expert, owner in enumerate(owners):
            start = dense + (layer * len(owners) + expert) * width
            by_place[owner].append(Segment(start, start + width, str(expert), f"layer {layer}, expert {expert}"))
    return Picture(
        by_place, "Each expert lives on one rank, and tokens travel to it. Layers follow from left to right."
    )


def _spmd(plan: Plan) -> Picture:
    decisions = plan.decisions["decisions"]
    # A placement is its kind, its dimension, its runs, and the axis and number of what the ranks share out.
    splits = {name: at[3] and decisions["ratios"][at[3][0]] for name, at in decisions["homes"].items()}
    return Picture(
        _columns(splits, len(decisions["figures"]["flops_per_second"])),
        f"All ranks run one program. A pale parameter is whole on each, and the others are split. {_shown(splits)}",
    )


def _columns(splits: Mapping[str, Sequence[float] | None], places: int) -> list[list[Segment]]:
    """A column a parameter, which the ranks share in these proportions, or each hold whole."""
    count = min(len(splits), _MOST_PARAMETERS)
    names = list(splits)
    by_place: list[list[Segment]] = [[] for _ in range(places)]
    for column, name in enumerate(names[index * len(names) // count] for index in range(count)):
        left = column / count
        width = 0.9 / count
        sizes = splits[name]
        for place, parts in enumerate(by_place):
            if sizes and (total := sum(sizes)):
                start = left + width * sum(sizes[:place]) / total
                part = sizes[place] / total
                parts.append(Segment(start, start + width * part, title=f"{part:.0%} of {name}"))
            else:
                parts.append(Segment(left, left + width, title=f"all of {name}", is_copy=True))
    return by_place


def _shown(parameters: Mapping[str, Any]) -> str:
    some = f", for {_MOST_PARAMETERS} of {len(parameters):,}" * (len(parameters) > _MOST_PARAMETERS)
    return f"A column is a parameter{some}."


_LAYOUTS: dict[str, Callable[[Plan], Picture]] = {
    "data": _data,
    "sharded": _sharded,
    "pipeline": _pipeline,
    "experts": _experts,
    "spmd": _spmd,
}


_PALE = ";background:color-mix(in srgb,var(--c) 35%,var(--card));color:var(--ink)"
_UNREADABLE = (Error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def plan_section(run: RecordedRun) -> Html:
    plan = run.plan
    if not plan:
        return None
    picture = html.card(
        f"Layout {layout_text(plan)}: what each rank holds, and its share of the work",
        _from_decisions(lambda: _picture(run, plan)),
        html.paragraphs([plan.bottleneck, *plan.notes]),
        html.folded("What the layout decided", plan.details),
        wide=True,
    )
    return html.section("The plan", picture, _from_decisions(lambda: timeline_card(plan)), _alternatives(run, plan))


def fleet_section(run: RecordedRun) -> Html:
    devices = run.fleet.devices if run.fleet else ()
    predicted = run.plan.predicted_bytes if run.plan else ()
    rows = [
        (
            str(device.rank),
            f"{device.device} on {device.host}",
            device.name,
            format_flops(device.flops_per_second),
            *(format_bytes(sizes[rank]) if rank < len(sizes) else "" for sizes in (predicted, run.history.peak_bytes)),
            format_bytes(device.memory_bytes),
        )
        for rank, device in enumerate(devices)
    ]
    header = ("Rank", "Device", "Kind", "Speed", "Predicted peak", "Measured peak", "Memory")
    on_cpus = run.history.peak_bytes and any(device.device == "cpu" for device in devices)
    remarks = [_links(run), "A CPU's measured peak is the whole process's, with its libraries." * bool(on_cpus)]
    fleet = html.card(
        "Devices and their memory", html.table(header, rows, header[3:]), html.note(" ".join(remarks)), wide=True
    )
    return html.section("The fleet", fleet) if rows else None


def _from_decisions(draw: Callable[[], Html]) -> Html:
    """They are a layout's own, so reading a plan file doesn't check them."""
    try:
        return draw()
    except _UNREADABLE:
        return html.note("The decisions in plan.json are damaged, so they are not drawn.")


def _picture(run: RecordedRun, plan: Plan) -> Html:
    picture = picture_of(plan)
    shares = numbers(plan.shares)
    rows = []
    at_work = {rank: number for number, rank in enumerate(working_ranks(plan))} if picture else {}
    for rank, share in enumerate(shares):
        style = colour(rank)
        text = f"{share:.1%}" if share else "idle"
        if picture:
            parts = picture.by_place[at_work[rank] % len(picture.by_place)] if rank in at_work else ()
            boxes = [Bar(p.start, p.end, style + _PALE * (p.is_copy or not share), p.label, p.title) for p in parts]
            bar = html.share(style, share / (max(shares) or 1), text)
            rows.append(Lane(f"rank {rank}", run.device(rank), boxes, bar))
        else:
            rows.append(Lane(f"rank {rank}", run.device(rank), [Bar(0, min(share, 1), style)], text))
    return html.lanes(rows) + html.note(picture.meaning if picture else "Only the shares are on record.")


def _alternatives(run: RecordedRun, plan: Plan) -> Html:
    def time(seconds: float | None) -> str:
        return format_seconds(seconds) if seconds else ""

    def working(shares: tuple[float, ...]) -> str:
        return f"{sum(map(bool, shares))} of {len(shares)}" if shares else ""

    chosen = html.strong(layout_text(plan)), working(plan.shares), time(plan.predicted_seconds)
    rows = [
        (*chosen, time(run.per_step("seconds")), "Chosen."),
        *(
            (layout_text(o), working(o.shares), time(o.predicted_seconds), time(o.measured_seconds), o.reason)
            for o in plan.alternatives
        ),
    ]
    header = ("Layout", "Ranks at work", "Predicted", "Measured", "Why")
    return (
        html.card("What else was weighed", html.table(header, rows, header[1:4]), wide=True)
        if plan.alternatives
        else None
    )


def _links(run: RecordedRun) -> str:
    def between(values: list[float], text: Callable[[float], str]) -> str:
        return " to ".join(dict.fromkeys([text(min(values)), text(max(values))]))

    if not run.fleet or not (links := run.fleet.links):
        return ""
    rates = between([link.bytes_per_second for link in links], format_bandwidth)
    return f"Links carry {rates}, with a latency of {between([k.latency_seconds for k in links], format_seconds)}."

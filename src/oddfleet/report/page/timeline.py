"""A pipeline's step: the schedule in force, simulated with the plan's costs."""

from oddfleet.report.page.chart import Axis
from oddfleet.report.page.widgets import Box, Html, Lane, html
from oddfleet.spec.parse import parse_layout
from oddfleet.spec.plan import Plan, layout_text
from oddfleet.spec.schedule.simulate import Pass, simulate
from oddfleet.spec.stages import Chain, Stages, costs_of, schedule_for
from oddfleet.spec.text import format_seconds

_PASSES = {"F": "forward", "B": "input's gradient", "W": "weights' gradient"}
_MOST_PASSES = 4000  # More would be narrower than a pixel, and slow to schedule.


def read_stages(plan: Plan) -> tuple[Chain, Stages]:
    stages = plan.decisions["stages"]
    sequences = {name: tuple(stages[name]) for name in ("order", "cuts")}
    return Chain(**plan.decisions["chain"]), Stages(**stages | sequences)


def working_ranks(plan: Plan) -> tuple[int, ...]:
    """A layout's decisions number only these."""
    return parse_layout(layout_text(plan)).working_ranks(len(plan.shares))


def timeline_card(plan: Plan) -> Html:
    if "stages" not in plan.decisions:
        return None
    chain, stages = read_stages(plan)
    count = min(stages.microbatches, max(_MOST_PASSES // (3 * len(stages.ranks)), 1))
    size = count / stages.microbatches
    schedule = schedule_for(chain, stages, count, size, plan.decisions.get("room", 1))
    timeline = simulate(schedule, costs_of(chain, stages, count, size))
    whole, titled = timeline.seconds, count * len(stages.ranks) < _MOST_PASSES / 12
    is_timed, ranks = any(chain.overhead), working_ranks(plan)  # Under fixed shares only the costs' ratios are known.

    def box(each: Pass) -> Box:
        (kind, _, microbatch), start, end = each
        length = format_seconds(end - start) if is_timed else f"{(end - start) / whole:.1%}"
        title = f"microbatch {microbatch}, {_PASSES[kind]}: {length}" if titled else None
        return Box(start / whole, end / whole, f"--c:var(--{kind})", str(microbatch), title)

    rows = [
        Lane(f"rank {ranks[rank]}", f"stage {stage}", [box(each) for each in passes], f"{busy / whole:.0%} busy")
        for stage, (rank, passes, busy) in enumerate(
            zip(stages.order, timeline.passes, timeline.busy_seconds, strict=True)
        )
    ]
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

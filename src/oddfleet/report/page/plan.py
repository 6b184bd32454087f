"""The plan: a picture of who holds what and does how much, the other plans that were weighed, and the fleet."""

from collections.abc import Callable

from oddfleet.report.history import numbers
from oddfleet.report.page.holdings import holdings_of
from oddfleet.report.page.timeline import timeline_card, working_ranks
from oddfleet.report.page.widgets import Box, Html, Lane, colour, html
from oddfleet.report.run import Run
from oddfleet.spec.errors import Error
from oddfleet.spec.plan import Plan, layout_text
from oddfleet.spec.text import format_bandwidth, format_bytes, format_flops, format_seconds

_PALE = ";background:color-mix(in srgb,var(--c) 35%,var(--card));color:var(--ink)"
_UNREADABLE = (Error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def plan_section(run: Run) -> Html:
    if not (plan := run.plan):
        return None
    picture = html.card(
        f"Layout {layout_text(plan)}: what each rank holds, and its share of the work",
        _from_decisions(lambda: _picture(run, plan)),
        html.paragraphs([plan.bottleneck, *plan.notes]),
        html.folded("What the layout decided", plan.details),
        wide=True,
    )
    return html.section("The plan", picture, _from_decisions(lambda: timeline_card(plan)), _alternatives(run, plan))


def fleet_section(run: Run) -> Html:
    devices, predicted = run.fleet.devices if run.fleet else (), run.plan.predicted_bytes if run.plan else ()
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


def _picture(run: Run, plan: Plan) -> Html:
    holdings, shares, rows = holdings_of(plan), numbers(plan.shares), []
    at_work = {rank: number for number, rank in enumerate(working_ranks(plan))} if holdings else {}
    for rank, share in enumerate(shares):
        style, text = colour(rank), f"{share:.1%}" if share else "idle"
        if holdings:
            parts = holdings.by_place[at_work[rank] % len(holdings.by_place)] if rank in at_work else ()
            boxes = [Box(p.start, p.end, style + _PALE * (p.is_copy or not share), p.label, p.title) for p in parts]
            bar = html.share(style, share / (max(shares) or 1), text)
            rows.append(Lane(f"rank {rank}", run.device(rank), boxes, bar))
        else:
            rows.append(Lane(f"rank {rank}", run.device(rank), [Box(0, min(share, 1), style)], text))
    return html.lanes(rows) + html.note(holdings.meaning if holdings else "Only the shares are on record.")


def _alternatives(run: Run, plan: Plan) -> Html:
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


def _links(run: Run) -> str:
    def between(values: list[float], text: Callable[[float], str]) -> str:
        return " to ".join(dict.fromkeys([text(min(values)), text(max(values))]))

    if not run.fleet or not (links := run.fleet.links):
        return ""
    rates = between([link.bytes_per_second for link in links], format_bandwidth)
    return f"Links carry {rates}, with a latency of {between([k.latency_seconds for k in links], format_seconds)}."

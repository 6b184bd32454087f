"""The load of a mixture's experts, from the metrics `load/LAYER/EXPERT` that `Routing` gives."""

from collections import defaultdict

from oddfleet.report.history import Bucket, merged, thinned
from oddfleet.report.page.chart import Series, chart
from oddfleet.report.page.widgets import Box, Html, Lane, colour, html
from oddfleet.report.run import Run

_PREFIX = "metrics/load/"
_MOST_LOADS = 60_000  # That are read for the chart.


def experts_section(run: Run) -> Html:
    buckets = run.history.buckets
    if not (loads := _loads(merged(buckets[-max(len(buckets) // 10, 1) :]))):
        return None
    rows = [
        Lane(f"layer {layer}" if layer.isdecimal() else layer, "", [_box(expert, own) for expert in range(len(own))])
        for layer, own in loads.items()
    ]
    shades = [html.key("idle", _shade(0)), html.key("even", _shade(1)), html.key("twice as busy, or more", _shade(2))]

    sampled = thinned(buckets, _MOST_LOADS / sum(map(len, loads.values())))
    ratios = [(b.position.step, [load * len(own) for own in _loads(b).values() for load in own]) for b in sampled]
    series = [
        Series(name, colour(index), [(step, pick(each) if each else None) for step, each in ratios])
        for name, index, pick in (("busiest expert", 1, max), ("idlest expert", 0, min))
    ]
    grid = html.lanes(rows, height=min(max(190 // len(rows) - 6, 20), 64))
    return html.section(
        "Expert load",
        html.card("Each expert's part of its layer's tokens, in the last tenth of the run", html.legend(shades), grid),
        html.card(
            "Against an even load, by step", html.legend([each.key for each in series]), chart(series, "steps", "ratio")
        ),
    )


def _loads(bucket: Bucket) -> dict[str, list[float]]:
    """By layer, in the order of its experts."""
    loads = defaultdict(list)
    for name, (total, count) in bucket.sums.items():
        if name.startswith(_PREFIX):
            loads[name.removeprefix(_PREFIX).rpartition("/")[0]].append(total / count)
    return loads


def _box(expert: int, loads: list[float]) -> Box:
    load, count = loads[expert], len(loads)
    return Box(
        expert / count, (expert + 1) / count, _shade(load * count), f"{load:.0%}", f"expert {expert}: {load:.1%}"
    )


def _shade(ratio: float) -> str:
    tint = min(abs(ratio - 1), 1) * 0.75
    return f"--c:color-mix(in srgb,var(--c{int(ratio > 1)}) {tint:.0%},var(--line));color:var(--ink)"

"""The whole page: the verdict and the main figures, then the sections. Several runs share their charts."""

import base64
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from markupsafe import Markup

from oddfleet.config.errors import Error
from oddfleet.config.plan import layout_text
from oddfleet.config.stored import write_whole
from oddfleet.config.units import format_bytes, format_seconds
from oddfleet.config.version import __version__
from oddfleet.report.history import RunPosition, StepBucket, merged, numbers, thinned
from oddfleet.report.page.chart import TEMPLATES, Bar, Html, Lane, Marks, Quantity, Series, chart, colour, html
from oddfleet.report.page.plan import fleet_section, plan_section
from oddfleet.report.run import RankTime, RecordedRun, rank_times, verdict

# The sections that follow a run step by step: what it learns, where its time goes, and its experts' load.

# What the runs learn: loss by step, time and bytes, the loss's own metrics, and the replicas' distance.

_HELD_OUT = {"eval_loss": "held-out", "eval_ema_loss": "held-out, average", "eval_local_loss": "held-out, rank 0's own"}
_MOST_POINTS = 200
_MOST_DOTS = 40
_MOST_METRICS = 6
_FAR_APART = 30


def loss_section(runs: Sequence[RecordedRun]) -> Html:
    if not any(run.history.buckets or run.history.evaluations for run in runs):
        return None
    cards = [html.card("By step", _loss_chart(runs, 0, "steps")), html.card("By time", _loss_chart(runs, 1, "seconds"))]
    if any(run.history.position.bytes_sent for run in runs):
        cards.append(html.card("By bytes that rank 0 has sent", _loss_chart(runs, 2, "bytes")))
    series = _losses(runs, 0)
    keys = [each.key for each in series if len(runs) == 1 or each.kind != "dots"]
    if len(runs) > 1 and any(each.kind == "dots" for each in series):
        keys.append(html.key("held-out", "--c:var(--soft)", "dots"))
    return html.section("Loss", *cards, above=html.legend([*keys, *(marks.key for marks in _marks(runs, 0))]))


def figures_section(runs: Sequence[RecordedRun]) -> Html:
    names = dict.fromkeys(
        name
        for run in runs
        for bucket in thinned(run.history.buckets, 8)
        for name in bucket.sums
        if name.startswith("metrics/") and not name.startswith("metrics/load/")
    )
    cards = [_consensus(runs)]
    for name in list(names)[:_MOST_METRICS]:
        series = [over_steps(run, name, run.name, index) for index, run in enumerate(runs)]
        cards.append(html.card(f"{name.removeprefix('metrics/')}, by step", chart(series, "steps", "number")))
    for name in list(dict.fromkeys(name for run in runs for name in run.history.logged))[:_MOST_METRICS]:
        series = [
            Series(run.name, colour(index), points, "line" if len(points) > _MOST_DOTS else "dots")
            for index, run in enumerate(runs)
            if (points := _placed(run.history.logged.get(name, {}), 0, _MOST_POINTS))
        ]
        cards.append(html.card(f"{name}, by step", chart(series, "steps", "number")))
    return html.section("Other figures", *cards)


def over_steps(run: RecordedRun, figure: str, name: str, index: int) -> Series:
    points = [(bucket.position.step, bucket.mean(figure)) for bucket in run.history.buckets]
    return Series(name, colour(index), points, "line" if index < 8 else "dashed")


def _consensus(runs: Sequence[RecordedRun]) -> Html:
    series = [
        Series(run.name, colour(index), _placed(run.history.distances, 0, _MOST_POINTS))
        for index, run in enumerate(runs)
        if run.history.distances
    ]
    meaning = html.note("From rank 0's parameters to the replicas' average.")
    return html.card("Consensus distance, by step", chart(series, "steps", "number"), meaning) if series else None


def _loss_chart(runs: Sequence[RecordedRun], axis: int, quantity: Quantity) -> Html:
    """A lossy sync may send a thousandth of another's bytes, which only a logarithmic axis can show."""
    ends = [end for run in runs if (end := run.history.position[axis])]
    far_apart = max(ends, default=0) > _FAR_APART * min(ends, default=0)
    return chart(_losses(runs, axis), quantity, "number", _marks(runs, axis), log_along=far_apart)


def _losses(runs: Sequence[RecordedRun], axis: int) -> list[Series]:
    series = []
    alone = len(runs) == 1
    for index, run in enumerate(runs):
        placed = [(bucket.position[axis], bucket) for bucket in run.history.buckets]
        points = [(place, bucket.mean("loss")) for place, bucket in placed]
        band = [(place, b.lowest, b.highest) for place, b in placed if alone and b.steps > 1 and "loss" in b.sums]
        name = run.name if not alone else f"training, means of {placed[0][1].steps} steps" if band else "training"
        series.append(Series(name, colour(index), points, "line" if index < 8 else "dashed", band))
        for number, (figure, title) in enumerate(_HELD_OUT.items(), 1):
            if figure in run.history.evaluations and (alone or number == 1):
                dots = _placed(run.history.evaluations[figure], axis, _MOST_DOTS)
                name = title if alone else f"{run.name}, {title}"
                series.append(Series(name, colour(number if alone else index), dots, "dots"))
    return series


def _marks(runs: Sequence[RecordedRun], axis: int) -> list[Marks]:
    skips = [bucket.position[axis] for run in runs for bucket in run.history.buckets if bucket.skipped]
    restarts = [position[axis] for position in runs[0].history.restarts] if len(runs) == 1 else []
    both = Marks("skipped, not finite", "skip", skips), Marks("resumed", "restart", restarts)
    return [marks for marks in both if marks.places]


def _placed(values: Mapping[RunPosition, float], axis: int, most: int) -> list[tuple[float, float]]:
    return [(at[axis], values[at]) for at in thinned(list(values), most)]


# Where the time goes: each rank's step, predicted against measured, and the shares over the run.

_MOST_KEYS = 8
_MOST_SHARE_POINTS = 4000  # Of all ranks' shares.


def time_section(run: RecordedRun) -> Html:
    return html.section("Where the time goes", _ranks(run), _predictions(run), _shares(run))


def step_times(runs: Sequence[RecordedRun]) -> Html:
    series = [over_steps(run, "seconds", run.name, index) for index, run in enumerate(runs)]
    return (
        html.card("Time of a step, by step", chart(series, "steps", "seconds"))
        if any(s.points for s in series)
        else None
    )


def _ranks(run: RecordedRun) -> Html:
    times = rank_times(run)
    if not times:
        return None
    longest = max(map(sum, times))
    rows = []
    phases = [(name.replace("_", " "), f"--c:var(--{name})") for name in RankTime._fields]
    for rank, time in enumerate(times):
        edges = itertools.pairwise(itertools.accumulate(time, initial=0))
        boxes = [
            Bar(a / longest, b / longest, style, f"{(b - a) / sum(time):.0%}", f"{name}: {format_seconds(b - a)}")
            for (name, style), (a, b) in zip(phases, edges, strict=True)
            if b > a
        ]
        rows.append(Lane(f"rank {rank}", run.device(rank), boxes, format_seconds(sum(time))))
    missing = html.note("Only rank 0's times are on record.") if len(times) < run.ranks else None
    return html.card(
        "Each rank's mean step",
        html.legend([html.key(*phase) for phase in phases]),
        html.lanes(rows),
        missing,
        wide=True,
    )


def _predictions(run: RecordedRun) -> Html:
    measured = over_steps(run, "seconds", "measured", 0)
    predicted = over_steps(run, "predicted_seconds", "predicted", 1)
    if not any(seconds for _, seconds in measured.points):
        return None
    if not any(seconds for _, seconds in predicted.points):  # The plan's is the only one on record.
        predicted = replace(predicted, points=[(step, run.predicted_seconds) for step, _ in predicted.points])
    series = [measured, *[replace(predicted, kind="dashed")] * any(seconds for _, seconds in predicted.points)]
    title = "Predicted against measured, by step" if len(series) > 1 else "Time of a step, by step"
    return html.card(title, html.legend([each.key for each in series]), chart(series, "steps", "seconds"))


def _shares(run: RecordedRun) -> Html:
    buckets = run.history.buckets
    ranks = max((len(numbers(bucket.shares)) for bucket in thinned(buckets, 16)), default=0)
    if ranks < 2:
        return None
    columns, begun = [], 0.0  # Each has its first step, its last, and the edges between the ranks' shares.
    for bucket in thinned(buckets, _MOST_SHARE_POINTS / 2 / ranks):
        shares = [*numbers(bucket.shares), *[0] * ranks][:ranks]
        end = run.history.position.step if bucket is buckets[-1] else bucket.position.step
        if total := sum(shares):
            columns.append((begun, end, [min(edge / total, 1) for edge in itertools.accumulate(shares, initial=0)]))
            begun = end
    bands: list[list[tuple[float, float, float]]] = [[] for _ in range(ranks)]
    for edges, alike in itertools.groupby(columns, lambda column: column[2]):
        steps = [step for column in alike for step in column[:2]]
        for rank, band in enumerate(bands):
            band += [(step, edges[rank], edges[rank + 1]) for step in (steps[0], steps[-1])]
    series = [Series(f"rank {rank}", colour(rank), (), "area", band) for rank, band in enumerate(bands)]
    keys = [each.key for each in series] if ranks <= _MOST_KEYS else [f"rank 0 at the bottom, {ranks - 1} at the top"]
    return html.card("Shares of the work, by step", html.legend(keys), chart(series, "steps", "fraction"))


_PREFIX = "metrics/load/"
_MOST_LOADS = 60_000  # That are read for the chart.


def experts_section(run: RecordedRun) -> Html:
    """The load of a mixture's experts, from the metrics `load/LAYER/EXPERT` that `Routing` gives."""
    buckets = run.history.buckets
    loads = _loads(merged(buckets[-max(len(buckets) // 10, 1) :]))
    if not loads:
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


def _loads(bucket: StepBucket) -> dict[str, list[float]]:
    """By layer, in the order of its experts."""
    loads = defaultdict(list)
    for name, (total, count) in bucket.sums.items():
        if name.startswith(_PREFIX):
            loads[name.removeprefix(_PREFIX).rpartition("/")[0]].append(total / count)
    return loads


def _box(expert: int, loads: list[float]) -> Bar:
    load = loads[expert]
    count = len(loads)
    return Bar(
        expert / count, (expert + 1) / count, _shade(load * count), f"{load:.0%}", f"expert {expert}: {load:.1%}"
    )


def _shade(ratio: float) -> str:
    tint = min(abs(ratio - 1), 1) * 0.75
    return f"--c:color-mix(in srgb,var(--c{int(ratio > 1)}) {tint:.0%},var(--line));color:var(--ink)"


def write_report(runs: Sequence[RecordedRun], path: Path) -> None:
    try:
        write_whole(path, draw_report(runs))
    except OSError as error:
        raise Error(f"Can't write the report to {path}: {error.strerror}. Name another file with --out.") from None


def draw_report(runs: Sequence[RecordedRun]) -> str:
    package = files(__package__)
    script = package.joinpath("hover.js").read_text(encoding="utf-8")
    keys = [html.key(run.name, colour(index), "line" if index < 8 else "dashed") for index, run in enumerate(runs)]
    page = TEMPLATES.get_template("page.html").render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        runs=[_described(run) | {"key": key} for run, key in zip(runs, keys, strict=True)],
        overview=_overview(runs, keys),
        loss=loss_section(runs) or "",
        speed=html.section("Speed", step_times(runs)) if len(runs) > 1 else "",
        other_figures=figures_section(runs),
        version=__version__,
        style=package.joinpath("style.css").read_text(encoding="utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return f"{page}\n".encode(errors="replace").decode()  # A file's name need not be Unicode.


def _described(run: RecordedRun) -> dict[str, Any]:
    model = run.plan and run.plan.model
    details = [plan_section(run), experts_section(run), fleet_section(run), html.folded("config.toml", run.settings)]
    return {
        "name": run.name,
        "facts": {"model": str(model or ""), "layout": _layout(run), "sync": run.sync, "ranks": str(run.ranks)},
        "verdict": verdict(run),
        "problems": run.problems,
        "figures": _figures(run),
        "time": time_section(run),
        "details": Markup().join(filter(None, details)),
    }


def _overview(runs: Sequence[RecordedRun], keys: Sequence[Markup]) -> Html:
    names = list(_figures(runs[0]))
    rows = [(key, _layout(run), run.sync, *_figures(run).values()) for key, run in zip(keys, runs, strict=True)]
    return html.card("Side by side", html.table(["RecordedRun", "Layout", "Sync", *names], rows, names), wide=True)


def _layout(run: RecordedRun) -> str:
    return layout_text(run.plan) if run.plan else str(run.history.start.get("layout", ""))


def _figures(run: RecordedRun) -> dict[str, str]:
    """Empty where one doesn't apply."""
    step, seconds, _ = run.history.position
    step_seconds = run.per_step("seconds")
    sent = run.per_step("bytes_sent")
    return {
        "Steps": f"{step:,.0f}",
        "Skipped": f"{run.skipped:,}" if run.skipped else "",
        "Time": _duration(seconds) if seconds else "",
        "Loss": f"{run.loss:.4g}" if run.loss is not None else "not finite" * bool(run.history.buckets),
        "Held-out loss": "" if run.eval_loss is None else f"{run.eval_loss:.4g}",
        "A step": format_seconds(step_seconds) if step_seconds else "",
        "Predicted": format_seconds(run.predicted_seconds) if run.predicted_seconds else "",
        "Sent a step": format_bytes(sent) if sent else "",
    }


def _duration(seconds: float) -> str:
    if seconds < 120:
        return format_seconds(seconds) if seconds < 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"

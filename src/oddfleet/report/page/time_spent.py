"""Where the time goes: each rank's step, predicted against measured, and the shares over the run."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from oddfleet.report.history import numbers, thinned
from oddfleet.report.page.chart import Series, chart
from oddfleet.report.page.learning import over_steps
from oddfleet.report.page.widgets import Box, Html, Lane, colour, html
from oddfleet.report.run import Run
from oddfleet.report.verdict import RankTime, rank_times
from oddfleet.spec.text import format_seconds

_MOST_KEYS = 8
_MOST_POINTS = 4000  # Of all ranks' shares.


def time_section(run: Run) -> Html:
    return html.section("Where the time goes", _ranks(run), _predictions(run), _shares(run))


def step_times(runs: Sequence[Run]) -> Html:
    series = [over_steps(run, "seconds", run.name, index) for index, run in enumerate(runs)]
    return (
        html.card("Time of a step, by step", chart(series, "steps", "seconds"))
        if any(s.points for s in series)
        else None
    )


def _ranks(run: Run) -> Html:
    if not (times := rank_times(run)):
        return None
    longest, rows = max(map(sum, times)), []
    phases = [(name.replace("_", " "), f"--c:var(--{name})") for name in RankTime._fields]
    for rank, time in enumerate(times):
        edges = itertools.pairwise(itertools.accumulate(time, initial=0))
        boxes = [
            Box(a / longest, b / longest, style, f"{(b - a) / sum(time):.0%}", f"{name}: {format_seconds(b - a)}")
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


def _predictions(run: Run) -> Html:
    measured, predicted = (
        over_steps(run, "seconds", "measured", 0),
        over_steps(run, "predicted_seconds", "predicted", 1),
    )
    if not any(seconds for _, seconds in measured.points):
        return None
    if not any(seconds for _, seconds in predicted.points):  # The plan's is the only one on record.
        predicted = replace(predicted, points=[(step, run.predicted_seconds) for step, _ in predicted.points])
    series = [measured, *[replace(predicted, kind="dashed")] * any(seconds for _, seconds in predicted.points)]
    title = "Predicted against measured, by step" if len(series) > 1 else "Time of a step, by step"
    return html.card(title, html.legend([each.key for each in series]), chart(series, "steps", "seconds"))


def _shares(run: Run) -> Html:
    buckets = run.history.buckets
    ranks = max((len(numbers(bucket.shares)) for bucket in thinned(buckets, 16)), default=0)
    if ranks < 2:
        return None
    columns, begun = [], 0.0  # Each has its first step, its last, and the edges between the ranks' shares.
    for bucket in thinned(buckets, _MOST_POINTS / 2 / ranks):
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

"""What the runs learn: loss by step, time and bytes, the loss's own metrics, and the replicas' distance."""

from collections.abc import Mapping, Sequence

from oddfleet.report.history import Position, thinned
from oddfleet.report.page.chart import Marks, Quantity, Series, chart
from oddfleet.report.page.widgets import Html, colour, html
from oddfleet.report.run import Run

_HELD_OUT = {"eval_loss": "held-out", "eval_ema_loss": "held-out, average", "eval_local_loss": "held-out, rank 0's own"}
_MOST_POINTS, _MOST_DOTS, _MOST_METRICS = 200, 40, 6
_FAR_APART = 30


def loss_section(runs: Sequence[Run]) -> Html:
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


def figures_section(runs: Sequence[Run]) -> Html:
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
    return html.section("Other figures", *cards)


def over_steps(run: Run, figure: str, name: str, index: int) -> Series:
    points = [(bucket.position.step, bucket.mean(figure)) for bucket in run.history.buckets]
    return Series(name, colour(index), points, "line" if index < 8 else "dashed")


def _consensus(runs: Sequence[Run]) -> Html:
    series = [
        Series(run.name, colour(index), _placed(run.history.distances, 0, _MOST_POINTS))
        for index, run in enumerate(runs)
        if run.history.distances
    ]
    meaning = html.note("From rank 0's parameters to the replicas' average.")
    return html.card("Consensus distance, by step", chart(series, "steps", "number"), meaning) if series else None


def _loss_chart(runs: Sequence[Run], axis: int, quantity: Quantity) -> Html:
    """A lossy sync may send a thousandth of another's bytes, which only a logarithmic axis can show."""
    ends = [end for run in runs if (end := run.history.position[axis])]
    far_apart = max(ends, default=0) > _FAR_APART * min(ends, default=0)
    return chart(_losses(runs, axis), quantity, "number", _marks(runs, axis), log_along=far_apart)


def _losses(runs: Sequence[Run], axis: int) -> list[Series]:
    series, alone = [], len(runs) == 1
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


def _marks(runs: Sequence[Run], axis: int) -> list[Marks]:
    skips = [bucket.position[axis] for run in runs for bucket in run.history.buckets if bucket.skipped]
    restarts = [position[axis] for position in runs[0].history.restarts] if len(runs) == 1 else []
    both = Marks("skipped, not finite", "skip", skips), Marks("resumed", "restart", restarts)
    return [marks for marks in both if marks.places]


def _placed(values: Mapping[Position, float], axis: int, most: int) -> list[tuple[float, float]]:
    return [(at[axis], values[at]) for at in thinned(list(values), most)]

"""Line and area charts. The SVG stretches to any width, and its labels are HTML, so that they keep their size."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from oddfleet.report.page.axis import Axis, Quantity, make_axis
from oddfleet.report.page.markup import Html, join, key, tag

_SIDE = 1000


@dataclass(frozen=True)
class Series:
    name: str
    style: str
    """Sets its colour."""
    points: Sequence[tuple[float, float | None]]
    """A line breaks at `None`."""
    kind: Literal["line", "dashed", "dots", "area"] = "line"
    band: Sequence[tuple[float, float, float]] = ()
    """An area's lower and upper edge, or a line's range."""

    @property
    def key(self) -> Html:
        return key(self.name, self.style, self.kind)


@dataclass(frozen=True)
class Marks:
    """Places on the horizontal axis."""

    name: str
    kind: Literal["skip", "restart"]
    places: Sequence[float]

    @property
    def key(self) -> Html:
        return key(self.name, "", self.kind)


def chart(
    series: Sequence[Series], along: Quantity, up: Quantity, marks: Sequence[Marks] = (), *, log_along: bool = False
) -> Html:
    xs = [x for each in series for x, _ in each.points] + [x for each in series for x, _, _ in each.band]
    ys = [y for each in series for _, y in each.points if y is not None]
    ys += [upper for each in series if each.kind == "area" for _, _, upper in each.band]
    x = make_axis([value for value in xs if value > 0 or not log_along], along, may_log=log_along)
    y = make_axis(ys, up, vertical=True, may_log=up in ("number", "seconds"))
    shapes = [tag("path.grid", d="".join(f"M0 {_SIDE * (1 - place):.1f}H{_SIDE}" for place, _ in y.labels()))]
    shapes += [_band(each, x, y) for each in series if each.band]
    for some in marks:
        top = 0 if some.kind == "restart" else 0.96 * _SIDE
        places = dict.fromkeys(round(_SIDE * x.place(value)) for value in some.places)
        shapes.append(tag(f"path.{some.kind}", d="".join(f"M{place} {top:g}V{_SIDE}" for place in places)))
    for each in series:
        if path := "".join(_strokes(each, x, y)):
            shapes.append(tag(f"path.{each.kind}", d=path, style=each.style, data_name=each.name))
    names = ", ".join(each.name for each in series[:8])
    return tag(
        "div.plot",
        tag("svg", *shapes, viewBox=f"0 0 {_SIDE} {_SIDE}", preserveAspectRatio="none", role="img", aria_label=names),
        *(tag("span.y", text, style=f"bottom:{place:.2%}") for place, text in y.labels()),
        tick_labels(x),
        None if ys else tag("span.nothing", "No finite value"),
        data_x=_scale(x, "step " * (along == "steps")),
        data_y=_scale(y, ""),
    )


def tick_labels(axis: Axis) -> Html:
    return join(tag("span.x", text, style=f"left:{place:.2%}") for place, text in axis.labels())


def _scale(axis: Axis, prefix: str) -> str:
    """What the script needs to read a value back from its place."""
    return json.dumps([axis.low, axis.high, axis.is_log, prefix, f"{' ' * axis.unit.isalpha()}{axis.unit}"])


def _path(points: Iterable[tuple[float, float]], x: Axis, y: Axis) -> str:
    return "M" + "L".join(f"{_SIDE * x.place(a):.2f} {_SIDE * (1 - y.place(b)):.2f}" for a, b in points)


def _strokes(series: Series, x: Axis, y: Axis) -> Iterator[str]:
    """A stroke of no length shows as a dot."""
    for _, run in itertools.groupby(series.points, lambda point: point[1] is None):
        known = [(a, b) for a, b in run if b is not None]
        if series.kind == "dots" or len(known) == 1:
            yield from (_path([point], x, y) + "h0" for point in known)
        elif known:
            yield _path(known, x, y)


def _band(series: Series, x: Axis, y: Axis) -> Html:
    outline = [(a, upper) for a, _, upper in series.band] + [(a, lower) for a, lower, _ in reversed(series.band)]
    kind, title = ("area", tag("title", series.name)) if series.kind == "area" else ("range", None)
    return tag(f"path.{kind}", title, d=_path(outline, x, y) + "Z", style=series.style)

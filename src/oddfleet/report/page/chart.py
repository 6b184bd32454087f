"""Line and area charts, drawn by matplotlib. The page's style sheet colours them, so that they follow its theme."""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import jinja2
import matplotlib
import numpy
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

# The page's templates, and the macros of `widgets.html` as functions. All text that goes in is escaped.

Html = Any
"""What a macro returns: markup that is safe as it is. None and the empty string stand for nothing."""
TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
TEMPLATES.filters["percent"] = "{:.2%}".format
html: Any = TEMPLATES.get_template("widgets.html").module


class Bar(NamedTuple):
    start: float
    end: float
    """From 0 to 1."""
    style: str
    label: str = ""
    """Shown if there is room."""
    title: str | None = None


class Lane(NamedTuple):
    """A row of boxes: a rank's time, what it holds, a pipeline's passes, or the load of a layer's experts."""

    name: str
    detail: str
    boxes: Sequence[Bar]
    after: str = ""


def colour(index: int) -> str:
    """Of a run or a rank."""
    return f"--c:var(--c{index % 8})"


Quantity = Literal["number", "steps", "seconds", "bytes", "fraction", "ratio"]
_UNITS: dict[Quantity, Sequence[tuple[float, str]]] = {
    "seconds": ((1e-3, " ms"), (1, " s"), (60, " min"), (3600, " h")),
    "bytes": ((1, " B"), (1e3, " kB"), (1e6, " MB"), (1e9, " GB"), (1e12, " TB")),
    "fraction": ((0.01, "%"),),
    "ratio": ((1, "×"),),
}
_WIDE_RANGE = 40  # From here on, an axis may be logarithmic.
_SMALLEST = 1e-100
_SIDE = 1000  # Of the picture, in points.
_SVG = "{http://www.w3.org/2000/svg}"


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
    def key(self) -> Markup:
        return Markup(html.key(self.name, self.style, self.kind))


@dataclass(frozen=True)
class Marks:
    """Places on the horizontal axis."""

    name: str
    kind: Literal["skip", "restart"]
    places: Sequence[float]

    @property
    def key(self) -> Markup:
        return Markup(html.key(self.name, "", self.kind))


class Axis:
    """Its ends and ticks are in its unit, or their logarithms. Only plain numbers need not start at 0."""

    def __init__(self, values: Sequence[float], quantity: Quantity, *, vertical: bool = False, may_log: bool = False):
        low, high = min(values, default=0), max(values, default=1)
        units = _UNITS.get(quantity, ((1, ""),))
        self._size, self._unit = next((unit for unit in reversed(units) if high >= 2 * unit[0]), units[0])
        self._prefix = "step " if quantity == "steps" else ""
        self._is_log = may_log and low > _SMALLEST and high > _WIDE_RANGE * low
        if quantity != "number" and not self._is_log:
            low = min(low, 0)
        low, high = self._scaled([low, high])
        if high - low <= max(1e-4 * abs(high), 1e-12):  # A flat line goes in the middle.
            margin = abs(high) / 10 if abs(high) > 1e-9 else 1
            low, high = low - margin * bool(low), high + margin
        locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=self._is_log or quantity == "steps", min_n_ticks=1)
        ticks = locator.tick_values(low, high)
        self.ends = (float(ticks[0]), float(ticks[-1])) if vertical else (float(low), float(high))
        self.ticks = [tick for tick in ticks if self.ends[0] <= tick <= self.ends[1] + 1e-9 * (high - low)]

    def place(self, values: Any) -> Any:
        """Between the ends. None becomes NaN, at which a line breaks."""
        return self._scaled(values).clip(*self.ends)

    def labels(self) -> list[tuple[float, str]]:
        """Each tick's place from 0 to 1, and its text."""
        low, high = self.ends
        return [((tick - low) / (high - low), self._text(10**tick if self._is_log else tick)) for tick in self.ticks]

    def as_json(self) -> str:
        """What the script needs to read a value back from its place."""
        return json.dumps([*self.ends, bool(self._is_log), self._prefix, self._unit])

    def _scaled(self, values: Any) -> Any:
        scaled = numpy.array(values, dtype=float) / self._size
        return numpy.log10(scaled.clip(min=_SMALLEST)) if self._is_log else scaled

    def _text(self, value: float) -> str:
        if not self._unit and 1e4 <= self.ends[1] < 1e9:
            return str(EngFormatter(sep="")(value))
        return f"{value:g}{self._unit}".replace("-", "−") if value else "0"


def chart(
    series: Sequence[Series], along: Quantity, up: Quantity, marks: Sequence[Marks] = (), *, log_along: bool = False
) -> Markup:
    xs = [x for each in series for x, _ in each.points] + [x for each in series for x, _, _ in each.band]
    ys = [y for each in series for _, y in each.points if y is not None]
    ys += [upper for each in series if each.kind == "area" for _, _, upper in each.band]
    x = Axis([value for value in xs if value > 0 or not log_along], along, may_log=log_along)
    y = Axis(ys, up, vertical=True, may_log=up in ("number", "seconds"))

    with matplotlib.rc_context({"path.simplify": False, "path.snap": False, "savefig.bbox": None}):
        figure = Figure(figsize=(_SIDE / 72, _SIDE / 72), frameon=False)
        axes = figure.add_axes((0, 0, 1, 1), xlim=x.ends, ylim=y.ends)
        axes.set_axis_off()
        drawn: list[tuple[Artist, dict[str, str]]] = [(axes.hlines(y.ticks, *x.ends), {"class": "grid"})]
        for each in (each for each in series if each.band):
            places, lower, upper = zip(*each.band, strict=True)
            outline = x.place([*places, *places[::-1]]), y.place([*upper, *lower[::-1]])
            attributes = {"class": "area", "title": each.name} if each.kind == "area" else {"class": "range"}
            drawn.append((axes.fill(*outline)[0], attributes | {"style": each.style}))
        for some in marks:
            top = y.ends[1] if some.kind == "restart" else y.ends[0] + 0.04 * (y.ends[1] - y.ends[0])
            drawn.append((axes.vlines(x.place(some.places), y.ends[0], top), {"class": some.kind}))
        for each in (each for each in series if each.points):
            places, values = zip(*each.points, strict=True)
            (line,) = axes.plot(x.place(places), y.place(values))
            drawn.append((line, {"class": each.kind, "style": each.style, "data-name": each.name}))
        svg = _themed_svg(figure, drawn, ", ".join(each.name for each in series[:8]))
    return Markup(html.plot(svg, x, y, not ys))


def _themed_svg(figure: Figure, drawn: Sequence[tuple[Artist, dict[str, str]]], label: str) -> Markup:
    """Each artist's outline, with these attributes in place of matplotlib's own colours and ids."""
    for number, (artist, _) in enumerate(drawn):
        artist.set_gid(f"drawn {number}")
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg")
    groups = {group.get("id"): group for group in ElementTree.fromstring(buffer.getvalue()).iter(f"{_SVG}g")}
    frame = {"viewBox": f"0 0 {_SIDE} {_SIDE}", "preserveAspectRatio": "none", "role": "img", "aria-label": label}
    svg = ElementTree.Element("svg", frame)
    for number, (_, attributes) in enumerate(drawn):
        outline = "".join(path.get("d", "") for path in groups[f"drawn {number}"].iter(f"{_SVG}path"))
        outline = re.sub(r"-?[\d.]+", lambda number: f"{abs(float(number[0])):.2f}", outline)
        outline = re.sub(r"\s*([MLz])\s*", r"\1", outline).strip()
        if attributes["class"] == "dots":
            outline = outline.replace("L", "M")
        outline = re.sub(r"(M[\d. ]+)(?=M|$)", r"\1h0", outline)  # A stroke of no length shows as a dot.
        if outline:
            title = attributes.pop("title", None)
            path = ElementTree.SubElement(svg, "path", attributes, d=outline)
            if title:
                ElementTree.SubElement(path, "title").text = title
    return Markup(ElementTree.tostring(svg, encoding="unicode"))

"""Rows of boxes: each rank's time, what it holds, a pipeline's passes, and the load of experts."""

from collections.abc import Sequence
from typing import NamedTuple

from oddfleet.report.page.markup import Html, tag

_MOST_ROOMY = 12


class Box(NamedTuple):
    start: float
    end: float
    """From 0 to 1."""
    style: str
    label: str = ""
    """Shown if there is room."""
    title: str | None = None


class Lane(NamedTuple):
    name: str
    detail: str
    boxes: Sequence[Box]
    after: object = None


def lanes(rows: Sequence[Lane], below: Html | None = None) -> Html:
    """Many rows are drawn thin, and their words become tooltips."""
    thin, cells = len(rows) > _MOST_ROOMY, []
    for row in rows:
        detail = tag("small", row.detail) if row.detail and not thin else None
        cells.append(tag("div.name", row.name, detail, title=f"{row.name}, {row.detail}" if row.detail else row.name))
        cells.append(tag("div.lane", *(_box(box, thin) for box in row.boxes if box.end > box.start)))
        cells.append(tag("div.after", row.after))
    return tag(f"div.lanes.{'thin' * thin}", *cells, below and tag("div.ruler", below))


def _box(box: Box, thin: bool) -> Html:
    label = tag(f"b.{'long' * (len(box.label) > 2)}", box.label) if box.label and not thin else None
    return tag(
        "span", label, style=f"left:{box.start:.2%};width:{box.end - box.start:.2%};{box.style}", title=box.title
    )

"""The page's templates, and the macros of `widgets.html` as functions. All text that goes in is escaped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

Html = Any
"""What a macro returns: markup that is safe as it is. None and the empty string stand for nothing."""
TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
TEMPLATES.filters["percent"] = "{:.2%}".format
html: Any = TEMPLATES.get_template("widgets.html").module


class Box(NamedTuple):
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
    boxes: Sequence[Box]
    after: str = ""


def colour(index: int) -> str:
    """Of a run or a rank."""
    return f"--c:var(--c{index % 8})"

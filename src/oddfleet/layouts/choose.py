"""From a layout's name to its code. Each is imported when it is used, as some need much of torch and scipy."""

from importlib import import_module
from typing import TYPE_CHECKING

from oddfleet.layouts.protocol import LayoutClass

if TYPE_CHECKING:
    from oddfleet.layouts.estimating import Estimator

_PREFIXES = {"data": "Data", "sharded": "Sharded", "pipeline": "Pipeline", "experts": "Experts", "spmd": "SPMD"}
NAMES = tuple(_PREFIXES)
"""In the order in which they are weighed: those whose estimates cost least come first."""


def layout_class(name: str) -> LayoutClass:
    found: LayoutClass = getattr(import_module(f"oddfleet.layouts.{name}.layout"), f"{_PREFIXES[name]}Layout")
    return found


def estimator_class(name: str) -> "type[Estimator]":
    found: type[Estimator] = getattr(import_module(f"oddfleet.layouts.{name}.estimate"), f"{_PREFIXES[name]}Estimator")
    return found

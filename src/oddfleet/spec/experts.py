"""The options of the `experts` layout."""

from dataclasses import dataclass

from oddfleet.spec.options import SplitOptions


@dataclass(frozen=True, kw_only=True)
class Experts(SplitOptions):
    """Each expert of a mixture lives on one rank, and tokens travel to it."""

    name = "experts"

"""The options of the `sharded` layout."""

from dataclasses import dataclass

from oddfleet.spec.options import SplitOptions


@dataclass(frozen=True, kw_only=True)
class Sharded(SplitOptions):
    """Each rank stores a part of every parameter, by its memory, and takes rows by its speed."""

    name = "sharded"

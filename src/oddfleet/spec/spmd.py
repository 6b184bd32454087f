"""The options of the `spmd` layout."""

from dataclasses import dataclass

from oddfleet.spec.options import SplitOptions


@dataclass(frozen=True, kw_only=True)
class SPMD(SplitOptions):
    """All ranks run one synthesised program, on shards of unequal size."""

    name = "spmd"

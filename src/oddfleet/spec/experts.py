"""The options of the `experts` layout."""

from dataclasses import dataclass

from oddfleet.spec.options import SplitOptions, bounded


@dataclass(frozen=True, kw_only=True)
class Experts(SplitOptions):
    """Each expert of a mixture lives on one rank, and tokens travel to it."""

    name = "experts"
    rebalance: int = bounded(16, at_least=0)
    """The steps between two looks at the load, after which experts may move. With 0 they never do."""
    lend: bool | None = None
    """Whether a rank with too much to do lends an expert's weights for a pass. Default: where the link makes it pay."""
    chunks: int | None = bounded(None, at_least=1)
    """The parts in which tokens travel, so that one is served while the next arrives. Default: by the link."""

"""The options of the `pipeline` layout."""

from dataclasses import dataclass
from typing import Literal

from oddfleet.spec.options import SplitOptions, bounded


@dataclass(frozen=True, kw_only=True)
class Pipeline(SplitOptions):
    """The model is cut into stages, through which microbatches flow."""

    name = "pipeline"
    schedule: Literal["auto", "gpipe", "1f1b", "zb-h1", "zb-h2", "zb-v"] = "auto"
    microbatches: int | None = bounded(None, at_least=1)
    """Of each replica's rows. Default: the number that is predicted to be fastest."""
    warmup: int | None = bounded(None, at_least=1)
    """The forward passes that the first stage runs before its first backward. Default: the schedule's own."""
    cuts: str = ""
    """The modules at which the second and later stages begin, as in `blocks.2/blocks.5.mlp`. Default: measured."""
    order: str = ""
    """A replica's ranks from the first stage to the last, as in `1/0/2`. Default: the fastest."""

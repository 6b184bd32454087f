"""The options of the `spmd` layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oddfleet.spec.errors import Error
from oddfleet.spec.options import SplitOptions, bounded

Wish = Literal["auto", "always", "never"]


@dataclass(frozen=True, kw_only=True)
class SPMD(SplitOptions):
    """All ranks run one synthesised program, on shards of unequal size."""

    name = "spmd"
    collectives: Literal["auto", "padded", "exact"] = "auto"
    """Whether unequal shards are filled up to the largest for one collective, or sent as they are."""
    stored: Wish = "auto"
    """Whether a parameter that is used whole is kept split, and gathered for use."""
    factors: Wish = "auto"
    """Whether a linear layer's gradient is formed from gathered inputs and output gradients, and not summed."""
    gflops: str | float | None | Sequence[float] = None  # noqa: RUF036
    """Each rank's GFLOP/s, as `(50, 20)` or `50/20`, or one number for all. Default: measured."""
    mbit: float | None = bounded(None, above=0)
    """What each rank sends in a second, and receives. Default: each collective is measured."""
    latency_ms: float | None = bounded(None, at_least=0)
    """Of a collective. Default: measured, or 0.2 where `mbit` is given."""
    search_seconds: float = bounded(60, at_least=0)
    """After this time a search takes the best program so far."""

    def __post_init__(self) -> None:
        if self.gflops is not None:
            given = self.gflops if isinstance(self.gflops, tuple | list) else str(self.gflops).split("/")
            try:
                speeds = [float(speed) for speed in given]
            except (TypeError, ValueError):
                speeds = []
            if not speeds or not all(0 < speed < math.inf for speed in speeds):
                raise Error(
                    f"The option gflops of spmd takes a number above 0 a rank, as in 50/20, not {self.gflops!r}."
                )
            object.__setattr__(self, "gflops", "/".join(f"{speed:g}" for speed in speeds))
        super().__post_init__()

    def flops_per_second(self) -> tuple[float, ...]:
        return tuple(float(speed) * 1e9 for speed in str(self.gflops).split("/")) if self.gflops else ()

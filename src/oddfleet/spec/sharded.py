"""The options of the `sharded` layout."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from oddfleet.spec.errors import Error
from oddfleet.spec.options import SplitOptions, bounded
from oddfleet.spec.shares import normalise

Keep = Literal["none", "forward", "all"]
Prefetch = Literal["none", "before", "after"]


@dataclass(frozen=True, kw_only=True)
class Sharded(SplitOptions):
    """Each rank stores a part of every parameter, by its memory, and takes rows by its speed."""

    name = "sharded"
    keep: Literal["auto", "none", "forward", "all"] = "auto"
    """How long gathered weights stay: not at all, from forward to backward, or always. Default: the most that fits."""
    prefetch: Prefetch = "before"
    """When backward starts to gather the next unit: before or after the present one's, or not until it is needed."""
    offload: bool = False
    """Whether the pieces, and the optimizer's step, are on the CPU."""
    unit: float | None = bounded(None, at_least=1)
    """The least number of parameters that are gathered as one. Default: the model's repeated blocks."""
    storage: str = ""
    """What each rank of a replica stores, as in `3:1`. Default: by their memory."""

    def __post_init__(self) -> None:
        given: object = self.storage
        if isinstance(given, Iterable) and not isinstance(given, str):
            object.__setattr__(self, "storage", ":".join(map(str, given)))
        super().__post_init__()
        self.storage_shares()
        if self.unit is not None:
            object.__setattr__(self, "unit", math.ceil(self.unit))

    def storage_shares(self) -> tuple[float, ...] | None:
        try:
            values = [float(text) for text in self.storage.split(":")] if self.storage else None
        except ValueError:
            values = [math.nan]
        if values and not (any(values) and all(0 <= value < math.inf for value in values)):
            raise Error(
                f"The option storage of sharded takes numbers of 0 or more, one a rank and not all 0, such as 3:1, "
                f"not {self.storage!r}."
            )
        return normalise(values) if values else None

    def replica_size(self, ranks: int) -> int:
        size, shares = super().replica_size(ranks), self.storage_shares()
        if shares and len(shares) != size:
            raise Error(
                f"storage={self.storage} has {len(shares)} entries for {size} rank{'s' * (size > 1)}"
                f"{' in each replica' * (self.replicas > 1)}. Give one a rank."
            )
        return size

"""What a dry run on the first batch reveals about the user's model and loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar


class _Named(Protocol):
    @property
    def name(self) -> str: ...


NamedT = TypeVar("NamedT", bound=_Named)
BufferRule = Literal["mean", "sum"]
"""How the changes that parts of a batch make to a buffer add up to the change that the whole batch makes."""


@dataclass(frozen=True)
class Profile:
    """What holds on every rank. The defaults are safe, and stand where a dry run failed."""

    gradient_order: list[str] = field(default_factory=list)
    """Shards, by their labels, in the order in which backward finishes their gradients."""
    sparse: list[str] = field(default_factory=list)
    """Parameters whose gradients are sparse."""
    terms_per_sample: float = 1.0
    couples_samples: bool = False
    """Whether the loss calls `all_rows`."""
    shares_statistics: bool = False
    """Whether a layer calls `sharing`."""
    carries: bool = False

    def by_arrival(self, shards: Sequence[NamedT]) -> list[NamedT]:
        """Those with dense gradients, in the order in which these are ready. Unseen ones come last, last first."""
        places = {name: place for place, name in enumerate(self.gradient_order)}
        dense = [shard for shard in reversed(shards) if shard.name not in self.sparse]
        return sorted(dense, key=lambda shard: places.get(shard.name, len(places)))


@dataclass(frozen=True)
class DryRun:
    """What one rank found out."""

    profile: Profile | None = None
    seconds_per_sample: float | None = None
    bytes_per_sample: float | None = None
    """That activations take at their peak."""


def agreed_profile(profiles: Sequence[Profile]) -> Profile:
    """Ranks may have tried different samples. What any of them found holds for all."""
    if not profiles:
        return Profile()
    return Profile(
        gradient_order=list(dict.fromkeys(name for profile in profiles for name in profile.gradient_order)),
        sparse=sorted({name for profile in profiles for name in profile.sparse}),
        terms_per_sample=max(profile.terms_per_sample for profile in profiles),
        couples_samples=any(profile.couples_samples for profile in profiles),
        shares_statistics=any(profile.shares_statistics for profile in profiles),
        carries=any(profile.carries for profile in profiles),
    )

"""The trainer's plain arguments, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass

from oddfleet.spec.options import Decay, LayoutOptions, Mean, check_positive
from oddfleet.spec.parse import parse_ema, parse_layout, parse_sync
from oddfleet.spec.plan import Plan
from oddfleet.spec.shares import check_shares
from oddfleet.spec.syncs import SyncOptions

_LONGEST_SECONDS = 1e7  # Backends count milliseconds in few bits, so "for ever" is some months.


@dataclass(frozen=True)
class Settings:
    layout: LayoutOptions
    sync: SyncOptions
    shares: tuple[float, ...] | None
    clip_norm: float | None
    clip_value: float | None
    microbatch_size: int | None
    ema: Decay | Mean | None

    def common(self) -> dict[str, str]:
        """Those that must be the same on every rank."""
        return {name: str(value) for name, value in vars(self).items() if name != "microbatch_size"}


def read_settings(
    ranks: int,
    layout: object,
    sync: object,
    shares: Sequence[float] | None,
    clip_norm: float | None,
    clip_value: float | None,
    microbatch_size: int | None,
    ema: object,
) -> Settings:
    if isinstance(layout, Plan):
        shares = layout.shares if shares is None else shares
        layout = f"{layout.layout}:{layout.options}"
    chosen = parse_layout(layout)
    check_positive("clip_norm", clip_norm)
    check_positive("clip_value", clip_value)
    check_positive("microbatch_size", microbatch_size, whole=True)
    return Settings(
        chosen,
        parse_sync(sync),
        None if shares is None else check_shares(shares, ranks),
        clip_norm,
        clip_value,
        microbatch_size,
        None if ema is None else parse_ema(ema),
    )


def check_timeout(seconds: float) -> float:
    check_positive("timeout", 0 if seconds is None else seconds)
    return min(seconds, _LONGEST_SECONDS)

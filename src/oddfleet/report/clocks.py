"""One clock for all ranks. Each host's monotonic clock starts at another moment.

No rank gets out of an exchange before every other has gone in. That bounds the offset between two clocks from both
sides, and over a few exchanges the bounds close in to about one round trip.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from oddfleet.comm.group import Group

_ROUNDS = 12

Visit = Sequence[float]
"""When a rank went into an exchange and when it came out, on its own clock."""


class Offset(NamedTuple):
    seconds: float
    """How far a rank's clock is ahead of the main rank's."""
    error_seconds: float
    """The most by which that can be wrong."""


def measure_offsets(group: Group) -> list[Offset]:
    visits = []
    for _ in range(_ROUNDS):
        entered = time.monotonic()
        group.exchange("the clocks")
        visits.append((entered, time.monotonic()))
    main, *others = group.exchange("the times", visits)
    return [Offset(0, 0), *(offset_between(main, theirs) for theirs in others)]


def offset_between(main: Sequence[Visit], other: Sequence[Visit]) -> Offset:
    least = max(theirs[0] - mine[1] for mine, theirs in zip(main, other, strict=True))
    most = min(theirs[1] - mine[0] for mine, theirs in zip(main, other, strict=True))
    seconds = 0.0 if least <= 0 <= most else (least + most) / 2  # Ranks on one host read the same clock.
    return Offset(seconds, max(abs(seconds - least), abs(most - seconds)))

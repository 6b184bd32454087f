"""What the passes and transfers of one microbatch cost, in time and in memory."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Costs:
    forward: tuple[float, ...]
    """Seconds, one a chunk; so are `backward` and `weight`."""
    backward: tuple[float, ...]
    weight: tuple[float, ...]
    delay: tuple[float, ...]
    """One a cut: seconds from the start of a transfer to its arrival. A cut inside one device costs nothing."""
    occupied: tuple[float, ...]
    """One a cut: the part of the delay for which a transfer fills its direction of the link, so that others queue."""
    held: tuple[float, ...]
    """One a chunk: memory from F to B, in any unit."""
    kept: tuple[float, ...]
    """One a chunk: memory from B to W."""
    memory: tuple[float, ...]
    """One a device: the most that it may hold."""

    @classmethod
    def uniform(
        cls,
        stages: int,
        forward: float = 1,
        backward: float = 1,
        weight: float = 1,
        delay: float = 0,
        *,
        occupied: float = 0,
        held: float = 1,
        kept: float = 0.5,
        memory: float = math.inf,
        chunks: int | None = None,
    ) -> Self:
        """Equal stages. The figures are a whole stage's: where it has two of the `chunks`, each gets half."""
        count = chunks or stages

        def shared(value: float) -> tuple[float, ...]:
            return (value * stages / count,) * count

        return cls(
            forward=shared(forward),
            backward=shared(backward),
            weight=shared(weight),
            delay=(delay,) * (count - 1),
            occupied=(occupied,) * (count - 1),
            held=shared(held),
            kept=shared(kept),
            memory=(memory,) * stages,
        )


def fits(amount: float, memory: float) -> bool:
    """Whether it does but for the rounding of a sum."""
    return amount <= memory * (1 + 1e-9)

"""What an entrant is made from, and what it offers."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import nn

from oddfleet.bench.workload import Batch, Workload


class Cost(NamedTuple):
    """Of one step on this rank, by the entrant's own account."""

    phase_seconds: dict[str, float]
    bytes_sent: int
    skipped: bool = False


class Entrant(Protocol):
    def step(self, batch: Batch) -> Cost:
        """One update from the global batch."""

    def trace(self, batches: Sequence[Batch], file: Path) -> None:
        """Step through the batches under the profiler, the first to warm it up. The main rank writes the file."""


@dataclass
class Arena:
    """The default process group is up, unless the rank is alone."""

    workload: Workload
    device: torch.device
    rank: int
    size: int
    meta: bool = False
    """Whether a contender that splits the model is to build it on the meta device."""
    budgets: Sequence[int] | None = None
    """Each rank's, if the user has set them."""
    observer: Callable[[str], None] | None = None
    """Is told of the end of "build", and of each "forward", "backward" and "optimizer"."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    notes: list[str] = field(default_factory=list)
    """What a reader of the figures should know."""
    build_seconds: float = 0.0

    def build(self, *, split: bool) -> nn.Module:
        start = time.perf_counter()
        model = self.workload.model(meta=split and self.meta)
        self.build_seconds += time.perf_counter() - start
        self.ended("build")
        return model

    def ended(self, phase: str) -> None:
        if self.observer:
            self.observer(phase)

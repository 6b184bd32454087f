"""How many samples a device takes in one pass: the user's limit, the estimate, and what running out has taught."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator

import torch

from oddfleet.accelerator import empty_cache, is_out_of_memory
from oddfleet.config.errors import Error, OutOfMemory, Phase, Replan
from oddfleet.data.batch import Batch


@contextlib.contextmanager
def retry_if_full(learn: Callable[[BaseException], None], phase: Phase) -> Iterator[None]:
    """Running out of memory in this becomes a `Replan`, unless `learn`, which hears of it first, gives up."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        learn(error)
        raise Replan(OutOfMemory(phase)) from None


def free_caches(device: torch.device) -> None:
    gc.collect()
    empty_cache(device)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a step's passes. What they keep until backward would look long-lived to Python's collector, which would then
    walk the whole heap every few steps: on each rank at another moment, while all others wait.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class MicrobatchLimit:
    """Limits count samples of the first batch's size, so that longer samples go fewer at a time."""

    def __init__(self, microbatch_size: int | None) -> None:
        self.estimate: float | None = None
        self.microbatch_size = microbatch_size
        self._learnt: dict[Phase, float] = {}  # What `generate` needs says nothing of training.
        self.has_failed = False
        """Since the last batch that went through."""
        self._first_sizes: dict[str, float] | None = None

    def growth(self, batch: Batch) -> float:
        if self._first_sizes is None:
            self._first_sizes = batch.sample_sizes
        return batch.growth(self._first_sizes)

    def samples(self, batch: Batch, phase: Phase = "training", *, cautious: bool = True) -> int:
        """Without caution, only a limit that was set or hit counts."""
        fitting = self.fitting(batch, phase, cautious=cautious)
        return max(1, min(fitting, self.chosen(batch) or fitting))

    def chosen(self, batch: Batch) -> int | None:
        """The most that the user allows."""
        return 1 if batch.holds_microbatches else self.microbatch_size

    def fitting(self, batch: Batch, phase: Phase, *, cautious: bool) -> int:
        """By memory alone. It may be 0."""
        estimate = self.estimate if cautious and self.microbatch_size is None else None
        fitting = min(self._learnt.get(phase, math.inf), estimate or math.inf) / self.growth(batch)
        return int(min(fitting, batch.samples) + 1e-9)

    def ran_out(self, batch: Batch, samples: int, error: BaseException, phase: Phase = "training") -> None:
        """Halve the pass. A single sample gets a second try, since freeing caches may be enough."""
        growth = self.growth(batch)
        if samples == 1 and self._learnt.get(phase, math.inf) < growth:
            raise Error(
                f"Not even one row fits in this device's memory ({error}). Use shorter rows, a smaller model or "
                "gradient checkpointing, or give this rank a share of 0."
            ) from error
        self._learnt[phase] = (math.ceil(samples / 2) if samples > 1 else 0.5) * growth

    def ran_out_in_one_pass(self, batch: Batch, samples: int, error: BaseException, phase: Phase) -> None:
        """Other ranks must then take what this one can't. So it first tries again, and then gives way by a quarter."""
        if self.has_failed and samples == 1:
            self.ran_out(batch, samples, error, phase)
        elif self.has_failed:
            self._learnt[phase] = (samples * 3 // 4) * self.growth(batch)
        self.has_failed = True

    def forget(self) -> None:
        """A sample takes less memory from now on."""
        self.estimate = None
        self._learnt = {}

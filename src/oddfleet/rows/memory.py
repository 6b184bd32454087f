"""How many rows a device takes in one pass: the user's limit, the estimate, and what running out has taught."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator

import torch

from oddfleet.accelerator import empty_cache, is_out_of_memory
from oddfleet.rows.batch import Batch
from oddfleet.spec.causes import OutOfMemory, Phase, Replan
from oddfleet.spec.errors import Error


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


class RowLimit:
    """Limits count rows of the first batch's size, so that longer rows go fewer at a time."""

    def __init__(self, microbatch_size: int | None) -> None:
        self.estimate: float | None = None
        self._microbatch_size = microbatch_size
        self._learnt: dict[Phase, float] = {}  # What `generate` needs says nothing of training.
        self._first_sizes: dict[str, int] | None = None

    def growth(self, batch: Batch) -> float:
        if self._first_sizes is None:
            self._first_sizes = batch.row_sizes
        return batch.growth(self._first_sizes)

    def rows(self, batch: Batch, phase: Phase = "training", *, cautious: bool = True) -> int:
        """Without caution, only a limit that was set or hit counts."""
        estimated = self.estimate if cautious and self._microbatch_size is None else None
        fitting = min(self._learnt.get(phase, math.inf), math.inf if estimated is None else estimated) / self.growth(
            batch
        )
        return max(1, int(min(fitting, self._microbatch_size or math.inf, batch.rows) + 1e-9))

    def ran_out(self, batch: Batch, rows: int, error: BaseException, phase: Phase = "training") -> None:
        """Halve the pass. A single row gets a second try, since freeing caches may be enough."""
        growth = self.growth(batch)
        if rows == 1 and self._learnt.get(phase, math.inf) < growth:
            raise Error(
                f"Not even one row fits in this device's memory ({error}). Use shorter rows, a smaller model or "
                "gradient checkpointing, or give this rank a share of 0."
            ) from error
        self._learnt[phase] = (math.ceil(rows / 2) if rows > 1 else 0.5) * growth

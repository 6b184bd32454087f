"""How many rows a device takes in one pass: the user's limit, the estimate, and what running out has taught."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator

import torch

from oddfleet.accelerator import empty_cache, is_out_of_memory
from oddfleet.rows.batch import Batch
from oddfleet.spec.errors import Error, Retry


@contextlib.contextmanager
def retry_if_full(learn: Callable[[BaseException], None], reason: str = "memory") -> Iterator[None]:
    """Running out of memory in this becomes a `Retry`, unless `learn`, which hears of it first, gives up."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        learn(error)
        raise Retry(reason) from None


def free_caches(device: torch.device) -> None:
    gc.collect()
    empty_cache(device)


class RowLimit:
    """Limits count rows of the first batch's size, so that longer rows go fewer at a time."""

    def __init__(self, microbatch_size: int | None) -> None:
        self.estimate: float | None = None
        self._microbatch_size = microbatch_size
        self._learnt: dict[str, float] = {}  # By the kind of work: what `generate` needs says nothing of training.
        self._first_sizes: dict[str, int] | None = None

    def growth(self, batch: Batch) -> float:
        if self._first_sizes is None:
            self._first_sizes = batch.row_sizes
        return batch.growth(self._first_sizes)

    def rows(self, batch: Batch, kind: str = "training", *, cautious: bool = True) -> int:
        """Without caution, only a limit that was set or hit counts."""
        estimated = self.estimate if cautious and self._microbatch_size is None else None
        fitting = min(self._learnt.get(kind, math.inf), math.inf if estimated is None else estimated) / self.growth(
            batch
        )
        return max(1, int(min(fitting, self._microbatch_size or math.inf, batch.rows) + 1e-9))

    def trying(
        self, batch: Batch, rows: int, kind: str, reason: str = "memory"
    ) -> contextlib.AbstractContextManager[None]:
        """Around a pass of so many rows. If they don't fit, all ranks retry, and this one with fewer."""
        return retry_if_full(functools.partial(self.ran_out, batch, rows, kind=kind), reason)

    def ran_out(self, batch: Batch, rows: int, error: BaseException, kind: str = "training") -> None:
        """Halve the pass. A single row gets a second try, since freeing caches may be enough."""
        growth = self.growth(batch)
        if rows == 1 and self._learnt.get(kind, math.inf) < growth:
            raise Error(
                f"Not even one row fits in this device's memory ({error}). Use shorter rows, a smaller model or "
                "gradient checkpointing, or give this rank a share of 0."
            ) from error
        self._learnt[kind] = (math.ceil(rows / 2) if rows > 1 else 0.5) * growth

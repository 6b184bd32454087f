"""Rehearsing the user's loss on a few rows of the first batch, on this rank alone.

It shows the order of the gradients, the memory and the time that a row takes, and whether the batch may be split.
Buffers are put back and gradients dropped. The caller keeps the random generators private.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.device import synchronize
from oddfleet.pieces.buffers import Snapshot, buffer_slots
from oddfleet.pieces.piece import Piece
from oddfleet.probe.split_check import check_split
from oddfleet.rows.backward import backward, graph_nodes
from oddfleet.rows.batch import Batch
from oddfleet.rows.coupling import gathering
from oddfleet.rows.loss import Objective, Outcome
from oddfleet.rows.memory import RowLimit, free_caches, is_out_of_memory
from oddfleet.spec.errors import Error
from oddfleet.spec.profile import Profile

_FIRST_ROWS = 2  # The fewest that BatchNorm takes.
_CHECKED_ROWS = 5
_LONG_ENOUGH_SECONDS = 0.15
_PEAK_OVER_SAVED = 1.5  # Backward needs room for its temporaries, beside the tensors that forward saved.
_USABLE = 0.85  # Of the free memory. The rest is for fragmentation and for other programs.
_COPIES_OF_TRAINED = 4  # Still to be allocated: a gradient, Adam's two moments, and the optimizer's temporaries.


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    profile: Profile | None = None
    seconds_per_row: float | None = None


def rehearse(
    objective: Objective,
    batch: Batch,
    trained: Sequence[Piece],
    limit: RowLimit,
    free_bytes: int,
    ranks: int,
) -> Rehearsal:
    """Learn what can be learnt, and set `limit`'s estimate."""
    while True:
        try:
            return _rehearse(objective, batch, trained, limit, free_bytes, ranks)
        except _RanOut as full:
            if full.rows == 1:  # This rank may never be given a row. If it is, that step says so.
                return Rehearsal()
            limit.ran_out(batch, full.rows, full)
        except Error:
            raise
        except Exception:
            # The loss may need more rows than these. If it is simply broken, the step itself will show that.
            return Rehearsal()
        free_caches(objective.device)


class _RanOut(Exception):
    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.rows = rows


def _rehearse(
    objective: Objective, batch: Batch, trained: Sequence[Piece], limit: RowLimit, free_bytes: int, ranks: int
) -> Rehearsal:
    def first(rows: int) -> range:
        return batch.held[: min(rows, limit.rows(batch))]

    rows = first(_FIRST_ROWS)
    profile, saved_bytes = _observe(objective, batch, rows, trained)
    room = _USABLE * free_bytes - _COPIES_OF_TRAINED * sum(piece.tensor.nbytes for piece in trained)
    limit.estimate = max(1.0, room * len(rows) / (_PEAK_OVER_SAVED * saved_bytes + 1)) * limit.growth(batch)

    if ranks > 1 or limit.rows(batch) < batch.rows:
        profile = check_split(objective, batch, first(_CHECKED_ROWS), profile)
    if ranks == 1:
        return Rehearsal(profile)
    # Few rows overstate a row's time, most of all on a GPU. So take more, up to an even share.
    most = len(first(max(len(rows), batch.rows // ranks)))
    while (seconds := _time(objective, batch, rows)) < _LONG_ENOUGH_SECONDS and len(rows) < most:
        rows = first(min(most, 4 * len(rows)))
    return Rehearsal(profile, seconds / len(rows) / limit.growth(batch))


def _observe(objective: Objective, batch: Batch, rows: range, trained: Sequence[Piece]) -> tuple[Profile, int]:
    order: dict[str, None] = {}
    couplings: list[None] = []

    def arrived(name: str) -> None:
        order.pop(name, None)
        order[name] = None

    def couple(x: Tensor) -> Tensor:
        couplings.append(None)
        return x

    with _undone(objective, rows), gathering(couple), contextlib.ExitStack() as hooks:
        for piece in trained:
            hook = piece.tensor.register_post_accumulate_grad_hook(lambda _, name=piece.name: arrived(name))
            hooks.callback(hook.remove)
        outcome = objective(batch, rows)
        saved_bytes = _saved_bytes(objective, outcome)
        backward(outcome.mean, 1)
        sparse = [piece.name for piece in trained if piece.tensor.grad is not None and piece.tensor.grad.is_sparse]
    profile = Profile(list(order), sparse, outcome.weight / len(rows), bool(couplings), outcome.carry is not None)
    return profile, saved_bytes


def _time(objective: Objective, batch: Batch, rows: range) -> float:
    with _undone(objective, rows):
        synchronize(objective.device)
        start = time.perf_counter()
        backward(objective(batch, rows).mean, 1)
        synchronize(objective.device)
        return time.perf_counter() - start


@contextlib.contextmanager
def _undone(objective: Objective, rows: range) -> Iterator[None]:
    before = Snapshot(buffer_slots(objective.model))
    try:
        with torch.enable_grad():
            yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise _RanOut(len(rows)) from None
        raise
    finally:
        before.restore()
        objective.model.zero_grad()


def _saved_bytes(objective: Objective, outcome: Outcome) -> int:
    """What forward keeps for backward, without the weights and autocast's copies of them."""
    weights = list(objective.model.parameters())
    skipped = {weight.untyped_storage().data_ptr() for weight in weights}
    shapes = {tuple(sorted(weight.shape)) for weight in weights} if objective.autocast_dtype else set()
    storages = {}
    for node in graph_nodes(outcome.mean):
        for name in dir(node):
            saved: Any = getattr(node, name) if name.startswith("_raw_saved_") else ()
            for entry in saved if isinstance(saved, tuple) else (saved,):
                tensor = getattr(entry, "data", None)  # Without unpacking, which would recompute a checkpoint.
                if isinstance(tensor, Tensor) and not tensor.is_sparse and tuple(sorted(tensor.shape)) not in shapes:
                    storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(size for pointer, size in storages.items() if pointer not in skipped)

"""Rehearsing the user's loss on a few rows of the first batch, each rank for itself.

It shows the order of the gradients, the memory and the time that a row takes, and whether the batch may be split.
Buffers are put back and gradients dropped. The caller keeps the random generators private.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.accelerator import is_out_of_memory
from oddfleet.comm.group import Group
from oddfleet.pieces.buffers import Snapshot, buffer_slots
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.piece import Piece
from oddfleet.probe.split_check import check_split
from oddfleet.rows.backward import backward, graph_nodes
from oddfleet.rows.batch import Batch
from oddfleet.rows.coupling import gathering
from oddfleet.rows.gap import CHECKED_ROWS
from oddfleet.rows.loss import Objective, Outcome
from oddfleet.rows.memory import RowLimit, free_caches
from oddfleet.rows.modes import local_forward, with_forwards
from oddfleet.rows.sharing import shared_by
from oddfleet.spec.errors import Error
from oddfleet.spec.profile import Profile, Rehearsal

T = TypeVar("T")

_FIRST_ROWS = 2  # The fewest that BatchNorm takes.
_LONG_ENOUGH_SECONDS, _TOO_LONG_SECONDS = 0.15, 1
_PEAK_OVER_SAVED = 1.5  # Backward needs room for its temporaries, beside the tensors that forward saved.


def rehearse(
    group: Group, objective: Objective, batch: Batch, holdings: Holdings, limit: RowLimit, room_bytes: float
) -> Rehearsal:
    """Learn what can be learnt, and set `limit`'s estimate so that a pass's activations fit in `room_bytes`."""
    trained, bytes_per_row = holdings.trained(), None

    def first(rows: int) -> range:
        return batch.held[: min(rows, limit.rows(batch))]

    def observe() -> Profile:
        nonlocal bytes_per_row
        rows = first(_FIRST_ROWS)
        profile, saved_bytes = _observe(objective, batch, rows, trained, holdings.pieces)
        bytes_per_row = (_PEAK_OVER_SAVED * saved_bytes + 1) / len(rows)
        limit.estimate = max(1.0, room_bytes / bytes_per_row) * limit.growth(batch)
        if group.size == 1 and limit.rows(batch) == batch.rows:
            return profile
        # Where a pass takes one row, two still fit without gradients. Otherwise the loss may take gradients itself.
        with torch.set_grad_enabled(limit.rows(batch) > 1):
            return check_split(objective, batch, batch.held[: max(2, len(first(CHECKED_ROWS)))], profile)

    def time_of(rows: int) -> tuple[int, float]:
        return len(first(rows)), _time(group, objective, batch, first(rows), trained)

    with _alone(objective):
        profile, seconds_per_row = _if_possible(observe, batch, limit, objective.device), None
        # Few rows overstate a row's time, most of all on a GPU. So take more, up to an even share. All ranks make
        # the same number of passes, for the sake of a loss with collectives of its own.
        wanted, most, more = _FIRST_ROWS, max(_FIRST_ROWS, batch.rows // group.size), group.size > 1
        before = math.inf
        while more:
            timed = profile and _if_possible(functools.partial(time_of, wanted), batch, limit, objective.device)
            if timed:
                seconds_per_row = timed[1] / timed[0] / limit.growth(batch)
            too_short = bool(timed and not _shows_rows(timed[1], before) and timed[0] == wanted < most)
            if timed and too_short:
                wanted, before = min(most, 4 * wanted), timed[1]
            more = any(group.exchange("a timed rehearsal", too_short))
    return Rehearsal(profile, seconds_per_row, bytes_per_row)


def run_undone(objective: Objective, batch: Batch, rows: range, holdings: Holdings) -> None:
    """A pass that leaves no trace."""
    with _alone(objective), _undone(objective, rows, holdings.trained()):
        backward(objective(batch, rows).mean, 1)


def _shows_rows(seconds: float, before: float) -> bool:
    """Weights cost a pass the same for any rows. Rows outweigh that once four times as many take twice as long."""
    return seconds >= min(max(_LONG_ENOUGH_SECONDS, 2 * before), _TOO_LONG_SECONDS)


def _alone(objective: Objective) -> contextlib.AbstractContextManager[None]:
    norms = [module for module in objective.model.modules() if isinstance(module, nn.SyncBatchNorm)]
    return with_forwards({norm: local_forward(norm) for norm in norms})


class _RanOut(Exception):
    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.rows = rows


def _if_possible(attempt: Callable[[], T], batch: Batch, limit: RowLimit, device: torch.device) -> T | None:
    while True:
        try:
            return attempt()
        except _RanOut as full:
            if full.rows == 1:  # This rank may never be given a row. If it is, that step says so.
                return None
            limit.ran_out(batch, full.rows, full)
        except Error:
            raise
        except Exception:
            # The loss may need more rows than these. If it is simply broken, the step itself will show that.
            return None
        free_caches(device)


def _observe(
    objective: Objective, batch: Batch, rows: range, trained: Sequence[Piece], held: Sequence[Piece]
) -> tuple[Profile, int]:
    order: dict[str, None] = {}
    couplings: list[None] = []
    topics: list[str] = []

    def arrived(name: str) -> None:
        order.pop(name, None)
        order[name] = None

    def couple(x: Tensor) -> Tensor:
        couplings.append(None)
        return x

    with (
        _undone(objective, rows, trained),
        gathering(couple),
        shared_by(topics.append),
        contextlib.ExitStack() as hooks,
    ):
        for piece in trained:
            hook = piece.tensor.register_post_accumulate_grad_hook(lambda _, name=piece.label: arrived(name))
            hooks.callback(hook.remove)
        outcome = objective(batch, rows)
        saved_bytes = _saved_bytes(objective, outcome, held)
        backward(outcome.mean, 1)
        sparse = [piece.label for piece in trained if piece.tensor.grad is not None and piece.tensor.grad.is_sparse]
    carries = outcome.carry is not None
    profile = Profile(list(order), sparse, outcome.weight / len(rows), bool(couplings), bool(topics), carries)
    return profile, saved_bytes


def _time(group: Group, objective: Objective, batch: Batch, rows: range, trained: Sequence[Piece]) -> float:
    with _undone(objective, rows, trained):
        watch = group.stopwatch().start()
        backward(objective(batch, rows).mean, 1)
        return watch.read()


@contextlib.contextmanager
def _undone(objective: Objective, rows: range, trained: Sequence[Piece]) -> Iterator[None]:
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
        for piece in trained:
            piece.tensor.grad = None


def _saved_bytes(objective: Objective, outcome: Outcome, held: Sequence[Piece]) -> int:
    """What forward keeps for backward, without the weights and autocast's copies of them."""
    weights = [*objective.model.parameters(), *(piece.tensor for piece in held)]
    skipped = {weight.untyped_storage().data_ptr() for weight in weights}
    shapes = {tuple(sorted(weight.shape)) for weight in weights} if objective.autocast_dtype else set()
    storages = {}
    for node in graph_nodes(outcome.mean):
        for packed in torch_compat.saved_by(node):
            tensor = packed[0] if isinstance(packed, tuple) and packed else packed  # As hooks may have packed it.
            if isinstance(tensor, Tensor) and not tensor.is_sparse and tuple(sorted(tensor.shape)) not in shapes:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(size for pointer, size in storages.items() if pointer not in skipped)

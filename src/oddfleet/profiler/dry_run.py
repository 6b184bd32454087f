"""A dry run of the user's loss on a few samples of the first batch, each rank for itself.

It shows the order of the gradients, and the memory and the time that a sample takes.
Buffers are put back and gradients dropped. The caller keeps the random generators private.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet import torch_compat
from oddfleet.accelerator import is_out_of_memory
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.profile import DryRun, Profile
from oddfleet.data.batch import Batch
from oddfleet.data.coupling import gathering, shared_by
from oddfleet.data.limit import MicrobatchLimit, free_caches
from oddfleet.data.loss import Objective, Outcome, backward, graph_nodes
from oddfleet.data.modes import local_forward, with_forwards
from oddfleet.state.buffers import Snapshot, buffer_slots
from oddfleet.state.optimizer import twin_of
from oddfleet.state.shard import Shard
from oddfleet.state.sharded_state import ShardedState
from oddfleet.state.update import norms_of
from oddfleet.timer import both_clocks

T = TypeVar("T")

_FIRST_SAMPLES = 2  # The fewest that BatchNorm takes.
_LONG_ENOUGH_SECONDS, _TOO_LONG_SECONDS = 0.15, 1
_PEAK_OVER_SAVED = 1.5  # Backward needs room for its temporaries, beside the tensors that forward saved.


def dry_run(
    group: Group,
    objective: Objective,
    batch: Batch,
    sharded_state: ShardedState,
    limit: MicrobatchLimit,
    room_bytes: float,
) -> DryRun:
    """Learn what can be learnt, and set `limit`'s estimate so that a pass's activations fit in `room_bytes`."""
    if batch.collation == "none":  # There are no few samples to try.
        return DryRun()
    trained = sharded_state.trained()
    bytes_per_sample = None

    def first(samples: int) -> range:
        return batch.held[: min(samples, limit.samples(batch))]

    def observe() -> Profile:
        nonlocal bytes_per_sample
        samples = first(_FIRST_SAMPLES)
        profile, saved_bytes = _observe(objective, batch, samples, trained, sharded_state.shards)
        bytes_per_sample = (_PEAK_OVER_SAVED * saved_bytes + 1) / len(samples)
        limit.estimate = max(1.0, room_bytes / bytes_per_sample) * limit.growth(batch)
        return profile

    def time_of(samples: int) -> tuple[int, float]:
        return len(first(samples)), _time(group, objective, batch, first(samples), trained)

    with _alone(objective):
        profile = _if_possible(observe, batch, limit, objective.device)
        seconds_per_sample = None
        # Few samples overstate a sample's time, most of all on a GPU. So take more, up to an even share. All ranks make
        # the same number of passes, for the sake of a loss with collectives of its own.
        wanted = _FIRST_SAMPLES
        most = max(_FIRST_SAMPLES, batch.samples // group.size)
        more = group.size > 1
        before = math.inf
        while more:
            timed = profile and _if_possible(functools.partial(time_of, wanted), batch, limit, objective.device)
            if timed:
                seconds_per_sample = timed[1] / timed[0] / limit.growth(batch)
            too_short = bool(timed and not _shows_samples(timed[1], before) and timed[0] == wanted < most)
            if timed and too_short:
                wanted = min(most, 4 * wanted)
                before = timed[1]
            more = any(group.exchange("a timed dry run", too_short))
    return DryRun(profile, seconds_per_sample, bytes_per_sample)


def run_undone(objective: Objective, batch: Batch, samples: range, sharded_state: ShardedState) -> None:
    """A pass that leaves no trace."""
    with _alone(objective), _undone(objective, samples, sharded_state.trained()):
        backward(objective(batch, samples).mean, 1)


def _shows_samples(seconds: float, before: float) -> bool:
    """A pass has a fixed cost. Samples outweigh that once four times as many take twice as long."""
    return seconds >= min(max(_LONG_ENOUGH_SECONDS, 2 * before), _TOO_LONG_SECONDS)


def _alone(objective: Objective) -> contextlib.AbstractContextManager[None]:
    norms = [module for module in objective.model.modules() if isinstance(module, nn.SyncBatchNorm)]
    return with_forwards({norm: local_forward(norm) for norm in norms})


class _RanOut(Exception):
    def __init__(self, samples: int) -> None:
        super().__init__(samples)
        self.samples = samples


def _if_possible(attempt: Callable[[], T], batch: Batch, limit: MicrobatchLimit, device: torch.device) -> T | None:
    while True:
        try:
            return attempt()
        except _RanOut as full:
            if full.samples == 1:  # This rank may never be given a sample. If it is, that step says so.
                return None
            limit.ran_out(batch, full.samples, full)
        except Error:
            raise
        except Exception:
            # The loss may need more samples than these. If it is simply broken, the step itself will show that.
            return None
        free_caches(device)


def _observe(
    objective: Objective, batch: Batch, samples: range, trained: Sequence[Shard], held: Sequence[Shard]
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
        _undone(objective, samples, trained),
        gathering(couple),
        shared_by(topics.append),
        contextlib.ExitStack() as hooks,
    ):
        for shard in trained:
            hook = shard.tensor.register_post_accumulate_grad_hook(lambda _, name=shard.label: arrived(name))
            hooks.callback(hook.remove)
        outcome = objective(batch, samples)
        saved_bytes = _saved_bytes(objective, outcome, held)
        backward(outcome.mean, 1)
        sparse = [shard.label for shard in trained if shard.tensor.grad is not None and shard.tensor.grad.is_sparse]
    carries = outcome.carry is not None
    profile = Profile(list(order), sparse, outcome.weight / len(samples), bool(couplings), bool(topics), carries)
    return profile, saved_bytes


def _time(group: Group, objective: Objective, batch: Batch, samples: range, trained: Sequence[Shard]) -> float:
    with _undone(objective, samples, trained):
        watch = group.stopwatch().start()
        backward(objective(batch, samples).mean, 1)
        return watch.read()


@contextlib.contextmanager
def _undone(objective: Objective, samples: range, trained: Sequence[Shard]) -> Iterator[None]:
    before = Snapshot(buffer_slots(objective.model))
    try:
        with torch.enable_grad():
            yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise _RanOut(len(samples)) from None
        raise
    finally:
        before.restore()
        objective.model.zero_grad()
        for shard in trained:
            shard.tensor.grad = None


def _saved_bytes(objective: Objective, outcome: Outcome, held: Sequence[Shard]) -> int:
    """What forward keeps for backward, without the weights and autocast's copies of them."""
    weights = [*objective.model.parameters(), *(shard.tensor for shard in held)]
    skipped = {weight.untyped_storage().data_ptr() for weight in weights}
    shapes = {tuple(sorted(weight.shape)) for weight in weights} if objective.autocast_dtype else set()
    storages = {}
    for node in graph_nodes(outcome.mean):
        for packed in torch_compat.saved_by(node):
            tensor = packed[0] if isinstance(packed, tuple) and packed else packed  # As hooks may have packed it.
            if isinstance(tensor, Tensor) and not tensor.is_sparse and tuple(sorted(tensor.shape)) not in shapes:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(size for pointer, size in storages.items() if pointer not in skipped)


# Timing the user's own loss and optimizer on each rank, well enough to compare layouts by.

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 8
_ENOUGH_SECONDS = 1.2
_PASS_SECONDS = 0.4  # Of the longer pass of a round.
_TWIN_COPIES = 8  # Of a tensor, with its gradient, the optimizer's state and its temporaries.
_MOST_UPDATED = 1 << 23  # Elements. From about there on, a CPU's temporaries cost page faults.


class Guess(NamedTuple):
    """From the dry run, and from the work that was counted."""

    sample_seconds: float | None
    most_samples: int
    pass_samples: float
    """How many samples take as long as a pass itself."""
    room_bytes: float = math.inf
    """What the rank's budget leaves."""


class Timing(NamedTuple):
    """By a clock that counts only this process."""

    sample_seconds: float
    pass_seconds: float
    """Beside its samples."""
    update_seconds: float | None
    stretch: float
    """How much longer all that takes by the wall, since other programs have the core too."""


def time_rank(
    group: Group, objective: Objective, batch: Batch, sharded_state: ShardedState, optimizer: Optimizer, guess: Guess
) -> Timing | None:
    """All ranks call it. None where the loss didn't run in the dry run."""
    many = max(
        2, min(guess.most_samples, batch.samples // group.size, int(_PASS_SECONDS / (guess.sample_seconds or 1)))
    )
    counts = [max(2, many // 6), many] if many >= 6 else [many]
    rounds = []
    start = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        # Ranks that share cores must be timed at the same moment.
        if (
            max(group.exchange("a timed pass", time.perf_counter() - start)) > _ENOUGH_SECONDS
            and done >= _FEWEST_ROUNDS
        ):
            break
        if guess.sample_seconds and many <= min(guess.most_samples, len(batch.held)):
            passes = (functools.partial(run_undone, objective, batch, batch.held[:n], sharded_state) for n in counts)
            rounds.append([both_clocks(run, objective.device) for run in passes])
    if not rounds:
        return None
    walls, owns = numpy.array(rounds).transpose(2, 0, 1) + 1e-7  # Each is [round, count].
    # The fastest rounds give the proportions, and the usual one the pace.
    short = owns[:, 0].min()
    long = owns[:, -1].min()
    usual = numpy.median(owns[:, -1])
    per_sample = (long - short) / (many - counts[0]) if len(counts) > 1 else long / (many + guess.pass_samples)
    per_sample = min(max(per_sample, 0.1 * long / many), long / many) * usual / long
    update = _time_update(optimizer, sharded_state, objective.device, guess.room_bytes)
    return Timing(float(per_sample), float(usual - many * per_sample), update, float(walls.sum() / owns.sum()))


def _time_update(
    optimizer: Optimizer, sharded_state: ShardedState, device: torch.device, room_bytes: float
) -> float | None:
    """For all trained parameters, from a twin of the optimizer on one tensor. None if it has no twin."""
    trained = [sharded_state.parameters[name] for name in sharded_state.trained_names()]
    if not trained:
        return 0
    largest = max(trained, key=torch.Tensor.numel)
    total = sum(p.numel() for p in trained)
    fitting = room_bytes / (_TWIN_COPIES * largest.element_size())
    size = max(1, int(min(largest.numel(), total // 2, _MOST_UPDATED, fitting)) // 64)
    parameter = torch.nn.Parameter(torch.ones(size, 64, dtype=largest.dtype, device=device))
    gradient = parameter.grad = torch.full_like(parameter, 0.01)
    try:
        twin = twin_of(optimizer, [parameter])
        twin.step()
        repeats = max(1, min(20, min(total, _MOST_UPDATED) // parameter.numel()))
        _, seconds = both_clocks(lambda: [(norms_of([gradient]), twin.step()) for _ in range(repeats)], device)
    except Exception:
        return None
    return seconds / repeats * total / parameter.numel()

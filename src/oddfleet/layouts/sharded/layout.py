"""The `sharded` layout: the `data` layout's passes, over weights that are gathered a unit at a time.

Each rank stores some rows of every parameter, with their gradients and optimizer state, as in ZeRO-3 and FSDP. Those
shares follow memory, while the shares of the batch follow speed, as in Cephalo.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from oddfleet.config.errors import Cause, OutOfMemory, Phase
from oddfleet.config.options import Keep, Sharded
from oddfleet.config.profile import DryRun
from oddfleet.config.settings import MemoryBudget
from oddfleet.config.units import format_bytes
from oddfleet.data.stats import StepStats
from oddfleet.layouts.base import LayoutView
from oddfleet.layouts.data.layout import DataLayout
from oddfleet.layouts.driver import Context, Driver, Microbatch
from oddfleet.layouts.sharded.cost import Budgeting, ShardSizes
from oddfleet.layouts.sharded.rounds import Rounds
from oddfleet.layouts.sharded.transfers import ShardedParameter, open_process_groups
from oddfleet.layouts.sharded.unsharded import find_units, frozen_apart, small_ones_joined
from oddfleet.state.buffers import move_buffers
from oddfleet.state.shard import Places, whole_box
from oddfleet.system.limits import trim_heap
from oddfleet.torch_compat import BatchNorm

# When to trim the heap during a step, so that resident memory stays near what the plan needs.

_SMALL_BYTES = 256 << 20  # Below this, what malloc wastes matters less than the time to give it back.
_SLACK_BYTES = {"given": 32 << 20, "measured": 128 << 20}


class Heap:
    """Trimming costs page faults, so it waits until the process has outgrown its plan and all it was seen to need."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._start_bytes = self._process.memory_info().rss
        self._most_bytes = math.inf
        self._slack_bytes = 0

    def watch(self, room: MemoryBudget, needed_bytes: float, working_bytes: float) -> None:
        """Of `needed_bytes`, `working_bytes` may be allocated between two calls of `tidy`."""
        self._slack_bytes = _SLACK_BYTES["given" if room.is_given else "measured"]
        if room.is_given:
            self._most_bytes = (room.budget_bytes + room.overhead_bytes + needed_bytes) / 2 - working_bytes
        elif needed_bytes > _SMALL_BYTES:
            self._most_bytes = self._start_bytes + needed_bytes

    def tidy(self) -> None:
        if self._most_bytes < math.inf and self._process.memory_info().rss > self._most_bytes:
            trim_heap()
            self._most_bytes = max(self._most_bytes, self._process.memory_info().rss + self._slack_bytes)


class ShardedLayout(DataLayout):
    def __init__(self, options: Sharded, context: Context) -> None:
        self._options = options
        self._replica = context.replica
        self._heap = Heap()
        self.offloaded = options.offload
        model = context.objective.model
        self._likes = {name: torch.empty_like(p, device="meta") for name, p in model.named_parameters()}
        is_split = self._replica.size > 1 or options.offload
        self._units = find_units(model, options.unit) if is_split else []
        self._budgeting = Budgeting(options, context, self._units)
        self._rounds: Rounds | None = None
        self._trained: set[str] = set()
        self._is_resumed = False
        super().__init__(options, context)
        open_process_groups(self._replica)
        context.objective.contexts.append(self._following_casts)

    def prepare(self, driver: Driver) -> DryRun:
        split = driver.split
        limit = self._context.limit
        budgeting = self._budgeting
        group = self._group
        rounds = self._current_rounds()
        room_bytes = budgeting.free_bytes(self._storage, self._keep, group.rank)
        with rounds.series("dry_run"), rounds.round("dry_run", last=True):
            found = self._context.probe.dry_run(driver.batch, rounds.meeting(group), room_bytes)
        profile = found.profile
        whole = any(isinstance(module, BatchNorm) for module in self._model.modules())
        whole |= bool(profile and (profile.couples_samples or profile.shares_statistics))
        mine = [found.bytes_per_sample or 0, limit.samples(driver.batch, cautious=False), whole]
        sizes, most_samples, wholes = zip(*group.exchange("the activations", mine), strict=True)
        if sample_bytes := max(sizes):
            takers = [share > 0 for share in self._context.shares or [1] * group.size]
            storage = self._storage
            if not self._is_resumed and not budgeting.has_room(storage, sample_bytes, takers):
                storage = budgeting.storage(sample_bytes, takers)
            keep = (
                self._keep
                if self._is_resumed
                else budgeting.keep(storage, sample_bytes, split, most_samples, any(wholes))
            )
            self._adopt(storage, keep)
            fitting = budgeting.free_bytes(storage, keep, group.rank) / sample_bytes
            if keep == "forward" and min(fitting, most_samples[group.rank]) < split[group.rank]:
                fitting = (
                    budgeting.free_bytes(storage, "all", group.rank) / sample_bytes
                )  # A second pass meets gradients.
            limit.estimate = max(1.0, fitting) * limit.growth(driver.batch)
        trim_heap()  # Of what the split check and the dry run have left.
        return found

    def run(self, driver: Driver) -> StepStats:
        rounds = self._current_rounds()
        with rounds.series(driver.phase, driver.report_complete):
            self._run_microbatches(driver, rounds.meeting(driver.peers))
        return driver.stats()

    def recover(self, causes: set[Cause]) -> None:
        is_full = any(isinstance(cause, OutOfMemory) for cause in causes)
        if is_full and self._options.keep == "auto" and self._keep != "none":
            self._adopt(self._storage, "none")
        super().recover(causes)

    def view(self) -> LayoutView:
        return LayoutView(self._description)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._storage.rows, "keep": self._keep}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if storage := self._budgeting.resumed(state["rows"], state["keep"]):
            self._adopt(storage, state["keep"])
            self._is_resumed = True

    def _place(self) -> None:
        storage = self._budgeting.storage()
        self._storage = storage._replace(rows={})
        self._adopt(storage, self._budgeting.first_keep(storage))
        self._sharded_state.place(
            {name: box for name, box in self._sharded_state.everywhere().items() if name not in storage.rows}
        )
        move_buffers(self._model, self._group.device)

    def _adopt(self, storage: ShardSizes, keep: Keep) -> None:
        self._rounds = None
        group = self._group
        budgeting = self._budgeting
        if storage.rows != self._storage.rows:
            placement = {name: _places(self._likes[name].shape, rows) for name, rows in storage.rows.items()}
            self._sharded_state.place(
                placement, device=torch.device("cpu") if self._options.offload else None, apart=True
            )
        self._storage = storage
        self._keep = keep
        needed = [budgeting.needed_bytes(storage, keep, rank) for rank in range(group.size)]
        if group.device.type == "cpu":
            working_bytes = budgeting.working_bytes(storage, group.rank)
            self._heap.watch(budgeting.rooms[group.rank], needed[group.rank], working_bytes)
        self._description = "\n".join(
            [f"{len(self._units)} units, keep={keep}, prefetch={self._options.prefetch}"]
            + [
                f"Rank {rank} stores {storage.fractions[rank % self._replica.size]:.1%}, and needs "
                f"{format_bytes(needed[rank])} of {format_bytes(room.budget_bytes)} beside activations"
                for rank, room in enumerate(budgeting.rooms)
            ]
        )

    def _current_rounds(self) -> Rounds:
        trained = self._sharded_state.trained_names()
        if self._rounds is None or trained != self._trained:
            units = frozen_apart(self._units, trained) if self._keep == "all" else self._units
            if self._keep == "all" and self._options.unit is None:
                units = small_ones_joined(units, trained)
            sharded_parameters = [[self._sharded(kept.name) for kept in unit.parameters] for unit in units]
            prefetch = self._options.prefetch
            self._trained = trained
            self._rounds = Rounds(
                self._replica, units, sharded_parameters, trained, self._keep, prefetch, self._heap.tidy
            )
        return self._rounds

    def _sharded(self, name: str) -> ShardedParameter:
        like = self._likes[name]
        rows = self._storage.rows[name]
        sizes = [count * like.nbytes // sum(rows) for count in rows]
        return ShardedParameter(
            name, self._sharded_state.parameters[name], like, sizes, next(iter(self._sharded_state.of(name)), None)
        )

    def _during(self, phase: Phase, microbatch: Microbatch) -> contextlib.AbstractContextManager[object]:
        assert self._rounds is not None
        return self._rounds.round(phase, last=microbatch.last)

    def _following_casts(self) -> contextlib.AbstractContextManager[object]:
        if self._rounds and self._keep == "none" and self._context.objective.autocast_dtype and torch.is_grad_enabled():
            return self._rounds.unsharded.saved.following_casts()
        return contextlib.nullcontext()


def _places(shape: Sequence[int], rows: Sequence[int]) -> Places:
    if sum(rows) == 1:
        return {whole_box(shape): (rows.index(1),)}
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return {
        ((start, stop), *whole_box(shape[1:])): (rank,) for rank, (start, stop) in enumerate(bounds) if stop > start
    }

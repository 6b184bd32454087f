"""The `sharded` layout: the `data` layout's passes, over weights that are gathered a unit at a time.

Each rank stores some rows of every parameter, with their gradients and optimizer state, as in ZeRO-3 and FSDP. Those
shares follow memory, while the shares of the batch follow speed, as in Cephalo.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from oddfleet.layouts.context import Context
from oddfleet.layouts.data.layout import DataLayout
from oddfleet.layouts.driver import Driver, Microbatch
from oddfleet.layouts.protocol import LayoutView
from oddfleet.layouts.sharded.budgeting import Budgeting, Storage
from oddfleet.layouts.sharded.heap import Heap
from oddfleet.layouts.sharded.rounds import Rounds
from oddfleet.layouts.sharded.transfers import Shard, open_lanes
from oddfleet.layouts.sharded.units import find_units, frozen_apart
from oddfleet.pieces.buffers import move_buffers
from oddfleet.pieces.move import Places
from oddfleet.pieces.piece import whole_box
from oddfleet.spec.causes import Cause, OutOfMemory, Phase
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.sharded import Keep, Sharded
from oddfleet.spec.tally import Tally
from oddfleet.spec.text import format_bytes
from oddfleet.torch_compat import BatchNorm


class ShardedLayout(DataLayout):
    def __init__(self, options: Sharded, context: Context) -> None:
        self._options, self._replica, self._heap = options, context.replica, Heap()
        self.offloaded, model = options.offload, context.objective.model
        self._likes = {name: torch.empty_like(p, device="meta") for name, p in model.named_parameters()}
        is_split = self._replica.size > 1 or options.offload
        self._units = find_units(model, options.unit) if is_split else []
        self._budgeting = Budgeting(options, context, self._units)
        self._rounds: Rounds | None = None
        self._trained: set[str] = set()
        self._is_resumed = False
        super().__init__(options, context)
        open_lanes(self._replica)
        context.objective.contexts.append(self._following_casts)

    def prepare(self, driver: Driver) -> Rehearsal:
        batch, split, limit = driver.batch, driver.split, self._context.limit
        budgeting, group, rounds = self._budgeting, self._group, self._current_rounds()
        room_bytes = budgeting.free_bytes(self._storage, self._keep, group.rank)
        with rounds.series("rehearsal"), rounds.round("rehearsal", last=True):
            found = self._context.probe.rehearse(batch, rounds.meeting(group), room_bytes)
        profile = found.profile
        whole = any(isinstance(module, BatchNorm) for module in self._model.modules())
        whole |= bool(profile and (profile.couples_rows or profile.shares_statistics))
        mine = [found.bytes_per_row or 0, limit.rows(batch, cautious=False), whole]
        sizes, most_rows, wholes = zip(*group.exchange("the activations", mine), strict=True)
        if row_bytes := max(sizes):
            takers = [share > 0 for share in self._context.shares or [1] * group.size]
            storage = self._storage
            if not self._is_resumed and not budgeting.has_room(storage, row_bytes, takers):
                storage = budgeting.storage(row_bytes, takers)
            keep = self._keep if self._is_resumed else budgeting.keep(storage, row_bytes, split, most_rows, any(wholes))
            self._adopt(storage, keep)
            rows = budgeting.free_bytes(storage, keep, group.rank) / row_bytes
            if keep == "forward" and min(rows, most_rows[group.rank]) < split[group.rank]:
                rows = budgeting.free_bytes(storage, "all", group.rank) / row_bytes  # A second pass meets gradients.
            limit.estimate = max(1.0, rows) * limit.growth(batch)
        return found

    def run(self, driver: Driver) -> Tally:
        rounds = self._current_rounds()
        with rounds.series(driver.phase, driver.report_complete):
            self._run_microbatches(driver, rounds.meeting(driver.peers))
        return driver.tally()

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
        self._holdings.place(
            {name: box for name, box in self._holdings.everywhere().items() if name not in storage.rows}
        )
        move_buffers(self._model, self._group.device)

    def _adopt(self, storage: Storage, keep: Keep) -> None:
        self._rounds, group, budgeting = None, self._group, self._budgeting
        if storage.rows != self._storage.rows:
            placement = {name: _places(self._likes[name].shape, rows) for name, rows in storage.rows.items()}
            self._holdings.place(placement, device=torch.device("cpu") if self._options.offload else None, apart=True)
        self._storage, self._keep = storage, keep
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
        trained = self._holdings.trained_names()
        if self._rounds is None or trained != self._trained:
            units = frozen_apart(self._units, trained) if self._keep == "all" else self._units
            shards = [[self._shard(kept.name) for kept in unit.parameters] for unit in units]
            prefetch, self._trained = self._options.prefetch, trained
            self._rounds = Rounds(self._replica, units, shards, trained, self._keep, prefetch, self._heap.tidy)
        return self._rounds

    def _shard(self, name: str) -> Shard:
        like, rows = self._likes[name], self._storage.rows[name]
        sizes = [count * like.nbytes // sum(rows) for count in rows]
        return Shard(name, self._holdings.parameters[name], like, sizes, next(iter(self._holdings.of(name)), None))

    def _during(self, phase: Phase, microbatch: Microbatch) -> contextlib.AbstractContextManager[object]:
        assert self._rounds is not None
        return self._rounds.round(phase, last=microbatch.last)

    def _following_casts(self) -> contextlib.AbstractContextManager[object]:
        if self._rounds and self._keep == "none" and self._context.objective.autocast_dtype and torch.is_grad_enabled():
            return self._rounds.residence.saved.following_casts()
        return contextlib.nullcontext()


def _places(shape: Sequence[int], rows: Sequence[int]) -> Places:
    if sum(rows) == 1:
        return {whole_box(shape): (rows.index(1),)}
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return {
        ((start, stop), *whole_box(shape[1:])): (rank,) for rank, (start, stop) in enumerate(bounds) if stop > start
    }

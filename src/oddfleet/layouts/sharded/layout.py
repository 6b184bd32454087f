"""The `sharded` layout: the `data` layout's passes, over weights that are gathered a unit at a time.

Each rank stores some rows of every parameter, with their gradients and optimizer state, as in ZeRO-3 and FSDP. Those
shares follow memory, while the shares of the batch follow speed, as in Cephalo.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from oddfleet.comm.group import Group
from oddfleet.layouts.data.layout import DataLayout
from oddfleet.layouts.data.passes import Pass, Passes
from oddfleet.layouts.protocol import Context, Listener
from oddfleet.layouts.sharded.budgeting import Budgeting, Storage
from oddfleet.layouts.sharded.heap import Heap
from oddfleet.layouts.sharded.rounds import Rounds
from oddfleet.layouts.sharded.transfers import Shard, open_lanes
from oddfleet.layouts.sharded.units import find_units, frozen_apart
from oddfleet.pieces.buffers import move_buffers
from oddfleet.pieces.move import Places
from oddfleet.pieces.piece import Piece, whole_box
from oddfleet.rows.batch import Batch
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.sharded import Keep, Sharded
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally
from oddfleet.spec.text import format_bytes

T = TypeVar("T")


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
        self._listener: Listener | None = None
        self._is_resumed = False
        super().__init__(options, context)
        open_lanes(self._replica)
        self._passes = _PassesInRounds(self._passes, self._series)
        self._objective.contexts.append(self._following_casts)

    def prepare(self, batch: Batch, split: Split) -> Rehearsal:
        budgeting, group, rounds = self._budgeting, self._group, self._current_rounds()
        room_bytes = budgeting.free_bytes(self._storage, self._keep, group.rank)
        with rounds.series("rehearsal"), rounds.round("rehearsal", last=True):
            found = self._context.probe.rehearse(batch, rounds.meeting(group), room_bytes)
        profile = found.profile
        whole = any(isinstance(module, _BatchNorm) for module in self._model.modules())
        whole |= bool(profile and (profile.couples_rows or profile.shares_statistics))
        mine = [found.bytes_per_row or 0, self._limit.rows(batch, cautious=False), whole]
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
            self._limit.estimate = max(1.0, rows) * self._limit.growth(batch)
        return found

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, listener: Listener
    ) -> Tally:
        self._listener = listener
        return super().backward(batch, split, trained, factor, listener)

    def recover(self, reasons: set[str]) -> None:
        if "memory" in reasons and self._options.keep == "auto" and self._keep != "none":
            self._adopt(self._storage, "none")
        super().recover(reasons)

    def describe(self) -> str:
        return self._description

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._storage.rows, "keep": self._keep}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if storage := self._budgeting.resumed(state["rows"], state["keep"]):
            self._adopt(storage, state["keep"])
            self._is_resumed = True

    def close(self) -> None:
        self._rounds = None
        super().close()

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

    @contextlib.contextmanager
    def _series(self, kind: str) -> Iterator[Rounds]:
        def report(piece: Piece) -> None:
            if self._listener and len(piece.ranks) > 1:
                self._listener.add(piece, True)

        with (rounds := self._current_rounds()).series(kind, report):
            yield rounds

    def _following_casts(self) -> contextlib.AbstractContextManager[object]:
        if self._rounds and self._keep == "none" and self._objective.autocast_dtype and torch.is_grad_enabled():
            return self._rounds.residence.saved.following_casts()
        return contextlib.nullcontext()


class _PassesInRounds(Passes):
    def __init__(self, passes: Passes, series: Callable[[str], contextlib.AbstractContextManager[Rounds]]) -> None:
        vars(self).update(vars(passes))
        self._series = series

    def run(
        self, kind: str, batch: Batch, split: Split, group: Group, work: Callable[[Pass], T], at_least_one: bool
    ) -> list[T]:
        def in_a_round(this: Pass) -> T:
            with rounds.round(kind, last=this.last):
                return work(this)

        with self._series(kind) as rounds:
            return super().run(kind, batch, split, rounds.meeting(group), in_a_round, at_least_one)


def _places(shape: Sequence[int], rows: Sequence[int]) -> Places:
    if sum(rows) == 1:
        return {whole_box(shape): (rows.index(1),)}
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return {
        ((start, stop), *whole_box(shape[1:])): (rank,) for rank, (start, stop) in enumerate(bounds) if stop > start
    }

"""Fitting a model to a replica's budgets: each rank's rows of each parameter, `keep`, or a refusal."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oddfleet.layouts.context import Context
from oddfleet.layouts.sharded.storage import Needs, best_keep, deal_rows, storage_shares
from oddfleet.layouts.sharded.units import Unit
from oddfleet.spec.budget import Room
from oddfleet.spec.errors import Error
from oddfleet.spec.sharded import Keep, Sharded
from oddfleet.spec.shares import Split, normalise
from oddfleet.spec.text import format_bytes

_KEEPS: tuple[Keep, ...] = ("all", "forward", "none")
_USABLE = 0.9  # Of a budget, when activations are fitted in. The rest is for fragmentation.


class Storage(NamedTuple):
    rows: Mapping[str, list[int]]
    """Each rank's rows of each parameter. One that may not be cut counts as a single row."""
    fractions: tuple[float, ...]
    """Of the stored bytes, after rounding to rows."""


class Budgeting:
    def __init__(self, options: Sharded, context: Context, units: Sequence[Unit]) -> None:
        holdings, self._options, self._context = context.holdings, options, context
        holdings.require_cut("tensors", "sharded")
        by_elements, trained = holdings.finest_cut() == "elements", holdings.trained_names()
        stored = holdings.stored_bytes()
        self._tensors = {
            kept.name: (len(kept.tensor) if kept.tensor.dim() and by_elements else 1, stored[kept.name])
            for unit in units
            for kept in unit.parameters
        }
        self._least_keep: Keep = "none" if options.keep == "auto" else options.keep
        self._needs = Needs(
            stored_bytes=max(context.group.exchange("the stored bytes", sum(stored.values()))),
            gradient_bytes=sum(holdings.parameters[name].nbytes for name in trained),
            unit_bytes=[unit.nbytes for unit in units if not unit.is_rest],
            rest_bytes=sum(unit.nbytes for unit in units if unit.is_rest),
            buffer_bytes=sum(b.numel() * b.element_size() for b in context.objective.model.buffers()),
            ranks=context.replica.size,
        )
        self.rooms = context.probe.rooms(offloaded=options.offload)

    def storage(self, row_bytes: float = 0, takers: Sequence[bool] = ()) -> Storage:
        """One that fits every budget, with room for a row on the `takers`."""
        reserves = [row_bytes * taker for taker in takers] or [0] * len(self.rooms)
        if self._misfit(storage := self._best(row_bytes), reserves) is None:
            return storage
        # Budgets that leave no room for Python and torch themselves can only be meant for tensors.
        with_overhead, self.rooms = self.rooms, [room._replace(overhead_bytes=0) for room in self.rooms]
        if (rank := self._misfit(storage := self._best(row_bytes), reserves)) is not None:
            raise self._refusal(storage, rank, reserves[rank])
        if self._context.group.rank == 0:
            overhead = format_bytes(max(room.overhead_bytes for room in with_overhead))
            warnings.warn(
                f"memory= has room for the model, but not also for the {overhead} that a process takes for itself. "
                "It is applied to tensors alone, so resident memory may exceed it by that much.",
                stacklevel=2,
            )
        return storage

    def resumed(self, rows: Mapping[str, list[int]], keep: Keep) -> Storage | None:
        """An earlier run's, if it suits this one's parameters, optimizer and budgets."""
        if {name: sum(counts) for name, counts in rows.items()} != {
            n: count for n, (count, _) in self._tensors.items()
        }:
            return None
        storage = self._storage(rows)
        fits = all(
            self._needs.shortfall(r, self._fraction(storage, rank), keep) <= 0 for rank, r in enumerate(self.rooms)
        )
        return storage if fits or not self._context.may_move else None

    def free_bytes(self, storage: Storage, keep: Keep, rank: int) -> float:
        """For activations."""
        room = self.rooms[rank]
        usable = room._replace(
            budget_bytes=int(room.overhead_bytes + _USABLE * (room.budget_bytes - room.overhead_bytes))
        )
        return self._needs.free_bytes(usable, self._fraction(storage, rank), keep)

    def needed_bytes(self, storage: Storage, keep: Keep, rank: int) -> float:
        """On the rank's device, without activations."""
        nothing = Room(0, host_bytes=self.rooms[rank].host_bytes)
        return -self._needs.free_bytes(nothing, self._fraction(storage, rank), keep)

    def working_bytes(self, storage: Storage, rank: int) -> float:
        """For the units and messages that are under way."""
        return -self._needs.free_bytes(Room(0, host_bytes=0), self._fraction(storage, rank), "none")

    def has_room(self, storage: Storage, row_bytes: float, takers: Sequence[bool]) -> bool:
        return self._misfit(storage, [row_bytes * taker for taker in takers]) is None

    def first_keep(self, storage: Storage) -> Keep:
        """Until activations have been measured, they get half of each rank's room."""
        ranks = range(len(self.rooms))
        spacious = all(2 * self.free_bytes(storage, "all", r) > self.free_bytes(storage, "none", r) > 0 for r in ranks)
        return "all" if spacious and self._options.keep == "auto" else self._least_keep

    def keep(self, storage: Storage, row_bytes: float, split: Split, most_rows: Sequence[int], whole: bool) -> Keep:
        """With `whole`, microbatches would change the result, so none are added for the sake of `keep`."""

        def passes(keep: Keep, rank: int) -> float:
            rows = min(self.free_bytes(storage, keep, rank) // (row_bytes + 1), most_rows[rank])
            return max(1, math.ceil(split[rank] / rows)) if rows >= 1 else math.inf

        counts: Mapping[Keep, float] = {keep: max(passes(keep, rank) for rank in range(len(split))) for keep in _KEEPS}
        return best_keep(counts, whole) if self._options.keep == "auto" else self._options.keep

    def _best(self, row_bytes: float) -> Storage:
        def space(room: Room) -> float:
            return room.budget_bytes - room.overhead_bytes if room.host_bytes is None else room.host_bytes

        size = self._context.replica.size
        smallest = [min(self.rooms[place::size], key=space) for place in range(size)]
        fixed = self._options.storage_shares()
        shares = fixed or storage_shares(self._needs, smallest, self._least_keep, row_bytes)
        return self._storage(deal_rows(self._tensors, shares))

    def _storage(self, rows: Mapping[str, list[int]]) -> Storage:
        sizes = [
            sum(rows[name][place] * size / count for name, (count, size) in self._tensors.items())
            for place in range(self._context.replica.size)
        ]
        return Storage(rows, normalise(sizes if any(sizes) else [1] * len(sizes)))

    def _fraction(self, storage: Storage, rank: int) -> float:
        return storage.fractions[rank % len(storage.fractions)]

    def _misfit(self, storage: Storage, reserves: Sequence[float]) -> int | None:
        """The rank that is furthest beyond its budget."""
        shortfalls = [
            self._needs.shortfall(room, self._fraction(storage, rank), self._least_keep, reserves[rank])
            for rank, room in enumerate(self.rooms)
        ]
        return shortfalls.index(max(shortfalls)) if max(shortfalls) > 0 else None

    def _refusal(self, storage: Storage, rank: int, row_bytes: float) -> Error:
        options, room, fraction = self._options, self.rooms[rank], self._fraction(storage, rank)
        stored, needed = fraction * self._needs.stored_bytes, self.needed_bytes(storage, self._least_keep, rank)
        first = rank - rank % len(storage.fractions)
        total = sum(r.host_bytes or r.budget_bytes for r in self.rooms[first : first + len(storage.fractions)])
        if room.host_bytes is not None and stored > room.host_bytes:
            detail = f"{format_bytes(stored)} of host memory for its pieces, and has {format_bytes(room.host_bytes)}"
        else:
            working = needed - stored * (room.host_bytes is None)
            detail = (
                f"{format_bytes(needed + row_bytes)}, of which {format_bytes(working)} are for gathered units"
                + (f" and {format_bytes(row_bytes)} for one row's activations" if row_bytes else "")
                + f", and its memory budget is {format_bytes(room.budget_bytes)}"
            )
        remedies = {
            "leave out storage=": options.storage,
            "set keep=none": self._least_keep != "none",
            "use fewer replicas": options.replicas > 1,
            "set activations=recompute": row_bytes and options.activations == "keep",
            "set offload=true": not options.offload and bool(self._context.group.members[rank].gpu_id),
            "add ranks or memory": True,
        }
        advice = ", ".join(remedy for remedy, helps in remedies.items() if helps)
        return Error(
            f"The model does not fit{f' with storage={options.storage}' * bool(options.storage)}. With gradients and "
            f"optimizer state it needs {format_bytes(self._needs.stored_bytes)}, and the ranks that share it have "
            f"{format_bytes(total)}. Rank {self._context.group.name(rank)} would store {fraction:.0%} and need "
            f"{detail}. You could {advice}, or train less of the model."
        )

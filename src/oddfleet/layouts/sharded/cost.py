"""The cost model of the `sharded` layout: who stores how much, what stays gathered, and what a step takes."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from oddfleet.config.errors import Error, NoRoom
from oddfleet.config.options import Keep, LayoutOptions, Sharded
from oddfleet.config.settings import MemoryBudget
from oddfleet.config.shares import Split, normalise
from oddfleet.config.units import format_bytes
from oddfleet.layouts.cost_model import Estimate, Estimator, Situation, Subject, with_replicas
from oddfleet.layouts.driver import Context
from oddfleet.layouts.sharded.unsharded import Unit, find_units

# Who stores how much, and what may be kept gathered: arithmetic on bytes, the same on every rank.

_ALIKE = 1.1  # Measured budgets that differ by less are noise, which must not change the shards from run to run.
_FOR_ACTIVATIONS = 1 / 3  # Of the smallest budget: what every rank keeps free, if the others can take its shards.


@dataclass(frozen=True)
class Needs:
    """What one replica of a model needs."""

    stored_bytes: int
    """For the parameters, their gradients, their optimizer state and their average."""
    gradient_bytes: int
    unit_bytes: Sequence[int]
    """Of the units that come and go, in order."""
    rest_bytes: int
    buffer_bytes: int
    ranks: int

    def free_bytes(self, room: MemoryBudget, share: float, keep: Keep) -> float:
        """What is left for activations on a rank that stores this share. Under `forward`, in a step of one pass."""
        working, travelling, others = self._of_units
        messages = share * self.ranks * travelling
        kept = {"none": 0, "forward": max(0, others - share * self.gradient_bytes), "all": others}[keep]
        stored = share * self.stored_bytes if room.host_bytes is None else 0
        kept = others if keep == "forward" and room.host_bytes is not None else kept
        return room.budget_bytes - room.overhead_bytes - self.buffer_bytes - stored - working - messages - kept

    @functools.cached_property
    def _of_units(self) -> tuple[int, int, int]:
        """The most bytes that are in use at once, the most that travel at once, and all but the largest unit."""
        sizes = [0, *self.unit_bytes, 0, 0]
        threes = [sizes[start : start + 3] for start in range(len(sizes) - 2)]
        # A unit and its gradient, beside the one that is arriving and the gradient that is leaving.
        working = 2 * self.rest_bytes + max(before + 2 * unit + after for before, unit, after in threes)
        return working, max(self.rest_bytes, *map(sum, threes)), sum(sizes) - max(sizes)

    def shortfall(self, room: MemoryBudget, share: float, keep: Keep, reserve_bytes: float = 0) -> float:
        on_host = -math.inf if room.host_bytes is None else share * self.stored_bytes - room.host_bytes
        return max(on_host, reserve_bytes - self.free_bytes(room, share, keep))

    def largest_share(self, room: MemoryBudget, keep: Keep, reserve_bytes: float) -> float:
        low, high = 0.0, 1.0
        if self.shortfall(room, high, keep, reserve_bytes) <= 0:
            return high
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if self.shortfall(room, middle, keep, reserve_bytes) <= 0 else (low, middle)
        return low


def storage_shares(
    needs: Needs, rooms: Sequence[MemoryBudget], keep: Keep, sample_bytes: float = 0
) -> tuple[float, ...]:
    """In proportion to memory, but no rank gets so much that it has less room for activations than it must."""
    weights = [room.budget_bytes if room.host_bytes is None else room.host_bytes for room in rooms]
    weights = [min(other for other in weights if other * _ALIKE >= weight) or 1 for weight in weights]

    def caps(reserve_bytes: float) -> list[float]:
        largest = {room: needs.largest_share(room, keep, reserve_bytes) for room in set(rooms)}
        return [largest[room] for room in rooms]

    if sum(caps(0)) < 1:
        return normalise(weights)
    low, high = 0.0, max(sample_bytes, _FOR_ACTIVATIONS * min(room.budget_bytes for room in rooms))
    low = high if sum(caps(high)) >= 1 else low
    for _ in range(20 if low < high else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(caps(middle)) >= 1 else (low, middle)
    most = caps(low)
    shares = [0.0] * len(rooms)
    left = 1.0
    weight_left = sum(weights)
    for rank in sorted(range(len(rooms)), key=lambda rank: most[rank] / weights[rank]):
        shares[rank] = round(min(most[rank], left * weights[rank] / weight_left), 9)
        left = max(0, left - shares[rank])
        weight_left = weight_left - weights[rank]
    return normalise(shares)


def deal_rows(tensors: Mapping[str, tuple[int, int]], shares: Sequence[float]) -> dict[str, list[int]]:
    """How many of its rows each rank gets of each tensor, given as its rows and its bytes.

    What rounding gives a rank too much or too little of one tensor is made up for with the next.
    """
    takers = [rank for rank, share in enumerate(shares) if share > 0]
    owed = [0.0] * len(shares)
    dealt = {}
    for name, (rows, size_bytes) in tensors.items():
        counts = [int(rows * share + 1e-6) for share in shares]
        owed = [
            debt + (rows * share - n) * size_bytes / rows for debt, share, n in zip(owed, shares, counts, strict=True)
        ]
        for _ in range(rows - sum(counts)):
            rank = max(takers, key=owed.__getitem__)
            counts[rank] += 1
            owed[rank] -= size_bytes / rows
        dealt[name] = counts
    return dealt


def best_keep(passes: Mapping[Keep, float], must_not_split: bool) -> Keep:
    """The one that sends least, given the passes that a step would need with each: infinite if it doesn't fit."""
    halves: dict[Keep, float] = {
        "all": 1 + passes["all"],
        "forward": 2 if passes["forward"] == 1 else math.inf,
        "none": 3 * passes["none"],
    }
    allowed = [
        keep for keep in halves if passes[keep] < math.inf and not (must_not_split and passes[keep] > passes["none"])
    ]
    return min(allowed, key=halves.__getitem__, default="none")


_HOST_BYTES_PER_SECOND = 1e10  # Between a GPU and its host's memory, and through the CPU's optimizer.
_HOST_OVER_DEVICE = 4  # The memory that a GPU's host is taken to have for it.
_COPYING = 1.5  # Beside the transport's own work, a message is packed and unpacked.


class ShardedEstimator(Estimator):
    """What a step of the `sharded` layout takes: weights arrive during forward, and gradients leave during backward."""

    doubt = 0.04

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._units = find_units(subject.model, None)

    def variants(self, plain: Sharded, situation: Situation) -> list[LayoutOptions]:
        variants = with_replicas(plain, situation)
        if all(situation.on_gpu) and 2 * situation.demands.stored_bytes > sum(situation.room_bytes):
            variants.append(dataclasses.replace(plain, offload=True))
        return variants

    def estimate(self, options: Sharded, situation: Situation) -> Estimate:
        size = situation.size // options.replicas
        if size > 1:
            self._subject.require_cut("tensors")
        keeps: list[Keep] = ["all", "forward", "none"] if options.keep == "auto" else [options.keep]
        estimates = []
        for keep in keeps[:-1]:
            with contextlib.suppress(Error):
                estimates.append(self._keeping(keep, options, situation))
        estimates.append(self._keeping(keeps[-1], options, situation))
        return min(estimates, key=lambda estimate: estimate.seconds)

    def _keeping(self, keep: Keep, options: Sharded, situation: Situation) -> Estimate:
        demands = situation.demands
        size = situation.size // options.replicas
        # A plain model may stand for one whose weights are packed.
        packing = min(1, demands.weight_bytes / (sum(unit.nbytes for unit in self._units) or 1))
        unit_bytes = [int(packing * unit.nbytes) for unit in self._units if not unit.is_rest]
        rest_bytes = demands.weight_bytes - sum(unit_bytes)
        needs = Needs(demands.stored_bytes, demands.gradient_bytes, unit_bytes, rest_bytes, 0, size)
        rooms = [
            MemoryBudget(int(room), host_bytes=int(_HOST_OVER_DEVICE * room) if options.offload else None)
            for room in (min(situation.room_bytes[place::size]) for place in range(size))
        ]
        stored = options.storage_shares() or storage_shares(needs, rooms, "none", situation.sample_bytes)
        if any(
            room.host_bytes and room.host_bytes < s * needs.stored_bytes for room, s in zip(rooms, stored, strict=True)
        ):
            raise NoRoom("The shards don't fit the hosts' memory either.")
        held = [
            room.budget_bytes - needs.free_bytes(room, share, keep) for room, share in zip(rooms, stored, strict=True)
        ]

        syncing = situation.syncing(options.replicas, max(stored))
        gathers = 1 + (keep == "none")
        sent_bytes = (gathers * demands.weight_bytes + demands.gradient_bytes) * (size > 1)
        leads = [
            share * (4 * demands.stored_bytes / _HOST_BYTES_PER_SECOND if options.offload else pace.update_seconds)
            + _COPYING * sent_bytes * (1 + share * (size - 2)) * pace.byte_seconds
            + own
            for pace, share, own in zip(situation.paces, stored * options.replicas, syncing.own_seconds, strict=True)
        ]
        dealt = situation.deal_samples(leads, held * options.replicas)
        if keep == "forward" and max(dealt.passes) > 1:
            raise Error("With keep=forward the batch must fit in one pass.")

        network = situation.network.among(range(size))
        dealt_out = numpy.tile(numpy.array(stored)[:, None], size)
        to_host = options.offload * max(stored) / _HOST_BYTES_PER_SECOND
        passes = max(dealt.passes)
        busiest = max(dealt.seconds)
        gather = demands.weight_bytes * (network.dealing_seconds(dealt_out, "exact_all_gather") + to_host)
        gather /= passes if keep == "all" else 1
        scatter = demands.gradient_bytes * (network.dealing_seconds(dealt_out.T, "exact_reduce_scatter") + to_host)
        # The first unit has nothing to hide behind, nor has the last one's gradient. And a unit that is much larger
        # than the others can't hide behind them.
        edge = (rest_bytes + max(unit_bytes, default=0)) / demands.weight_bytes
        forward = busiest / passes * demands.forward_part
        backward = busiest / passes * (1 - demands.forward_part)
        seconds = passes * (
            _side_by_side(forward, gather, edge)
            + _side_by_side(backward, scatter + gather * (keep == "none"), edge)
            + (len(self._units) + 2) * 2 * float(network.latency_seconds.max())  # Each takes a round trip.
        )
        return Estimate(
            options,
            normalise(dealt.samples),
            seconds + syncing.exposed_seconds(seconds, backward, demands.arrivals),
            dealt.seconds,
            [own + each for own, each in zip(held * options.replicas, dealt.activation_bytes, strict=True)],
            "gathering weights and scattering gradients",
            details=f"{len(self._units)} units, keep={keep}",
        )


def _side_by_side(computing: float, sending: float, exposed: float) -> float:
    return max(computing + exposed * sending, sending + exposed * computing)


# Fitting a model to a replica's budgets: each rank's rows of each parameter, `keep`, or a refusal.

_KEEPS: tuple[Keep, ...] = ("all", "forward", "none")
_USABLE = 0.9  # Of a budget, when activations are fitted in. The rest is for fragmentation.


class ShardSizes(NamedTuple):
    rows: Mapping[str, list[int]]
    """Each rank's rows of each parameter. One that may not be cut counts as a single row."""
    fractions: tuple[float, ...]
    """Of the stored bytes, after rounding to rows."""


class Budgeting:
    def __init__(self, options: Sharded, context: Context, units: Sequence[Unit]) -> None:
        sharded_state = context.sharded_state
        self._options = options
        self._context = context
        sharded_state.require_cut("tensors", "sharded")
        by_elements = sharded_state.finest_cut() == "elements"
        trained = sharded_state.trained_names()
        stored = sharded_state.stored_bytes()
        self._tensors = {
            kept.name: (len(kept.tensor) if kept.tensor.dim() and by_elements else 1, stored[kept.name])
            for unit in units
            for kept in unit.parameters
        }
        self._least_keep: Keep = "none" if options.keep == "auto" else options.keep
        self._needs = Needs(
            stored_bytes=max(context.group.exchange("the stored bytes", sum(stored.values()))),
            gradient_bytes=sum(sharded_state.parameters[name].nbytes for name in trained),
            unit_bytes=[unit.nbytes for unit in units if not unit.is_rest],
            rest_bytes=sum(unit.nbytes for unit in units if unit.is_rest),
            buffer_bytes=sum(b.numel() * b.element_size() for b in context.objective.model.buffers()),
            ranks=context.replica.size,
        )
        self.rooms = context.probe.rooms(offloaded=options.offload)

    def storage(self, sample_bytes: float = 0, takers: Sequence[bool] = ()) -> ShardSizes:
        """One that fits every budget, with room for a row on the `takers`."""
        reserves = [sample_bytes * taker for taker in takers] or [0] * len(self.rooms)
        storage = self._best(sample_bytes)
        if self._misfit(storage, reserves) is None:
            return storage
        # Budgets that leave no room for Python and torch themselves can only be meant for tensors.
        with_overhead = self.rooms
        self.rooms = [room._replace(overhead_bytes=0) for room in self.rooms]
        storage = self._best(sample_bytes)
        rank = self._misfit(storage, reserves)
        if rank is not None:
            raise self._refusal(storage, rank, reserves[rank])
        if self._context.group.rank == 0:
            overhead = format_bytes(max(room.overhead_bytes for room in with_overhead))
            warnings.warn(
                f"memory= has room for the model, but not also for the {overhead} that a process takes for itself. "
                "It is applied to tensors alone, so resident memory may exceed it by that much.",
                stacklevel=2,
            )
        return storage

    def resumed(self, rows: Mapping[str, list[int]], keep: Keep) -> ShardSizes | None:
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

    def free_bytes(self, storage: ShardSizes, keep: Keep, rank: int) -> float:
        """For activations."""
        room = self.rooms[rank]
        usable = room._replace(
            budget_bytes=int(room.overhead_bytes + _USABLE * (room.budget_bytes - room.overhead_bytes))
        )
        return self._needs.free_bytes(usable, self._fraction(storage, rank), keep)

    def needed_bytes(self, storage: ShardSizes, keep: Keep, rank: int) -> float:
        """On the rank's device, without activations."""
        nothing = MemoryBudget(0, host_bytes=self.rooms[rank].host_bytes)
        return -self._needs.free_bytes(nothing, self._fraction(storage, rank), keep)

    def working_bytes(self, storage: ShardSizes, rank: int) -> float:
        """For the units and messages that are under way."""
        return -self._needs.free_bytes(MemoryBudget(0, host_bytes=0), self._fraction(storage, rank), "none")

    def has_room(self, storage: ShardSizes, sample_bytes: float, takers: Sequence[bool]) -> bool:
        return self._misfit(storage, [sample_bytes * taker for taker in takers]) is None

    def first_keep(self, storage: ShardSizes) -> Keep:
        """Until activations have been measured, they get half of each rank's room."""
        ranks = range(len(self.rooms))
        spacious = all(2 * self.free_bytes(storage, "all", r) > self.free_bytes(storage, "none", r) > 0 for r in ranks)
        return "all" if spacious and self._options.keep == "auto" else self._least_keep

    def keep(
        self, storage: ShardSizes, sample_bytes: float, split: Split, most_samples: Sequence[int], whole: bool
    ) -> Keep:
        """With `whole`, microbatches would change the result, so none are added for the sake of `keep`."""

        def passes(keep: Keep, rank: int) -> float:
            rows = min(self.free_bytes(storage, keep, rank) // (sample_bytes + 1), most_samples[rank])
            return max(1, math.ceil(split[rank] / rows)) if rows >= 1 else math.inf

        counts: Mapping[Keep, float] = {keep: max(passes(keep, rank) for rank in range(len(split))) for keep in _KEEPS}
        return best_keep(counts, whole) if self._options.keep == "auto" else self._options.keep

    def _best(self, sample_bytes: float) -> ShardSizes:
        def space(room: MemoryBudget) -> float:
            return room.budget_bytes - room.overhead_bytes if room.host_bytes is None else room.host_bytes

        size = self._context.replica.size
        smallest = [min(self.rooms[place::size], key=space) for place in range(size)]
        fixed = self._options.storage_shares()
        shares = fixed or storage_shares(self._needs, smallest, self._least_keep, sample_bytes)
        return self._storage(deal_rows(self._tensors, shares))

    def _storage(self, rows: Mapping[str, list[int]]) -> ShardSizes:
        sizes = [
            sum(rows[name][place] * size / count for name, (count, size) in self._tensors.items())
            for place in range(self._context.replica.size)
        ]
        return ShardSizes(rows, normalise(sizes if any(sizes) else [1] * len(sizes)))

    def _fraction(self, storage: ShardSizes, rank: int) -> float:
        return storage.fractions[rank % len(storage.fractions)]

    def _misfit(self, storage: ShardSizes, reserves: Sequence[float]) -> int | None:
        """The rank that is furthest beyond its budget."""
        shortfalls = [
            self._needs.shortfall(room, self._fraction(storage, rank), self._least_keep, reserves[rank])
            for rank, room in enumerate(self.rooms)
        ]
        return shortfalls.index(max(shortfalls)) if max(shortfalls) > 0 else None

    def _refusal(self, storage: ShardSizes, rank: int, sample_bytes: float) -> Error:
        options = self._options
        room = self.rooms[rank]
        fraction = self._fraction(storage, rank)
        stored = fraction * self._needs.stored_bytes
        needed = self.needed_bytes(storage, self._least_keep, rank)
        first = rank - rank % len(storage.fractions)
        total = sum(r.host_bytes or r.budget_bytes for r in self.rooms[first : first + len(storage.fractions)])
        if room.host_bytes is not None and stored > room.host_bytes:
            detail = f"{format_bytes(stored)} of host memory for its shards, and has {format_bytes(room.host_bytes)}"
        else:
            working = needed - stored * (room.host_bytes is None)
            detail = (
                f"{format_bytes(needed + sample_bytes)}, of which {format_bytes(working)} are for gathered units"
                + (f" and {format_bytes(sample_bytes)} for one row's activations" if sample_bytes else "")
                + f", and its memory budget is {format_bytes(room.budget_bytes)}"
            )
        remedies = {
            "leave out storage=": options.storage,
            "set keep=none": self._least_keep != "none",
            "use fewer replicas": options.replicas > 1,
            "set activations=recompute": sample_bytes and options.activations == "keep",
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

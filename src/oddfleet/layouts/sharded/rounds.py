"""Rounds: in each, some ranks of a replica run a pass, and the others only serve their shards.

So a rank with no rows computes nothing and is sent no weights, and ranks need not make equally many passes.
"""

import contextlib
import itertools
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.accelerator import is_out_of_memory
from oddfleet.comm.connections import Message
from oddfleet.comm.group import Group
from oddfleet.comm.raw import as_bytes
from oddfleet.config.errors import Error
from oddfleet.config.options import Keep, Prefetch
from oddfleet.layouts.sharded.transfers import Gather, Gradients, Reduce, ShardedParameter
from oddfleet.layouts.sharded.unsharded import Unit, UnshardedParameters
from oddfleet.state.guard import changed_in_a_pass
from oddfleet.state.shard import Shard

# One rank's way through the transfers of one pass, which all ranks of a replica start in the same order.
#
# A rank follows the prefetch order, and takes part in every stop up to the one that it needs, with prefetching. If what
# it needs is not ahead, it goes on to the next meeting, and asks for it there. Ranks serve each other's requests until
# all want to meet, or to end. So a pass may use any units in any order, as `generate` does, and is only slower for it.

# The prefetch order: the transfers that all ranks make in a pass, in order, whichever of them their own rows call for.
#
# It is learnt. It holds every rank's earlier passes as subsequences, so a rank may skip units without a word.

_REVIEW_PASSES = 50


class Access(NamedTuple):
    verb: Literal["gather", "reduce", "meet", "end"]
    """Ranks meet where the model has a collective of its own, such as BatchNorm's."""
    unit: int = -1


MEET = Access("meet")
END = Access("end")


class PrefetchOrder:
    def __init__(self) -> None:
        self.stops: list[Access] = []
        self.needed: set[int] = set()
        """The stops that this rank has needed since the last change or review."""
        self.passes = 0

    def mark(self) -> int:
        """The same on ranks that would do the same."""
        return zlib.crc32(repr((self.stops, self.passes)).encode())

    def learn(self, traces: Sequence[Sequence[Access]]) -> None:
        """Make room for these passes. One with another number of meetings starts it afresh."""
        legs = _legs(self.stops)
        for trace in map(_legs, filter(None, traces)):
            legs = list(map(_merged, legs, trace)) if len(legs) == len(trace) else trace
        self.replace([stop for leg in legs for stop in (*leg, MEET)][:-1])

    def is_due_for_review(self) -> bool:
        return self.passes >= _REVIEW_PASSES

    def review(self, needed: Sequence[Sequence[int]]) -> None:
        """Drop the stops that no rank has needed."""
        kept = set().union(*needed)
        self.replace([stop for place, stop in enumerate(self.stops) if place in kept or stop == MEET])

    def replace(self, stops: list[Access]) -> None:
        self.stops = stops
        self.needed = set()
        self.passes = 0


def crossing(traces: Sequence[Sequence[Access]]) -> tuple[int, int, int, int] | None:
    """Two ranks and two units, if one rank first used those in that order, and the other in the opposite one."""
    firsts = [dict.fromkeys(stop.unit for stop in trace if stop.verb == "gather") for trace in traces]
    for (rank, mine), (other, theirs) in itertools.combinations(enumerate(firsts), 2):
        for early, late in zip((u for u in mine if u in theirs), (u for u in theirs if u in mine), strict=True):
            if early != late:
                return rank, other, early, late
    return None


def _legs(stops: Sequence[Access]) -> list[list[Access]]:
    legs: list[list[Access]] = [[]]
    for stop in stops:
        if stop == MEET:
            legs.append([])
        else:
            legs[-1].append(stop)
    return legs


def _merged(leg: list[Access], trace: list[Access]) -> list[Access]:
    merged = list(leg)
    place = 0
    for stop in trace:
        try:
            place = merged.index(stop, place) + 1
        except ValueError:
            merged.insert(place, stop)
            place += 1
    return merged


class UnitTransfers(Protocol):
    def gather(self, unit: int, receivers: Collection[int]) -> Gather: ...

    def reduce(self, unit: int, senders: Collection[int]) -> Reduce: ...

    def reduced(self, transfer: Reduce) -> None: ...


class Prefetcher:
    def __init__(
        self,
        group: Group,
        transfers: UnitTransfers,
        prefetch_order: PrefetchOrder,
        prefetch: Prefetch,
        held: Sequence[Collection[int] | None],
    ) -> None:
        """`held` has the units that each rank needs no more, or None for a rank that only serves."""
        self.trace: list[Access] = []
        """What this rank has needed."""
        self.had_detours = False
        """Of any rank."""
        self._group = group
        self._transfers = transfers
        self._prefetch_order = prefetch_order
        self._prefetch = prefetch
        self._ranks: dict[int, list[int]] = {}
        for place, stop in enumerate(prefetch_order.stops):
            ranks = [
                r
                for r, units in enumerate(held)
                if units is not None and (stop.verb != "gather" or stop.unit not in units)
            ]
            if ranks:
                self._ranks[place] = ranks
        self._ahead = deque(self._ranks)
        self._gathers: dict[int, Gather] = {}
        self._reduces: deque[Reduce] = deque()

    def fetch(self, unit: int) -> list[Tensor]:
        gather = self._visit(Access("gather", unit))
        assert gather is not None
        return gather.wholes()

    def deliver(self, unit: int) -> None:
        """This rank has gradients of a unit."""
        self._visit(Access("reduce", unit))

    def meet(self) -> None:
        """After this, no rank waits for a transfer that this one has not started."""
        self.trace.append(MEET)
        self._serve_until(MEET, None)
        if self._ahead:
            self._ahead.popleft()

    def end(self, report: Any) -> list[Any]:
        """Returns every rank's report."""
        reports = self._serve_until(END, report)
        while self._gathers:
            self._gathers.popitem()[1].wait()
        self._settle(0)
        return reports

    def _visit(self, stop: Access) -> Gather | None:
        self.trace.append(stop)
        while self._is_under_way():
            place = self._ahead[0]
            gather = self._pass()
            if self._prefetch_order.stops[place] == stop:
                self._prefetch_order.needed.add(place)
                return gather
            del gather
        return self._ask(stop, None)[0]

    def _is_under_way(self) -> bool:
        return bool(self._ahead) and self._prefetch_order.stops[self._ahead[0]] != MEET

    def _pass(self) -> Gather | None:
        place = self._ahead.popleft()
        stop = self._prefetch_order.stops[place]
        if stop.verb == "reduce":
            if self._prefetch == "after":
                self._start_next_gather()
            self._reduce(stop.unit, self._ranks[place])
            return None
        gather = self._gathers.pop(place, None) or self._transfers.gather(stop.unit, self._ranks[place])
        gather.wait()  # First, or the next would take half of the link from it.
        if self._prefetch == "before" or (self._prefetch == "after" and not self._reduces_next()):
            self._start_next_gather()
        self._settle(len(self._reduces))
        return gather

    def _reduces_next(self) -> bool:
        verbs = (self._prefetch_order.stops[place].verb for place in self._ahead)
        return next((verb for verb in verbs if verb != "meet"), None) == "reduce"

    def _start_next_gather(self) -> None:
        place = next((place for place in self._ahead if self._prefetch_order.stops[place].verb == "gather"), None)
        if place is not None and not self._gathers:
            self._gathers[place] = self._transfers.gather(self._prefetch_order.stops[place].unit, self._ranks[place])

    def _reduce(self, unit: int, senders: Collection[int]) -> None:
        self._reduces.append(self._transfers.reduce(unit, senders))
        self._settle(0 if self._prefetch == "none" else 1)

    def _settle(self, most: int) -> None:
        """Take in the gradients that have arrived, and wait until no more than so many are under way."""
        while self._reduces and (len(self._reduces) > most or self._reduces[0].is_completed()):
            self._reduces[0].wait()
            self._transfers.reduced(self._reduces.popleft())

    def _serve_until(self, goal: Access, report: Any) -> list[Any]:
        while self._is_under_way():
            self._pass()
        while (reports := self._ask(goal, report)[1]) is None:
            pass
        return reports

    def _ask(self, wish: Access, report: Any) -> tuple[Gather | None, list[Any] | None]:
        """Grant every rank's wish. Returns this rank's gather, and the reports if no rank wished for a transfer."""
        answers = self._group.exchange("the next unit", [wish, report])
        requests = [Access(*theirs) for theirs, _ in answers]
        if set(requests) == {MEET, END}:
            raise Error(
                f"Rank {self._group.name(requests.index(END))} finished its pass while rank "
                f"{self._group.name(requests.index(MEET))} reached a layer that needs all ranks. Every rank must run "
                "the same BatchNorm layers and all_rows calls, whatever its rows."
            )
        mine = None
        transfers = sorted(set(requests) - {MEET, END})
        for stop in transfers:
            self.had_detours = True
            ranks = [rank for rank, theirs in enumerate(requests) if theirs == stop]
            if stop.verb == "reduce":
                self._reduce(stop.unit, ranks)
            else:
                gather = self._transfers.gather(stop.unit, ranks)
                gather.wait()
                mine = gather if stop == wish else mine
        return mine, None if transfers else [theirs for _, theirs in answers]


_REPEATING = ("training", "evaluation")  # The kinds of work whose passes are alike, so that an prefetch order pays.


class Rounds:
    def __init__(
        self,
        group: Group,
        units: Sequence[Unit],
        sharded_parameters: Sequence[Sequence[ShardedParameter]],
        trained: Collection[str],
        keep: Keep,
        prefetch: Prefetch,
        tidy: Callable[[], None],
    ) -> None:
        """`tidy` is called whenever much memory has just been freed."""
        self._group = group
        self._units = units
        self._sharded_parameters = sharded_parameters
        self._prefetch = prefetch
        self._tidy = tidy
        self._gradients = Gradients(group, sharded_parameters, trained)
        self.unsharded = UnshardedParameters(units, keep, self._gradients.expect)
        self._trained = [
            unit for unit, each in enumerate(sharded_parameters) if any(sharded.name in trained for sharded in each)
        ]
        self._mark = zlib.crc32(repr(sorted(trained)).encode())
        self._prefetch_orders = defaultdict[str, PrefetchOrder](PrefetchOrder)
        self._stamps: dict[int, list[tuple[Tensor, int]]] = {}
        self._prefetcher: Prefetcher | None = None
        self._is_over = False

    def meeting(self, group: Group) -> Group:
        """`group`, for collectives that come in the middle of a round."""
        return _BarrierGroup(group, lambda: self._prefetcher.meet() if self._prefetcher else None)

    @contextlib.contextmanager
    def series(self, kind: str, report: Callable[[Shard], None] | None = None) -> Iterator[None]:
        """Around this rank's rounds of one batch. Afterwards it serves the others until they are done too."""
        self._is_over = False
        self._report = report
        if kind == "training":
            self._gradients.begin()
        try:
            yield
            while not self._is_over:
                with self.round(kind, last=True, computes=False):
                    pass
        finally:
            self._gradients.reset()
            for unit in self._trained if kind == "training" else ():
                self.unsharded.drop(unit)
                self._stamps.pop(unit, None)
            self._tidy()

    @contextlib.contextmanager
    def round(self, kind: str, *, last: bool, computes: bool = True) -> Iterator[None]:
        prefetch_order = self._prefetch_orders[kind]
        prefetcher = self._prefetcher = self._begin(prefetch_order, last, computes)
        training = kind == "training"
        is_dry_run = kind == "dry_run"
        self._gradients.report = self._report if self._is_over else None

        def complete(unit: int) -> None:
            self.unsharded.after_backward(unit)
            if training and self._gradients.has_any(unit):
                prefetcher.deliver(unit)
            elif not training:
                self._gradients.discard(unit)

        def fetch(unit: int) -> list[Tensor]:
            with _fatal_if_full(is_dry_run):
                return prefetcher.fetch(unit)

        try:
            with (
                self._gradients.watched(complete),
                self.unsharded.during_a_pass(fetch, self._compare if is_dry_run else None),
            ):
                yield
            for unit in reversed(self._trained):
                complete(unit)
            needed = sorted(prefetch_order.needed) if prefetch_order.is_due_for_review() else None
            summaries, needs = zip(*prefetcher.end([self._gradients.summary(), needed]), strict=True)
        finally:
            self._prefetcher = None
        if kind in _REPEATING:
            self._learn(prefetch_order, prefetcher, needs)
        if training and self._is_over:
            self._gradients.conclude(summaries)

    def gather(self, unit: int, receivers: Collection[int]) -> Gather:
        self._tidy()
        shards = [sharded.shard.tensor for sharded in self._sharded_parameters[unit] if sharded.shard]
        self._stamps[unit] = [(tensor.detach(), torch_compat.version(tensor)) for tensor in shards]
        return Gather(self._group, self._sharded_parameters[unit], receivers)

    def reduce(self, unit: int, senders: Collection[int]) -> Reduce:
        self._tidy()
        return self._gradients.send(unit, senders)

    def reduced(self, transfer: Reduce) -> None:
        self._gradients.receive(transfer)

    def _begin(self, prefetch_order: PrefetchOrder, last: bool, computes: bool) -> Prefetcher:
        changed = [unit for unit in self._stamps if self._has_changed(unit)]
        mine = [self._mark, prefetch_order.mark(), last, changed, list(self.unsharded.values) if computes else None]
        marks, routes, lasts, changes, held = zip(*self._group.exchange("the start of a pass", mine), strict=True)
        if len(set(marks)) > 1:
            raise Error("The ranks differ in the parameters that they train. Freeze and thaw the same ones on all.")
        if len(set(routes)) > 1:  # A failure came between two ranks' learning.
            prefetch_order.replace([])
        stale = set().union(*changes)
        for unit in stale:
            self.unsharded.drop(unit)
            self._stamps.pop(unit, None)
        self._is_over = all(lasts)
        return Prefetcher(
            self._group, self, prefetch_order, self._prefetch, [h if h is None else set(h) - stale for h in held]
        )

    def _has_changed(self, unit: int) -> bool:
        """Whether this rank's shards are other than it last sent, as after loading."""
        shards = [sharded.shard.tensor for sharded in self._sharded_parameters[unit] if sharded.shard]
        return any(
            (now.data_ptr(), torch_compat.version(now)) != (then.data_ptr(), version)
            for now, (then, version) in zip(shards, self._stamps[unit], strict=True)
        )

    def _learn(self, prefetch_order: PrefetchOrder, prefetcher: Prefetcher, needs: Sequence[Any]) -> None:
        if prefetcher.had_detours:
            traces = [
                [Access(*stop) for stop in each] for each in self._group.exchange("its units' order", prefetcher.trace)
            ]
            if crossed := crossing(traces):
                first, second = (self._units[unit].name for unit in crossed[2:])
                raise Error(
                    f"Rank {self._group.name(crossed[0])} used {first} before {second}, and rank "
                    f"{self._group.name(crossed[1])} in the other order. Under the layout sharded, ranks may skip "
                    "units, but must use them in the same order. Make the order independent of the rows and of random "
                    "numbers, or use the layout data."
                )
            prefetch_order.learn(traces)
        elif prefetch_order.is_due_for_review():
            prefetch_order.review(needs)
        else:
            prefetch_order.passes += 1

    def _compare(self, unit: int, values: list[Tensor]) -> None:
        """A change through `.data` leaves no other trace."""
        for sharded, value in zip(self._sharded_parameters[unit], values, strict=True):
            start = sum(sharded.sizes[: self._group.rank])
            rows = as_bytes(value)[start : start + sharded.sizes[self._group.rank]]
            if sharded.shard and not torch.equal(rows.to(sharded.shard.tensor.device), as_bytes(sharded.shard.tensor)):
                raise changed_in_a_pass(sharded.name)


class _BarrierGroup(Group):
    def __init__(self, group: Group, meet: Callable[[], None]) -> None:
        vars(self).update(vars(group))
        self._meet = meet

    def exchange_bytes(self, topic: str, value: Any, body: bytes) -> list[Message]:
        self._meet()
        return super().exchange_bytes(topic, value, body)


@contextlib.contextmanager
def _fatal_if_full(is_dry_run: bool) -> Iterator[None]:
    """A dry run goes on alone after running out of memory, but other ranks are waiting for this transfer."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_dry_run and is_out_of_memory(error):
            raise Error(
                f"This device has no memory to gather a unit ({error}). Give it less with memory= or storage=, or set "
                "a smaller unit."
            ) from error
        raise

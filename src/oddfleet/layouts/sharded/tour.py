"""One rank's way through the transfers of one pass, which all ranks of a replica start in the same order.

A rank follows the itinerary, and takes part in every stop up to the one that it needs, with prefetching. If what it
needs is not ahead, it goes on to the next meeting, and asks for it there. Ranks serve each other's wishes until all
want to meet, or to end. So a pass may use any units in any order, as `generate` does, and is only slower for it.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.layouts.sharded.itinerary import END, MEET, Itinerary, Stop
from oddfleet.layouts.sharded.transfers import Gather, Reduce
from oddfleet.spec.errors import Error
from oddfleet.spec.sharded import Prefetch


class Cargo(Protocol):
    def gather(self, unit: int, receivers: Collection[int]) -> Gather: ...

    def reduce(self, unit: int, senders: Collection[int]) -> Reduce: ...

    def reduced(self, transfer: Reduce) -> None: ...


class Tour:
    def __init__(
        self,
        group: Group,
        cargo: Cargo,
        itinerary: Itinerary,
        prefetch: Prefetch,
        held: Sequence[Collection[int] | None],
    ) -> None:
        """`held` has the units that each rank needs no more, or None for a rank that only serves."""
        self.trace: list[Stop] = []
        """What this rank has needed."""
        self.had_detours = False
        """Of any rank."""
        self._group, self._cargo, self._itinerary, self._prefetch = group, cargo, itinerary, prefetch
        self._ranks: dict[int, list[int]] = {}
        for place, stop in enumerate(itinerary.stops):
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
        gather = self._visit(Stop("gather", unit))
        assert gather is not None
        return gather.wholes()

    def deliver(self, unit: int) -> None:
        """This rank has gradients of a unit."""
        self._visit(Stop("reduce", unit))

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

    def _visit(self, stop: Stop) -> Gather | None:
        self.trace.append(stop)
        while self._is_under_way():
            place = self._ahead[0]
            gather = self._pass()
            if self._itinerary.stops[place] == stop:
                self._itinerary.needed.add(place)
                return gather
            del gather
        return self._ask(stop, None)[0]

    def _is_under_way(self) -> bool:
        return bool(self._ahead) and self._itinerary.stops[self._ahead[0]] != MEET

    def _pass(self) -> Gather | None:
        place = self._ahead.popleft()
        if (stop := self._itinerary.stops[place]).verb == "reduce":
            if self._prefetch == "after":
                self._start_next_gather()
            self._reduce(stop.unit, self._ranks[place])
            return None
        gather = self._gathers.pop(place, None) or self._cargo.gather(stop.unit, self._ranks[place])
        gather.wait()  # First, or the next would take half of the link from it.
        if self._prefetch == "before" or (self._prefetch == "after" and not self._reduces_next()):
            self._start_next_gather()
        self._settle(len(self._reduces))
        return gather

    def _reduces_next(self) -> bool:
        verbs = (self._itinerary.stops[place].verb for place in self._ahead)
        return next((verb for verb in verbs if verb != "meet"), None) == "reduce"

    def _start_next_gather(self) -> None:
        place = next((place for place in self._ahead if self._itinerary.stops[place].verb == "gather"), None)
        if place is not None and not self._gathers:
            self._gathers[place] = self._cargo.gather(self._itinerary.stops[place].unit, self._ranks[place])

    def _reduce(self, unit: int, senders: Collection[int]) -> None:
        self._reduces.append(self._cargo.reduce(unit, senders))
        self._settle(0 if self._prefetch == "none" else 1)

    def _settle(self, most: int) -> None:
        """Take in the gradients that have arrived, and wait until no more than so many are under way."""
        while self._reduces and (len(self._reduces) > most or self._reduces[0].is_completed()):
            self._reduces[0].wait()
            self._cargo.reduced(self._reduces.popleft())

    def _serve_until(self, goal: Stop, report: Any) -> list[Any]:
        while self._is_under_way():
            self._pass()
        while (reports := self._ask(goal, report)[1]) is None:
            pass
        return reports

    def _ask(self, wish: Stop, report: Any) -> tuple[Gather | None, list[Any] | None]:
        """Grant every rank's wish. Returns this rank's gather, and the reports if no rank wished for a transfer."""
        answers = self._group.exchange("the next unit", [wish, report])
        wishes = [Stop(*theirs) for theirs, _ in answers]
        if set(wishes) == {MEET, END}:
            raise Error(
                f"Rank {self._group.name(wishes.index(END))} finished its pass while rank "
                f"{self._group.name(wishes.index(MEET))} reached a layer that needs all ranks. Every rank must run the "
                "same BatchNorm layers and all_rows calls, whatever its rows."
            )
        mine = None
        for stop in (transfers := sorted(set(wishes) - {MEET, END})):
            self.had_detours = True
            ranks = [rank for rank, theirs in enumerate(wishes) if theirs == stop]
            if stop.verb == "reduce":
                self._reduce(stop.unit, ranks)
            else:
                (gather := self._cargo.gather(stop.unit, ranks)).wait()
                mine = gather if stop == wish else mine
        return mine, None if transfers else [theirs for _, theirs in answers]

"""Rounds: in each, some ranks of a replica run a pass, and the others only serve their pieces.

So a rank with no rows computes nothing and is sent no weights, and ranks need not make equally many passes.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.accelerator import is_out_of_memory
from oddfleet.comm.group import Group
from oddfleet.comm.lines import Message
from oddfleet.comm.raw import as_bytes
from oddfleet.layouts.sharded.gradients import Gradients
from oddfleet.layouts.sharded.itinerary import Itinerary, Stop, crossing
from oddfleet.layouts.sharded.residence import Residence
from oddfleet.layouts.sharded.tour import Tour
from oddfleet.layouts.sharded.transfers import Gather, Reduce, Shard
from oddfleet.layouts.sharded.units import Unit
from oddfleet.pieces.guard import changed_in_a_pass
from oddfleet.pieces.piece import Piece
from oddfleet.spec.errors import Error
from oddfleet.spec.sharded import Keep, Prefetch

_REPEATING = ("training", "evaluation")  # The kinds of work whose passes are alike, so that an itinerary pays.


class Rounds:
    def __init__(
        self,
        group: Group,
        units: Sequence[Unit],
        shards: Sequence[Sequence[Shard]],
        trained: Collection[str],
        keep: Keep,
        prefetch: Prefetch,
        tidy: Callable[[], None],
    ) -> None:
        """`tidy` is called whenever much memory has just been freed."""
        self._group, self._units, self._shards, self._prefetch, self._tidy = group, units, shards, prefetch, tidy
        self._gradients = Gradients(group, shards, trained)
        self.residence = Residence(units, keep, self._gradients.expect)
        self._trained = [unit for unit, each in enumerate(shards) if any(shard.name in trained for shard in each)]
        self._mark = zlib.crc32(repr(sorted(trained)).encode())
        self._itineraries = defaultdict[str, Itinerary](Itinerary)
        self._stamps: dict[int, list[tuple[Tensor, int]]] = {}
        self._tour: Tour | None = None
        self._is_over = False

    def meeting(self, group: Group) -> Group:
        """`group`, for collectives that come in the middle of a round."""
        return _Meeting(group, lambda: self._tour.meet() if self._tour else None)

    @contextlib.contextmanager
    def series(self, kind: str, report: Callable[[Piece], None] | None = None) -> Iterator[None]:
        """Around this rank's rounds of one batch. Afterwards it serves the others until they are done too."""
        self._is_over, self._report = False, report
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
                self.residence.drop(unit)
                self._stamps.pop(unit, None)
            self._tidy()

    @contextlib.contextmanager
    def round(self, kind: str, *, last: bool, computes: bool = True) -> Iterator[None]:
        itinerary = self._itineraries[kind]
        tour = self._tour = self._begin(itinerary, last, computes)
        training, rehearsing = kind == "training", kind == "rehearsal"
        self._gradients.report = self._report if self._is_over else None

        def complete(unit: int) -> None:
            self.residence.after_backward(unit)
            if training and self._gradients.has_any(unit):
                tour.deliver(unit)
            elif not training:
                self._gradients.discard(unit)

        def fetch(unit: int) -> list[Tensor]:
            with _fatal_if_full(rehearsing):
                return tour.fetch(unit)

        try:
            with (
                self._gradients.watched(complete),
                self.residence.during_a_pass(fetch, self._compare if rehearsing else None),
            ):
                yield
            for unit in reversed(self._trained):
                complete(unit)
            needed = sorted(itinerary.needed) if itinerary.is_due_for_review() else None
            summaries, needs = zip(*tour.end([self._gradients.summary(), needed]), strict=True)
        finally:
            self._tour = None
        if kind in _REPEATING:
            self._learn(itinerary, tour, needs)
        if training and self._is_over:
            self._gradients.conclude(summaries)

    def gather(self, unit: int, receivers: Collection[int]) -> Gather:
        self._tidy()
        pieces = [shard.piece.tensor for shard in self._shards[unit] if shard.piece]
        self._stamps[unit] = [(tensor.detach(), torch_compat.version(tensor)) for tensor in pieces]
        return Gather(self._group, self._shards[unit], receivers)

    def reduce(self, unit: int, senders: Collection[int]) -> Reduce:
        self._tidy()
        return self._gradients.send(unit, senders)

    def reduced(self, transfer: Reduce) -> None:
        self._gradients.receive(transfer)

    def _begin(self, itinerary: Itinerary, last: bool, computes: bool) -> Tour:
        changed = [unit for unit in self._stamps if self._has_changed(unit)]
        mine = [self._mark, itinerary.mark(), last, changed, list(self.residence.values) if computes else None]
        marks, routes, lasts, changes, held = zip(*self._group.exchange("the start of a pass", mine), strict=True)
        if len(set(marks)) > 1:
            raise Error("The ranks differ in the parameters that they train. Freeze and thaw the same ones on all.")
        if len(set(routes)) > 1:  # A failure came between two ranks' learning.
            itinerary.replace([])
        for unit in (stale := set().union(*changes)):
            self.residence.drop(unit)
            self._stamps.pop(unit, None)
        self._is_over = all(lasts)
        return Tour(self._group, self, itinerary, self._prefetch, [h if h is None else set(h) - stale for h in held])

    def _has_changed(self, unit: int) -> bool:
        """Whether this rank's pieces are other than it last sent, as after loading."""
        pieces = [shard.piece.tensor for shard in self._shards[unit] if shard.piece]
        return any(
            (now.data_ptr(), torch_compat.version(now)) != (then.data_ptr(), version)
            for now, (then, version) in zip(pieces, self._stamps[unit], strict=True)
        )

    def _learn(self, itinerary: Itinerary, tour: Tour, needs: Sequence[Any]) -> None:
        if tour.had_detours:
            traces = [[Stop(*stop) for stop in each] for each in self._group.exchange("its units' order", tour.trace)]
            if crossed := crossing(traces):
                first, second = (self._units[unit].name for unit in crossed[2:])
                raise Error(
                    f"Rank {self._group.name(crossed[0])} used {first} before {second}, and rank "
                    f"{self._group.name(crossed[1])} in the other order. Under the layout sharded, ranks may skip "
                    "units, but must use them in the same order. Make the order independent of the rows and of random "
                    "numbers, or use the layout data."
                )
            itinerary.learn(traces)
        elif itinerary.is_due_for_review():
            itinerary.review(needs)
        else:
            itinerary.passes += 1

    def _compare(self, unit: int, values: list[Tensor]) -> None:
        """A change through `.data` leaves no other trace."""
        for shard, value in zip(self._shards[unit], values, strict=True):
            start = sum(shard.sizes[: self._group.rank])
            rows = as_bytes(value)[start : start + shard.sizes[self._group.rank]]
            if shard.piece and not torch.equal(rows.to(shard.piece.tensor.device), as_bytes(shard.piece.tensor)):
                raise changed_in_a_pass(shard.name)


class _Meeting(Group):
    def __init__(self, group: Group, meet: Callable[[], None]) -> None:
        vars(self).update(vars(group))
        self._meet = meet

    def exchange_bytes(self, topic: str, value: Any, body: bytes) -> list[Message]:
        self._meet()
        return super().exchange_bytes(topic, value, body)


@contextlib.contextmanager
def _fatal_if_full(rehearsing: bool) -> Iterator[None]:
    """A rehearsal goes on alone after running out of memory, but other ranks are waiting for this transfer."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if rehearsing and is_out_of_memory(error):
            raise Error(
                f"This device has no memory to gather a unit ({error}). Give it less with memory= or storage=, or set "
                "a smaller unit."
            ) from error
        raise

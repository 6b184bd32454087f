"""The itinerary: the transfers that all ranks make in a pass, in order, whichever of them their own rows call for.

It is learnt. It holds every rank's earlier passes as subsequences, so a rank may skip units without a word.
"""

import itertools
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

_REVIEW_PASSES = 50


class Stop(NamedTuple):
    verb: Literal["gather", "reduce", "meet", "end"]
    """Ranks meet where the model has a collective of its own, such as BatchNorm's."""
    unit: int = -1


MEET, END = Stop("meet"), Stop("end")


class Itinerary:
    def __init__(self) -> None:
        self.stops: list[Stop] = []
        self.needed: set[int] = set()
        """The stops that this rank has needed since the last change or review."""
        self.passes = 0

    def mark(self) -> int:
        """The same on ranks that would do the same."""
        return zlib.crc32(repr((self.stops, self.passes)).encode())

    def learn(self, traces: Sequence[Sequence[Stop]]) -> None:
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

    def replace(self, stops: list[Stop]) -> None:
        self.stops, self.needed, self.passes = stops, set(), 0


def crossing(traces: Sequence[Sequence[Stop]]) -> tuple[int, int, int, int] | None:
    """Two ranks and two units, if one rank first used those in that order, and the other in the opposite one."""
    firsts = [dict.fromkeys(stop.unit for stop in trace if stop.verb == "gather") for trace in traces]
    for (rank, mine), (other, theirs) in itertools.combinations(enumerate(firsts), 2):
        for early, late in zip((u for u in mine if u in theirs), (u for u in theirs if u in mine), strict=True):
            if early != late:
                return rank, other, early, late
    return None


def _legs(stops: Sequence[Stop]) -> list[list[Stop]]:
    legs: list[list[Stop]] = [[]]
    for stop in stops:
        if stop == MEET:
            legs.append([])
        else:
            legs[-1].append(stop)
    return legs


def _merged(leg: list[Stop], trace: list[Stop]) -> list[Stop]:
    merged, place = list(leg), 0
    for stop in trace:
        try:
            place = merged.index(stop, place) + 1
        except ValueError:
            merged.insert(place, stop)
            place += 1
    return merged

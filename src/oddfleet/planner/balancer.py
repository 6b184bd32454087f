"""`LoadBalancer`: how many samples of a batch go where. It follows the timings that every rank gets, and sends nothing.

Samples go to takers: workers, or whole replicas under a layout whose ranks work on the same samples.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

from oddfleet.spec.balance import Balance
from oddfleet.spec.shares import Split, normalise, split_rows
from oddfleet.spec.tally import Tally, merged
from oddfleet.spec.topology import Topology

T = TypeVar("T")


class LoadBalancer:
    def __init__(self, topology: Topology, rank: int, taker_size: int) -> None:
        self.taker = topology.workers.index(rank) // taker_size if rank in topology.workers else None
        """This rank's entry in a `Split`."""
        self._rank = rank
        self._workers = topology.workers
        self._taker_size = taker_size
        fixed = topology.shares and tuple(map(math.fsum, self._by_taker(topology.shares)))
        self.balance = Balance(len(self._workers) // taker_size, fixed)

    def start(self, paces: Sequence[float | None], rows: int) -> None:
        """Set the shares from the seconds of a row on each rank of the fleet."""
        together = self._by_taker([paces[rank] or 0 for rank in self._workers])
        self.balance.start([max(paces) or None for paces in together], rows)

    def observe(self, tallies: Sequence[Tally]) -> None:
        """Of all ranks of the fleet."""
        together = self._by_taker([tallies[rank] for rank in self._workers])
        self.balance.observe([merged(each) for each in together])

    def split_within(self, rows: int, place: int, size: int) -> Split:
        """All rows to the takers among a run of `size` ranks, in which this rank has that `place`."""
        shares = self.balance.shares
        first = (self._rank - place) // self._taker_size
        count = size // self._taker_size
        own = shares[first : first + count]
        counts = split_rows(rows, own if any(own) else [1] * count)
        return (0,) * first + counts + (0,) * (len(shares) - first - count)

    def worker_shares(self, within_taker: Sequence[float] | None) -> list[float]:
        parts = within_taker or normalise([1] * self._taker_size)
        return [share * part for share in self.balance.shares for part in parts]

    def _by_taker(self, values: Sequence[T]) -> list[Sequence[T]]:
        return [values[first : first + self._taker_size] for first in range(0, len(values), self._taker_size)]

"""The measurements that a layout may ask for. Each of the fleet is made once."""

import copy
import functools

from oddfleet.comm.group import Group
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.trim import trim_heap
from oddfleet.probe.fleet import measure_flops, probe_fleet
from oddfleet.probe.links import probe_link, probe_uneven
from oddfleet.probe.memory import free_host_bytes, rank_memory, resident_bytes
from oddfleet.probe.rehearsal import rehearse
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.budget import Room
from oddfleet.spec.fleet import Collective, Fleet, Link
from oddfleet.spec.profile import Rehearsal

_GROWTH_BYTES = 64 << 20  # Code and buffers that a process touches only once it trains.
_USABLE = 0.85  # Of the free memory. The rest is for fragmentation and for other programs.
_LEAST_ROOM = 0.2  # Of the free memory, however much gradients and the optimizer are expected to take.


class Instruments:
    _speeds: tuple[float, ...] | None
    _links: dict[tuple[int, int], Link]

    def __init__(
        self,
        group: Group,
        objective: Objective,
        holdings: Holdings,
        limit: RowLimit,
        budget_bytes: int,
        is_given: bool = False,
    ) -> None:
        """`is_given`: the budget is the user's, and so covers all that the process holds on its device."""
        self._group, self._objective, self._holdings, self._limit = group, objective, holdings, limit
        on_host = is_given and group.device.type == "cpu"
        overhead_bytes = self._own_bytes() + _GROWTH_BYTES if on_host else 0
        self._room = Room(budget_bytes, overhead_bytes, None, is_given)
        self._use(group)

    def among(self, group: Group, objective: Objective, limit: RowLimit) -> "Instruments":
        """For another arrangement. On the same ranks, it keeps what is known of the fleet."""
        other = copy.copy(self)
        other._objective, other._limit = objective, limit
        if group is not self._group:
            other._use(group)
        return other

    def link(self, source: int, target: int) -> Link:
        if (source, target) not in self._links:
            self._links[source, target] = probe_link(self._group, source, target)
        return self._links[source, target]

    def speeds(self, seconds: float = 0.25) -> tuple[float, ...]:
        if self._speeds is None:
            self._group.exchange("the start of the timing")  # Ranks that share cores must be timed at the same moment.
            self._speeds = tuple(self._group.exchange("the speeds", measure_flops(self._group.device, seconds)))
        return self._speeds

    def collectives(self, among: Group, most_bytes: float) -> tuple[Collective, ...]:
        return probe_uneven(among, most_bytes)

    def rooms(self, *, offloaded: bool = False) -> list[Room]:
        group = self._group
        host_bytes = free_host_bytes(group) if offloaded and group.device.type != "cpu" else None
        return [Room(*fields) for fields in group.exchange("the memory", self._room._replace(host_bytes=host_bytes))]

    def process_bytes(self) -> list[int]:
        """What each rank's process takes of its device's memory beside the model: a GPU's has its own."""
        trim_heap()
        return self._group.exchange("the processes", self._own_bytes() if self._group.device.type == "cpu" else 0)

    def rehearse(self, batch: Batch, group: Group | None = None, room_bytes: float | None = None) -> Rehearsal:
        if room_bytes is None:
            budget_bytes = self._room.budget_bytes - self._held_bytes()
            if budget_bytes > self._room.overhead_bytes:
                budget_bytes -= self._room.overhead_bytes
            free_bytes = max(0, min(rank_memory(self._group).free_bytes, budget_bytes))
            room_bytes = max(_USABLE * free_bytes - self._holdings.bytes_to_come(), _LEAST_ROOM * free_bytes)
        return rehearse(group or self._group, self._objective, batch, self._holdings, self._limit, room_bytes)

    def _use(self, group: Group) -> None:
        self._group = group
        self._speeds, self._links = None, {}
        self.fleet = functools.cache(functools.partial(_fleet, group, self._links))

    def _own_bytes(self) -> int:
        return max(0, resident_bytes() - self._held_bytes())

    def _held_bytes(self) -> int:
        return sum(p.tensor.nbytes for p in self._holdings.pieces if p.tensor.device == self._group.device)


def _fleet(group: Group, links: dict[tuple[int, int], Link]) -> Fleet:
    fleet = probe_fleet(group)
    links |= {(link.source, link.target): link for link in fleet.links}
    return fleet

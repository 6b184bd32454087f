"""`Lanes`: all that a rank has open, with the NCCL communicators that they share."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from oddfleet.comm.lane import CONNECT, Lane
from oddfleet.comm.nccl import Communicator, abort_together
from oddfleet.spec.devices import Member, backend_of
from oddfleet.timer import Timeline

_NCCL_CONNECT_SECONDS = 120  # All its ranks are known to be there, and a large machine takes half a minute.
_GLANCE_SECONDS = 0.1


class Route(NamedTuple):
    """Who is on a lane."""

    ranks: tuple[int, ...]
    on_host: bool = False
    """Over Gloo, even between GPUs."""
    audience: str = ""
    """Of the group that asked for it."""


class NoNCCL(Exception):
    """A communicator did not connect."""


class Lanes(dict[str, Lane]):
    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[Member], device: torch.device, timeout_seconds: float
    ) -> None:
        super().__init__()
        self._store, self._rank, self._members, self._device = store, rank, members, device
        self._timeout_seconds = timeout_seconds
        # Whoever waits keeps the deadline, and names the late rank. The backends' own only has to come later.
        self._timeout = timedelta(seconds=2 * timeout_seconds) + CONNECT
        self._communicators: dict[tuple[int, ...], Communicator] = {}
        self._openings = Counter[str]()

    def on_host(self, name: str) -> "Lanes":
        """Another set, which has no GPU, and meets under that name."""
        store = dist.PrefixStore(name, self._store)
        return Lanes(store, self._rank, self._members, torch.device("cpu"), self._timeout_seconds)

    def open(self, name: str, route: Route, epoch: int, timeline: Timeline, glance: Callable[[], None]) -> None:
        """All ranks of the route do so, in the same `epoch`. `glance` raises if it is of no use to go on waiting."""
        ranks, nccl = route.ranks, None
        on_gpus = self._device.type != "cpu" and not route.on_host
        if on_gpus and backend_of([self._members[rank] for rank in ranks]) == "nccl":
            nccl = self._communicators.get(ranks) or self._connect(ranks, epoch, glance)
        store, address = self._fresh_store(f"{name}/{epoch}"), self._members[self._rank].address
        record = functools.partial(timeline.transfer, name)
        self[name] = Lane(store, ranks.index(self._rank), len(ranks), address, nccl, self._timeout, record)

    def abort(self) -> bool:
        """End all that is under way, and close everything. Returns whether every transfer could be ended."""
        abort_together(list(self._communicators.values()))
        ended = [lane.abort() for lane in self.values()]
        self._communicators.clear()
        self.clear()
        return all(ended)

    def close(self, names: Collection[str]) -> None:
        """These lanes, and the communicators that no other uses. All their ranks do so."""
        closed = [self.pop(name) for name in list(names) if name in self]
        busy = [lane.nccl for lane in closed if lane.is_busy]
        for lane in closed:
            lane.close()
        kept = [lane.nccl for lane in self.values()]
        unused = [self._communicators.pop(r) for r, each in sorted(self._communicators.items()) if each not in kept]
        if any(each in busy for each in unused):  # An orderly end would wait for them.
            abort_together(unused)
        else:
            for communicator in unused:
                communicator.backend.shutdown()

    def _connect(self, ranks: tuple[int, ...], epoch: int, glance: Callable[[], None]) -> Communicator:
        store, patience = self._fresh_store(f"nccl {ranks}/{epoch}"), min(self._timeout_seconds, _NCCL_CONNECT_SECONDS)
        communicator = Communicator(store, ranks.index(self._rank), len(ranks), self._device, self._timeout)
        self._communicators[ranks] = communicator
        deadline = time.monotonic() + patience
        while not futures.wait([communicator.connected], _GLANCE_SECONDS).done:
            glance()
            if time.monotonic() > deadline:
                raise NoNCCL(f"it did not answer in {patience:g} s")
        if error := communicator.connected.exception():
            raise NoNCCL(str(error).strip()) from error
        return communicator

    def _fresh_store(self, name: str) -> dist.Store:
        """What was closed may be opened again, and must not find the addresses of last time."""
        self._openings[name] += 1
        return dist.PrefixStore(f"{name}/{self._openings[name]}", self._store)

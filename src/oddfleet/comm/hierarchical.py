"""Sums that cross the slow links once: inside each site, then between one rank of each, then back inside.

Each leg has a process group, on which sums start in the order in which they were asked for. No thread passes a sum from
one leg to the next: whoever asks after any of them does, and so does a group while it waits.

NCCL needs one order on all ranks, which no leg has that starts when an earlier one happens to end. So the leg between
sites goes over Gloo, and a last leg over NCCL starts only when the sum is waited for. Sums are waited for in order.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import Work

from oddfleet import accelerator
from oddfleet.comm.process_group import ProcessGroup
from oddfleet.comm.raw import as_bytes
from oddfleet.config.fleet import Sites

_POLL_SECONDS = 0.001
_DIRECT_BYTES = 250_000  # Up to here, sending a tensor to every site takes less time than a ring's many hops.


class Polled(Work):
    """Work that gets on only if `advance` is called, which waiting for it does."""

    def __init__(self, advance: Callable[[], None], work: Work | None = None) -> None:
        super().__init__()
        self.work = work
        """Once this is done, all is."""
        self.error: RuntimeError | None = None
        self.is_awaited = False
        self._advance = advance

    def is_completed(self) -> bool:
        self._advance()
        return self.error is not None or (self.work is not None and self.work.is_completed())

    def wait(self, timeout: timedelta = timedelta.max) -> bool:
        start = time.monotonic()
        while not self.is_completed():
            if time.monotonic() - start > timeout.total_seconds():
                return False
            time.sleep(_POLL_SECONDS)
        if self.error is not None:
            raise self.error
        return self.work is not None and self.work.wait()


class Condition(Work):
    """Work that does nothing, and ends when a condition holds."""

    def __init__(self, holds: Callable[[], bool]) -> None:
        super().__init__()
        self._holds = holds

    def is_completed(self) -> bool:
        return self._holds()

    def wait(self, timeout: timedelta = timedelta.max) -> bool:
        return True


class _Sum:
    def __init__(self, legs: Iterator[Work], result: Polled) -> None:
        self.legs = legs
        self.result = result
        self.started = 1
        self.work = next(legs)


class HierarchicalAllReduce:
    """The sums of one process group of a group."""

    def __init__(self, name: str, sites: Sites, rank: int) -> None:
        self._sites = sites
        self._number = next(number for number, site in enumerate(sites) if rank in site)
        self._site = sites[self._number]
        self._leads = sites[self._number][0] == rank
        self._name = name
        self._open = deque[_Sum]()
        self._has_one_leg = all(len(site) == 1 for site in sites)

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def inside_process_groups(self) -> Mapping[str, Sequence[int]]:
        """All ranks must open them first. If there are none, sums have one leg, on the usual process group."""
        return {self._inside(leg, site): site for site in self._sites if len(site) > 1 for leg in ("in", "back in")}

    def process_groups_between(self) -> Mapping[str, Sequence[int]]:
        return {self._between(): [site[0] for site in self._sites]}

    def bytes_sent(self, size_bytes: int) -> int:
        """By this rank, in a sum of that size."""
        ranks = len(self._site)
        sites = len(self._sites)
        inside = 2 * size_bytes * (ranks - 1) // ranks
        between = size_bytes * (sites - 1) if self._is_direct(size_bytes) else 2 * size_bytes * (sites - 1) // sites
        return inside + (between + size_bytes * (ranks - 1) if self._leads else 0)

    def start(self, tensor: Tensor, process_group: Callable[[str], ProcessGroup], result: Polled) -> None:
        self._open.append(_Sum(self._legs(tensor.view(-1), process_group, result), result))

    def advance(self) -> None:
        """Go on as far as is possible without waiting."""
        most_legs = None
        for each in list(self._open):
            while each.started != most_legs and each.work.is_completed():
                try:
                    each.work.wait()
                except RuntimeError as error:
                    self.fail(error)
                    return
                work = next(each.legs, None)
                if work is None:
                    self._open.popleft().result.work = each.work
                    break
                each.started = each.started + 1
                each.work = work
            if each.result.work is None:
                most_legs = each.started

    def fail(self, error: RuntimeError) -> None:
        """End all sums. Whoever waits for one gets the error."""
        while self._open:
            self._open.pop().result.error = error

    def _legs(self, flat: Tensor, process_group: Callable[[str], ProcessGroup], result: Polled) -> Iterator[Work]:
        if len(self._site) > 1:
            yield process_group(self._inside("in", self._site)).all_reduce(flat)
        if self._leads and self._is_direct(flat.nbytes):
            yield from self._swap(flat, process_group(self._between()))
        elif self._leads:
            yield process_group(self._between()).all_reduce(flat)
        if len(self._site) > 1:
            back = process_group(self._inside("back in", self._site))
            if back.uses_nccl(flat):
                yield Condition(lambda: result.is_awaited)
            yield back.broadcast(as_bytes(flat), 0)

    def _swap(self, flat: Tensor, process_group: ProcessGroup) -> Iterator[Work]:
        """One hop, where an all-reduce takes two or more. All sites add in the same order, and get the same bits."""
        mine = flat if accelerator.gloo_takes(flat.device) else flat.cpu()
        others = len(self._sites) - 1
        theirs = mine.new_empty(others, len(mine))
        sizes = [mine.nbytes * (number != self._number) for number in range(len(self._sites))]
        yield process_group.all_to_all(as_bytes(theirs), as_bytes(mine.expand(others, -1)), sizes, sizes)
        terms = [*theirs[: self._number], mine, *theirs[self._number :]]
        flat.copy_(functools.reduce(torch.Tensor.add_, terms))

    def _is_direct(self, size_bytes: int) -> bool:
        return size_bytes * (len(self._sites) - 2) <= _DIRECT_BYTES

    def _inside(self, leg: str, site: Sequence[int]) -> str:
        return f"{self._name} {leg} the site of {site[0]}"

    def _between(self) -> str:
        return self._name if self._has_one_leg else f"{self._name} between sites"

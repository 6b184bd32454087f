"""Several rounds of collectives that go on beside computing, with no thread.

A method is an `async` function that awaits its collectives. Its `Job` is advanced wherever the step passes by, such
as after each gradient. So every rank starts the collectives in the order in which they are written.
"""

import math
import time
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.distributed import Work

from oddfleet.accelerator import CPU
from oddfleet.comm.group import Group
from oddfleet.comm.hierarchical import Condition, Polled
from oddfleet.comm.raw import join_bytes, split_beside
from oddfleet.comm.transfer import Transfer
from oddfleet.config.errors import Error
from oddfleet.config.fleet import Sites
from oddfleet.config.local_syncs import GossipGraph

T = TypeVar("T")

_PROCESS_GROUP = "coroutines"


def open_process_group(group: Group) -> None:
    """All ranks call this before their first job. A job goes on when it happens to be advanced, so not over NCCL."""
    group.open_process_groups({_PROCESS_GROUP: range(group.size)}, on_host=True)
    group.sum_by_sites(_PROCESS_GROUP, on_host=True)


class Pause:
    """Awaiting it stops a job until a collective is done, or until a condition holds."""

    def __init__(self, until: Work | Callable[[], bool]) -> None:
        self.until = until

    def __await__(self) -> Generator["Pause", None, None]:
        yield self


class Job(Generic[T]):
    def __init__(self, group: Group, coroutine: Coroutine[Any, None, T]) -> None:
        self.busy_seconds = 0.0
        self._group = group
        self._coroutine = coroutine
        self._pause: Pause | None = None
        self._result: list[T] = []
        self._resumptions = 0
        self._resume()

    async def until(self, collectives: float = math.inf) -> None:
        """Inside another job: go on until this one has started so many collectives, or has ended."""
        while self._pause and self._resumptions < collectives:
            await self._pause
            self._resume()

    def advance(self) -> None:
        """Go on as far as is possible without waiting."""
        while self._pause and (self._pause.until() if callable(self._pause.until) else _succeeded(self._pause.until)):
            self._resume()

    def ends_within(self, seconds: float) -> bool:
        """Wait for its end, but no longer than this."""
        deadline = time.monotonic() + seconds
        self._group.wait(Polled(self.advance, Condition(lambda: not self._pause or time.monotonic() > deadline)))
        return not self._pause

    def finish(self) -> T:
        """Every condition must hold by now."""
        while self._pause:
            if not callable(self._pause.until):
                self._group.wait(self._pause.until)
            self._resume()
        return self._result[0]

    def _resume(self) -> None:
        start = time.monotonic()
        self._pause = None
        self._resumptions += 1
        try:
            with torch.no_grad(), torch.autocast(self._group.device.type, enabled=False):
                self._pause = self._coroutine.send(None)
        except StopIteration as end:
            self._result.append(end.value)
        else:
            if not isinstance(self._pause, Pause):
                raise Error("A reducer awaited something foreign. It may await step.sum, step.mean and step.gather.")
        self.busy_seconds += time.monotonic() - start


def _succeeded(work: Work) -> bool:
    """A failure is left for `finish`: its cause may be a rank that has rightly ended, if the result is never due."""
    try:
        return work.is_completed() and work.wait()
    except RuntimeError:
        return False


async def sum_tensors(group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's sum over the ranks, on that tensor's device, in one message for each dtype."""
    sums: dict[int, Tensor] = {}
    works = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = {index: tensor for index, tensor in enumerate(tensors) if tensor.dtype == dtype}
        device = max(alike.values(), key=Tensor.numel).device
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in alike.values()])
        parts = flat.split([tensor.numel() for tensor in alike.values()])
        sums |= {index: part.view(tensor.shape) for (index, tensor), part in zip(alike.items(), parts, strict=True)}
        if group.size > 1:
            works.append(group.start_sum(_PROCESS_GROUP, flat))
    for work in works:
        await Pause(work)
    return [sums[index].to(tensor.device) for index, tensor in enumerate(tensors)]


async def gather_tensors(group: Group, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Every rank's tensors, in one message. They have the same shapes and dtypes on all."""
    if group.size == 1 or not tensors:
        return [list(tensors)] * group.size
    process_group = group.process_group(_PROCESS_GROUP)
    mine = join_bytes(tensors, process_group.device)
    parts = [torch.empty_like(mine) for _ in range(group.size)]
    group.count(mine.nbytes * (group.size - 1))
    await Pause(process_group.all_gather(parts, mine))
    return [split_beside(part, tensors) for part in parts]


class SiteGather:
    """Gathers what the ranks of each site have alike. The first of each sends it, and passes on what it receives."""

    def __init__(self, group: Group, sites: Sites) -> None:
        """All ranks make it at once."""
        self._group = group
        self._count = len(sites)
        self.number = next(number for number, site in enumerate(sites) if group.rank in site)
        """Of this rank's site."""
        self._site = sites[self.number]
        self.is_first = group.rank == self._site[0]
        """Of the other ranks' tensors, only the shapes count."""
        self._between = f"{_PROCESS_GROUP} between the first ranks"
        self._inside = f"{_PROCESS_GROUP} behind {self._site[0]}"
        inside = {f"{_PROCESS_GROUP} behind {site[0]}": site for site in sites if len(site) > 1}
        group.open_process_groups({self._between: [site[0] for site in sites], **inside}, on_host=True)

    async def __call__(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Every site's tensors."""
        group = self._group
        mine = join_bytes(tensors, CPU)
        messages = mine.repeat(self._count, 1)
        if self.is_first and self._count > 1:
            # Straight to each, in one hop. A ring would pay the delay once for every site.
            sizes = [len(mine)] * self._count
            group.count(len(mine) * (self._count - 1))
            sent = mine.repeat(self._count)
            await Pause(group.process_group(self._between).all_to_all(messages.view(-1), sent, sizes, sizes))
        if len(self._site) > 1:
            group.count(messages.nbytes * (len(self._site) - 1) * self.is_first)
            await Pause(group.process_group(self._inside).broadcast(messages, 0))
        return [split_beside(message.clone(), tensors) for message in messages]  # A copy is aligned.


class Swap:
    """Messages to and from some neighbours, which are under way. Awaiting it gives each neighbour's tensors."""

    def __init__(self, group: Group, sent: Mapping[int, Sequence[Tensor]]) -> None:
        """Each neighbour gets its tensors in one message, and sends as many like them."""
        self._sent = sent
        self._transfers: dict[int, Transfer] = {}
        for peer, tensors in sent.items():
            edge = _edge(group.rank, peer)
            mine = join_bytes(tensors, group.process_group(edge).device)
            self._transfers[peer] = Transfer.in_pair(group, edge, mine, torch.empty_like(mine))

    def __await__(self) -> Generator[Pause, None, dict[int, list[Tensor]]]:
        yield from (Pause(transfer.work) for transfer in self._transfers.values() if transfer.work is not None)
        return {peer: split_beside(transfer.wait(), self._sent[peer]) for peer, transfer in self._transfers.items()}


class Neighbours:
    """A rank's neighbours in a graph. Each edge has a process group, so that no one else takes part in a swap.

    They are Gloo's, since an NCCL communicator for each edge would take much of a GPU's memory.
    """

    def __init__(self, group: Group, graph: GossipGraph) -> None:
        self.rank = group.rank
        self.weights = graph.weights(group.rank)
        """Of the edge to each neighbour."""
        self._group = group
        group.open_process_groups({_edge(*edge): edge for edge in graph.edges}, on_host=True)

    def swap(self, sent: Mapping[int, Sequence[Tensor]]) -> Swap:
        return Swap(self._group, sent)

    def share(self, tensors: Sequence[Tensor]) -> Swap:
        """The same tensors with all."""
        return self.swap(dict.fromkeys(self.weights, tensors))


def _edge(a: int, b: int) -> str:
    return f"edge {min(a, b)}-{max(a, b)}"

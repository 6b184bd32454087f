"""A process group: some ranks' collectives, which all of them start in the same order.

Every process group has a Gloo communicator of its own. Where its ranks' GPUs share an NCCL communicator, tensors on
those GPUs go over that, and only the host's over Gloo. There, all ranks must bring tensors from the same kind of
device.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oddfleet import accelerator, torch_compat
from oddfleet.config.fleet import Member, backend_of
from oddfleet.timer import Timeline

# An NCCL communicator, which all process groups among the same GPUs share, since each takes hundreds of MB of every
# GPU.
#
# NCCL's kernels wait for each other on the GPU, so all ranks must launch all their collectives in one order, across
# communicators too. Whatever is launched at a moment that depends on timing or on a rank's rows goes over Gloo.

COMMUNICATOR_BYTES = 300_000_000
"""About what one takes of a GPU, outside torch's allocator."""

# torch reads these when it makes a communicator. torchrun sets the first to 1, under which a failure ends the process.
_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
_POLL_SECONDS = (0.00002, 0.002)


class NCCLCommunicator:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        """It begins to connect, which all its ranks must, and is usable once `connected` has a result."""
        self.device = device
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # Or a first collective would block the host to connect.
        options = torch_compat.nccl_options(timeout)
        with _environment(_SETTINGS):
            self.backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        self.connected = Future[None]()
        # Connecting blocks beyond any timeout if a rank is missing. NCCL's own non-blocking mode slows every later
        # call, and has had hangs of its own, so a thread does the waiting.
        threading.Thread(target=self._connect, args=(size,), daemon=True).start()

    def _connect(self, size: int) -> None:
        try:
            accelerator.use(str(self.device))
            self.backend.eager_connect_single_device(self.device)
            # Each pair connects for sends on its first one, and blocks the host for that too.
            sent, into = (torch.zeros(size, device=self.device) for _ in range(2))
            Launched(self.backend.alltoall_base(into, sent, [1] * size, [1] * size, dist.AllToAllOptions())).wait()
        except Exception as error:
            self.connected.set_exception(error)
        else:
            self.connected.set_result(None)


class Launched(dist.Work):
    """NCCL's work, waited for as Gloo's is. Its own `wait` returns at once, or with a timeout aborts everything."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work = work

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def wait(self, timeout: timedelta = timedelta.max) -> bool:
        start = time.monotonic()
        shortest, longest = _POLL_SECONDS
        while not self._work.is_completed():
            waited = time.monotonic() - start
            if waited > timeout.total_seconds():
                return False
            time.sleep(min(max(waited / 20, shortest), longest))  # Adds a twentieth at most, and frees the core.
        return self._work.wait()


def abort_together(communicators: Sequence[NCCLCommunicator]) -> None:
    """One after the other, NCCL's aborts can wait for each other."""
    connected = [each.backend for each in communicators if each.connected.done()]
    for late in (each for each in communicators if each.backend not in connected):
        late.connected.add_done_callback(lambda _, backend=late.backend: backend.abort())  # type: ignore[misc]
    if connected:
        with torch_compat.nccl_group(connected[0]):
            for backend in connected:
                backend.abort()


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """The user's own process groups keep their settings."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


CONNECT = timedelta(seconds=30)
# A receive that times out closes all of a communicator's connections, but only in the transport that Gloo has on Linux.
_CAN_CANCEL = sys.platform == "linux"
_CANCEL_SECONDS = 0.5


class ProcessGroup:
    """Starts collectives and returns their `Work`. It is private, so it never crosses the user's own collectives."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        address: str,
        nccl: NCCLCommunicator | None,
        timeout: timedelta,
        record: Callable[[str, dist.Work, int], None],
        at_once: int = 2,
    ) -> None:
        """All ranks must be here. `record` hears of each transfer. Gloo has so many under way `at_once`."""
        self.rank = rank
        self.nccl = nccl
        self.device = nccl.device if nccl else accelerator.CPU
        """Where to make the tensors that it is to carry. Only `all_reduce` and `broadcast` take those of any device."""
        self._record = record
        self._timeout = timeout
        self._others = [other for other in range(size) if other != rank]
        self._unfinished: list[dist.Work] = []
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, torch_compat.gloo_options(address, CONNECT, at_once))

    @property
    def is_busy(self) -> bool:
        return not all(work.is_completed() for work in self._unfinished)

    def uses_nccl(self, tensor: Tensor) -> bool:
        return self.nccl is not None and tensor.device == self.nccl.device

    def all_reduce(self, tensor: Tensor) -> dist.Work:
        if not accelerator.gloo_takes(tensor.device):
            return _Staged(tensor, self.all_reduce)
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self._start("allreduce", real, [real], options=dist.AllreduceOptions())

    def broadcast(self, tensor: Tensor, source: int) -> dist.Work:
        if not accelerator.gloo_takes(tensor.device):
            return _Staged(tensor, lambda copy: self.broadcast(copy, source))
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start("broadcast", tensor, [tensor], options=options)

    def all_gather(self, into: list[Tensor], tensor: Tensor) -> dist.Work:
        return self._start("allgather", tensor, [into], [tensor], options=torch_compat.all_gather_options())

    def reduce_scatter(self, into: Tensor, terms: list[Tensor]) -> dist.Work:
        """For NCCL. Gloo's sends as much as an all-reduce, and can't be waited for with a deadline."""
        return self._start("reduce_scatter", into, [into], [terms], options=dist.ReduceScatterOptions())

    def all_to_all(self, into: Tensor, sent: Tensor, into_sizes: Sequence[int], sent_sizes: Sequence[int]) -> dist.Work:
        return self._start("alltoall_base", sent, into, sent, into_sizes, sent_sizes, options=dist.AllToAllOptions())

    def abort(self) -> bool:
        """Fail what Gloo has under way, so that no thread stays blocked or writes to a buffer later.

        Returns whether that was possible. NCCL's communicator is for its owner to abort.
        """
        if _CAN_CANCEL:  # Gloo's own abort() does nothing.
            for other in self._others:  # A receive from one that has left fails at once, and closes nothing else.
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1, device="cpu")], other, 0).wait(timedelta(milliseconds=1))
            deadline = time.monotonic() + _CANCEL_SECONDS
            while self.is_busy and time.monotonic() < deadline:
                time.sleep(0.001)
        if not self.is_busy:
            return True
        # Even on Linux, Gloo can lose a send whose receiver left at that very moment, and then waits for it until
        # its timeout. So would its destructor, even while the process exits. That is why it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))
        return _CAN_CANCEL

    def close(self) -> None:
        if self.is_busy:
            self.abort()
        else:
            self._gloo.shutdown()

    def _start(self, collective: str, own: Tensor, *arguments: object, options: Any) -> dist.Work:
        """`own` is what this rank brings."""
        options.timeout = self._timeout
        backend = self.nccl.backend if self.nccl and self.uses_nccl(own) else self._gloo
        work: dist.Work = getattr(backend, collective)(*arguments, options)
        self._record(collective.removesuffix("_base"), work, own.nbytes)
        self._unfinished = [earlier for earlier in self._unfinished if not earlier.is_completed()] + [work]
        return work if backend is self._gloo else Launched(work)


class _Staged(dist.Work):
    """A collective in place, on the host's copy of a tensor. Waiting for it copies the result back."""

    def __init__(self, tensor: Tensor, start: Callable[[Tensor], dist.Work]) -> None:
        super().__init__()
        copy = tensor.cpu()
        self._work = start(copy)
        self._copies = [(tensor, copy)]

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._work.wait() if timeout is None else self._work.wait(timeout)
        while self._copies:
            Tensor.copy_(*self._copies.pop())
        return True


_NCCL_CONNECT_SECONDS = 120  # All its ranks are known to be there, and a large machine takes half a minute.
_GLANCE_SECONDS = 0.1
_IN_A_PAIR = 4  # Transfers at once. Each takes a round trip, so on a long link two would hold up a stream of them.


class Route(NamedTuple):
    """Who is on a process group."""

    ranks: tuple[int, ...]
    on_host: bool = False
    """Over Gloo, even between GPUs."""
    audience: str = ""
    """Of the group that asked for it."""


class NoNCCL(Exception):
    """A communicator did not connect."""


class ProcessGroups(dict[str, ProcessGroup]):
    """All that a rank has open, with the NCCL communicators that they share."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[Member], device: torch.device, timeout_seconds: float
    ) -> None:
        super().__init__()
        self._store = store
        self._rank = rank
        self._members = members
        self._device = device
        self._timeout_seconds = timeout_seconds
        # Whoever waits keeps the deadline, and names the late rank. The backends' own only has to come later.
        self._timeout = timedelta(seconds=2 * timeout_seconds) + CONNECT
        self._communicators: dict[tuple[int, ...], NCCLCommunicator] = {}
        self._openings = Counter[str]()

    def on_host(self, name: str) -> "ProcessGroups":
        """Another set, which has no GPU, and meets under that name."""
        store = dist.PrefixStore(name, self._store)
        return ProcessGroups(store, self._rank, self._members, torch.device("cpu"), self._timeout_seconds)

    def open(self, name: str, route: Route, epoch: int, timeline: Timeline, glance: Callable[[], None]) -> None:
        """All ranks of the route do so, in the same `epoch`. `glance` raises if it is of no use to go on waiting."""
        ranks = route.ranks
        nccl = None
        on_gpus = self._device.type != "cpu" and not route.on_host
        if on_gpus and backend_of([self._members[rank] for rank in ranks]) == "nccl":
            nccl = self._communicators.get(ranks) or self._connect(ranks, epoch, glance)
        store = self._fresh_store(f"{name}/{epoch}")
        address = self._members[self._rank].address
        record = functools.partial(timeline.transfer, name)
        at_once = _IN_A_PAIR if route.on_host and len(ranks) == 2 else 2
        rank = ranks.index(self._rank)
        self[name] = ProcessGroup(store, rank, len(ranks), address, nccl, self._timeout, record, at_once)

    def abort(self) -> bool:
        """End all that is under way, and close everything. Returns whether every transfer could be ended."""
        abort_together(list(self._communicators.values()))
        ended = [process_group.abort() for process_group in self.values()]
        self._communicators.clear()
        self.clear()
        return all(ended)

    def close(self, names: Collection[str]) -> None:
        """These process groups, and the communicators that no other uses. All their ranks do so."""
        closed = [self.pop(name) for name in list(names) if name in self]
        busy = [process_group.nccl for process_group in closed if process_group.is_busy]
        for process_group in closed:
            process_group.close()
        kept = [process_group.nccl for process_group in self.values()]
        unused = [self._communicators.pop(r) for r, each in sorted(self._communicators.items()) if each not in kept]
        if any(each in busy for each in unused):  # An orderly end would wait for them.
            abort_together(unused)
        else:
            for communicator in unused:
                communicator.backend.shutdown()

    def _connect(self, ranks: tuple[int, ...], epoch: int, glance: Callable[[], None]) -> NCCLCommunicator:
        store = self._fresh_store(f"nccl {ranks}/{epoch}")
        patience = min(self._timeout_seconds, _NCCL_CONNECT_SECONDS)
        communicator = NCCLCommunicator(store, ranks.index(self._rank), len(ranks), self._device, self._timeout)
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

"""A lane: one Gloo or NCCL communicator, whose collectives all ranks start in the same order."""

import contextlib
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

_CONNECT = timedelta(seconds=30)


class Lane:
    """Starts collectives and returns their `Work`. It is private, so it never crosses the user's own collectives."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        address: str,
        gpu: torch.device | None,
        timeout_seconds: float,
        record: Callable[[str, dist.Work, int], None],
    ) -> None:
        """Over NCCL if `gpu` is given, else over Gloo. All ranks must be here. `record` hears of each transfer."""
        self._record = record
        self.device = gpu or torch.device("cpu")
        self._neighbour = (rank + 1) % size
        # Whoever waits keeps the deadline, and names the late rank. This one only has to come later.
        self._timeout = timedelta(seconds=2 * timeout_seconds) + _CONNECT
        self._unfinished: list[dist.Work] = []
        self._backend: Any
        if gpu is not None:
            # A failure must raise, not end the process; and a first collective must not block to connect.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = self._timeout
            self._backend = dist.ProcessGroupNCCL(store, rank, size, nccl)
            self._backend.eager_connect_single_device(gpu)
        else:
            gloo: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
            gloo._timeout = _CONNECT
            self._backend = dist.ProcessGroupGloo(store, rank, size, gloo)

    def all_reduce(self, tensor: Tensor) -> dist.Work:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self._start("allreduce", real.nbytes, [real], options=dist.AllreduceOptions())

    def broadcast(self, tensor: Tensor, source: int) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start("broadcast", tensor.nbytes, [tensor], options=options)

    def all_gather(self, into: list[Tensor], tensor: Tensor) -> dist.Work:
        return self._start("allgather", tensor.nbytes, [into], [tensor], options=AllgatherOptions())

    def reduce_scatter(self, into: Tensor, terms: list[Tensor]) -> dist.Work:
        """For NCCL. Gloo's sends as much as an all-reduce, and can't be waited for with a deadline."""
        return self._start("reduce_scatter", into.nbytes, [into], [terms], options=dist.ReduceScatterOptions())

    def all_to_all(self, into: Tensor, sent: Tensor, into_sizes: Sequence[int], sent_sizes: Sequence[int]) -> dist.Work:
        options = dist.AllToAllOptions()
        return self._start("alltoall_base", sent.nbytes, into, sent, into_sizes, sent_sizes, options=options)

    def has_started(self, work: dist.Work) -> bool:
        """Of one that is not finished."""
        return any(work is each for each in self._unfinished)

    def _start(self, collective: str, size_bytes: int, *arguments: object, options: Any) -> dist.Work:
        options.timeout = self._timeout
        work: dist.Work = getattr(self._backend, collective)(*arguments, options)
        self._record(collective.removesuffix("_base"), work, size_bytes)
        self._unfinished = [earlier for earlier in self._unfinished if not earlier.is_completed()] + [work]
        return work

    def abort(self) -> None:
        """Fail everything that is under way, so that no thread stays blocked or writes to a buffer later."""
        if self.device.type == "cuda":
            self._backend.abort()
            return
        # Gloo's abort() does nothing, but a receive that times out closes all of a communicator's connections.
        with contextlib.suppress(RuntimeError):
            self._backend.recv([torch.empty(1)], self._neighbour, 0).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if all(work.is_completed() for work in self._unfinished):
            self._backend.shutdown()
        else:
            self.abort()


def abort_lanes(lanes: Sequence[Lane]) -> None:
    with contextlib.ExitStack() as together:
        # One after the other, NCCL's aborts can wait for each other.
        if any(lane.device.type == "cuda" for lane in lanes):
            nccl: Any = dist.ProcessGroupNCCL
            nccl._group_start()
            together.callback(nccl._group_end)
        for lane in lanes:
            lane.abort()

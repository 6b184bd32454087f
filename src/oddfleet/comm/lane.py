"""A lane: one Gloo or NCCL communicator, whose collectives all ranks start in the same order."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CONNECT = timedelta(seconds=60)


class Lane:
    """Starts collectives and returns their `Work`. It is private, so it never crosses the user's own collectives."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, address: str, gpu: torch.device | None, timeout_seconds: float
    ) -> None:
        """Over NCCL if `gpu` is given, else over Gloo. All ranks must be here."""
        self.device = gpu or torch.device("cpu")
        self._neighbour = (rank + 1) % size
        # Whoever waits keeps the deadline, and names the late rank. This one only has to come later.
        self._timeout = timedelta(seconds=2 * timeout_seconds) + _CONNECT
        self._backend: Any
        if gpu is not None:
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
        return self._start(self._backend.allreduce, [real], options=dist.AllreduceOptions())

    def broadcast(self, tensor: Tensor, source: int) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start(self._backend.broadcast, [tensor], options=options)

    def all_to_all(self, into: Tensor, sent: Tensor, into_sizes: Sequence[int], sent_sizes: Sequence[int]) -> dist.Work:
        options = dist.AllToAllOptions()
        return self._start(self._backend.alltoall_base, into, sent, into_sizes, sent_sizes, options=options)

    def _start(self, collective: Any, *arguments: object, options: Any) -> dist.Work:
        options.timeout = self._timeout
        work: dist.Work = collective(*arguments, options)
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
        self._backend.shutdown()

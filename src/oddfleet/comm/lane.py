"""A lane: some ranks' collectives, which all of them start in the same order.

Every lane has a Gloo communicator of its own. Where its ranks' GPUs share an NCCL communicator, tensors on those GPUs
go over that, and only the host's over Gloo. There, all ranks must bring tensors from the same kind of device.
"""

import contextlib
import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oddfleet import accelerator, torch_compat
from oddfleet.comm.nccl import Communicator, Launched

CONNECT = timedelta(seconds=30)
# A receive that times out closes all of a communicator's connections, but only in the transport that Gloo has on Linux.
_CAN_CANCEL = sys.platform == "linux"
_CANCEL_SECONDS = 0.5


class Lane:
    """Starts collectives and returns their `Work`. It is private, so it never crosses the user's own collectives."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        address: str,
        nccl: Communicator | None,
        timeout: timedelta,
        record: Callable[[str, dist.Work, int], None],
    ) -> None:
        """All ranks must be here. `record` hears of each transfer."""
        self.rank = rank
        self.nccl = nccl
        self.device = nccl.device if nccl else accelerator.CPU
        """Where to make the tensors that it is to carry. Only `all_reduce` and `broadcast` take those of any device."""
        self._record, self._timeout = record, timeout
        self._others = [other for other in range(size) if other != rank]
        self._unfinished: list[dist.Work] = []
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, torch_compat.gloo_options(address, CONNECT))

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
        self._work, self._copies = start(copy), [(tensor, copy)]

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._work.wait() if timeout is None else self._work.wait(timeout)
        while self._copies:
            Tensor.copy_(*self._copies.pop())
        return True

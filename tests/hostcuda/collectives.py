"""Gloo as it treats a GPU's tensors, and an NCCL with NCCL's rules. Both send over the real Gloo.

A collective starts when the stream gets there. Until `wait`, its output is garbage.

A rank runs its NCCL collectives strictly one after the other, across all communicators, which is all that NCCL
promises. With each, the ranks compare what they have launched, so two orders are an error, not luck.
"""

import contextlib
import ctypes
import os
import queue
import threading
import weakref
import zlib
from datetime import timedelta

import torch
import torch.cuda.nccl
import torch.distributed as dist

from tests.hostcuda import runtime

RealGloo = dist.ProcessGroupGloo

LAUNCHED = []
"""This rank's NCCL collectives so far: the size of the communicator, and the collective's name."""
OPEN = weakref.WeakSet()
"""Its communicators that were neither shut down nor aborted."""

_UNSUPPORTED = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_launches = []  # The queue of this process's thread, once it has one.


def _tensors(argument):
    if isinstance(argument, list | tuple):
        return [tensor for each in argument for tensor in _tensors(each)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def _on_host(tensor):
    """The same memory, past the stream and its rules."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def _staged(argument):
    if isinstance(argument, list):
        return [_staged(each) for each in argument]
    return _on_host(argument).clone() if isinstance(argument, torch.Tensor) else argument


class Work(dist.Work):
    def __init__(self, arguments):
        super().__init__()
        if not all(tensor.is_contiguous() for tensor in _tensors(arguments)):
            raise ValueError("Tensors must be contiguous")
        self.staged, self._outputs = _staged(list(arguments)), _tensors(arguments[0])
        self._start, self._done, self._error = runtime.stream_end(), threading.Event(), None
        for tensor in self._outputs:
            ctypes.memset(tensor.data_ptr(), 255, tensor.nbytes)

    def run(self, transfer):
        runtime.sleep_until(self._start)
        try:
            transfer()
        except RuntimeError as error:
            self._error = str(error)
        self._done.set()

    def is_completed(self):
        return self._done.is_set()

    def get_future(self):
        raise RuntimeError("The stand-in has no futures.")

    def wait(self, timeout=None):
        if not self._done.wait(timeout and timeout.total_seconds()):
            raise RuntimeError("Operation timed out!")
        if self._error:
            raise dist.DistBackendError(self._error)
        for tensor, result in zip(self._outputs, _tensors(self.staged[0]), strict=False):
            _on_host(tensor).copy_(result)
        self._outputs = []
        return True


def _serve(jobs):
    while job := jobs.get():
        job[0].run(job[1])
        del job  # Or its tensors would stay in memory.


def _start_thread():
    jobs = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(jobs,), daemon=True).start()
    return jobs


class ProcessGroupGloo:
    """Takes CUDA tensors in four collectives, and MPS's in none."""

    _Options, create_device = RealGloo._Options, RealGloo.create_device

    def __init__(self, *arguments):
        self._gloo, self._jobs, self._latest = RealGloo(*arguments), None, None

    def __getattr__(self, name):
        def call(*arguments):
            devices = {tensor.device for tensor in _tensors(arguments)}
            if all(device.type == "cpu" for device in devices):
                if not devices or not self._latest or self._latest.is_completed():
                    return getattr(self._gloo, name)(*arguments)
            elif name not in ("allreduce", "broadcast", "allgather", "alltoall_base") or len(devices) > 1:
                raise RuntimeError(f"ProcessGroupGloo::{name}: unsupported device type, or several: {devices}")
            elif devices.pop().type != "cuda":
                raise RuntimeError(f"ProcessGroupGloo::{name}: unsupported device type mps")
            if name == "recv":  # With which a rank ends all that is under way.
                return self._gloo.recv(*arguments)
            if self._jobs is None:
                self._jobs = _start_thread()
                weakref.finalize(self, self._jobs.put, None)
            work = self._latest = Work(arguments[:-1])
            collective = getattr(self._gloo, name)
            self._jobs.put((work, lambda: collective(*work.staged, arguments[-1]).wait()))
            return work

        return call


class ProcessGroupNCCL:
    class Options:
        _timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") != "0":
            raise RuntimeError("The watchdog of this communicator would end the process on any error.")
        self._store, self._rank, self._size = store, rank, size
        self._device = self._gloo = None

    def eager_connect_single_device(self, device):
        """Like NCCL's, it waits for a missing rank far beyond any timeout."""
        self._store.set(f"rank {self._rank}", f"{_version()} {torch.cuda.get_device_properties(device).uuid}")
        keys = [f"rank {rank}" for rank in range(self._size)]
        while not self._store.check(keys):
            threading.Event().wait(0.002)
        versions, gpus = zip(*(text.rsplit(b" ", 1) for text in self._store.multi_get(keys)), strict=True)
        if len(set(versions)) > 1 or len(set(gpus)) < self._size:
            raise dist.DistBackendError("ncclInvalidUsage: Mismatched NCCL version, or duplicate GPU detected")
        options = RealGloo._Options()
        options._devices = [RealGloo.create_device(hostname="127.0.0.1")]
        self._device, self._gloo = device, RealGloo(self._store, self._rank, self._size, options)
        OPEN.add(self)

    def _group_start(self):
        pass

    def _group_end(self):
        pass

    def shutdown(self):
        OPEN.discard(self)

    def abort(self):
        if self in OPEN:
            OPEN.discard(self)
            self._close_connections()

    def __getattr__(self, name):
        if name not in ("allreduce", "broadcast", "allgather", "alltoall_base", "reduce_scatter"):
            raise AttributeError(name)

        def launch(*arguments):
            if self not in OPEN:
                raise dist.DistBackendError("NCCL communicator was aborted, or never connected")
            for tensor in _tensors(arguments):
                if not tensor.is_cuda or tensor.is_sparse:
                    raise ValueError("Tensors must be CUDA and dense")
                if tensor.device != self._device:
                    raise ValueError("Tensor is on another GPU than the communicator")
                if tensor.dtype in _UNSUPPORTED:
                    raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
            LAUNCHED.append((self._size, name))
            work = Work(arguments[:-1])
            if not _launches:
                _launches.append(_start_thread())
            _launches[0].put((work, lambda: self._transfer(name, work.staged, arguments[-1])))
            return work

        return launch

    def _transfer(self, name, staged, options):
        sizes = [] if name == "alltoall_base" else [(tensor.numel(), tensor.dtype) for tensor in _tensors(staged)]
        mine = torch.tensor([zlib.crc32(f"{name} {sizes}".encode())], device="cpu")
        marks = [torch.empty_like(mine) for _ in range(self._size)]
        try:
            # Where ranks wait for each other in a circle, across communicators, this never ends.
            self._gloo.allgather([marks], [mine]).wait(
                timedelta(seconds=float(os.environ.get("HOSTCUDA_PATIENCE", 60)))
            )
            if any(mark != mine for mark in marks):
                raise RuntimeError(f"this rank launched {name} of {sizes}, and another something else")
        except RuntimeError as error:
            self._close_connections()
            raise RuntimeError(f"The ranks did not launch NCCL's collectives in one order: {error}") from None
        getattr(self._gloo, name)(*staged, options).wait()

    def _close_connections(self):
        with contextlib.suppress(RuntimeError):
            self._gloo.recv([torch.empty(1, device="cpu")], (self._rank + 1) % self._size, 0).wait(
                timedelta(milliseconds=1)
            )


def _version():
    return tuple(map(int, runtime.setting("HOSTCUDA_NCCL", int(os.environ.get("RANK", 0)), "2.28.9").split(".")))


def install(kind):
    os.register_at_fork(after_in_child=_launches.clear)
    dist.ProcessGroupGloo = ProcessGroupGloo
    if kind == "cuda":
        dist.ProcessGroupNCCL, dist.is_nccl_available = ProcessGroupNCCL, lambda: True
        torch.cuda.nccl.version = _version

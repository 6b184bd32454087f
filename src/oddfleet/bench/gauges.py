"""What the system says of this process: the memory that it holds, and the bytes that it has sent."""

import contextlib
import ctypes
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from oddfleet.accelerator import allocator_bytes, peak_allocator_bytes, peak_bytes

_SAMPLE_SECONDS = 0.002
_SAMPLING_SHARE = 0.1  # Of the time, since a reading walks the heap.
_SENT = struct.Struct("200xQQ")  # In Linux's tcp_info since 4.19: the bytes sent, and those among them sent again.


class Reading(NamedTuple):
    """Bytes. The first two are CUDA's allocator's, or on a CPU the C library's, and None if it doesn't tell."""

    allocated: int | None
    reserved: int | None
    host: int

    def most(self, other: "Reading") -> "Reading":
        allocated, reserved = (
            None if a is None or b is None else max(a, b) for a, b in zip(self[:2], other, strict=False)
        )
        return Reading(allocated, reserved, max(self.host, other.host))


class _Heap(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    ]


class MemoryGauge:
    """The most that was held at the end of each phase, and at any time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self._mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
        if self._mallinfo:
            self._mallinfo.restype = _Heap
        self._imports = self._heap() or (0, 0)
        self._peak = self._read()
        self._phases = {"start": self._peak}

    def note(self, phase: str) -> None:
        reading = self._read()
        self._phases[phase] = reading.most(self._phases.get(phase, reading))

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """The C library keeps no peak, so a thread looks for it. That takes time from the step."""
        done = threading.Event()

        def sample() -> None:
            pause = _SAMPLE_SECONDS
            while self._device.type == "cpu" and not done.wait(pause):
                start = time.thread_time()
                self._peak = self._peak.most(self._read())
                pause = max(_SAMPLE_SECONDS, (time.thread_time() - start) / _SAMPLING_SHARE)

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def readings(self) -> dict[str, Reading]:
        resident = peak_bytes(torch.device("cpu"))
        peak = self._peak._replace(host=resident)
        if on_device := peak_allocator_bytes(self._device):
            peak = Reading(*on_device, resident)
        for reading in self._phases.values():
            peak = peak.most(reading)
        return self._phases | {"peak": peak}

    def _read(self) -> Reading:
        host = self._process.memory_info().rss
        if on_device := allocator_bytes(self._device):
            return Reading(*on_device, host)
        if heap := self._heap():
            allocated = max(0, heap[0] - self._imports[0])
            return Reading(allocated, max(allocated, heap[1] - self._imports[1]), host)
        return Reading(None, None, host)

    def _heap(self) -> tuple[int, int] | None:
        heap = self._mallinfo and self._mallinfo()
        # With another allocator preloaded, the C library's heap is empty.
        return (heap.uordblks + heap.hblkhd, heap.arena + heap.hblkhd) if heap and heap.uordblks > 2**20 else None


def tcp_bytes_sent() -> int | None:
    """By the kernel's count, over this process's open connections, without headers and repeats. None if unknown."""
    if sys.platform != "linux":
        return None
    total = 0
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):  # It has been closed since, or is not TCP.
            if entry.readlink().name.startswith("socket:"):
                with socket.fromfd(int(entry.name), socket.AF_INET, socket.SOCK_STREAM) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SENT.size)
                if len(info) < _SENT.size:
                    return None
                sent, repeated = _SENT.unpack(info)
                total += sent - repeated
    return total

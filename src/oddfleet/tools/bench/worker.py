"""One contender on one rank, in a process of its own. It does as its rank orders, and answers with what it measured."""

import contextlib
import ctypes
import importlib
import json
import os
import socket
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from oddfleet import accelerator, torch_compat
from oddfleet.accelerator import allocator_bytes, peak_allocator_bytes, peak_bytes
from oddfleet.comm.address import own_address
from oddfleet.comm.connect import choose_device, connect
from oddfleet.launch.failure import from_exception
from oddfleet.recipes.tasks.load import find_preset
from oddfleet.state.memory import rank_memory
from oddfleet.tools.bench.baselines import Bench, OurRunner, Runner, StepCost, alone, ddp, fsdp2
from oddfleet.tools.bench.figures import Turn
from oddfleet.tools.bench.options import DDP, FSDP2, Alone, Contender, Ours, Pipelining, Setup, find_contender
from oddfleet.tools.bench.own_model import names_own_model
from oddfleet.tools.bench.pipeline_baseline import PipelineBaseline
from oddfleet.tools.bench.workload import InputsAndTargets, make_workload, step_flops


def join_world(name: str, rank: int, size: int, backend: str, timeout_seconds: float) -> None:
    """Start the default process group."""
    timeout = timedelta(seconds=timeout_seconds)
    store: dist.Store = dist.HashStore()
    if size > 1:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
        _choose_interface()
    backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
    dist.init_process_group(backends, store=dist.PrefixStore(name, store), rank=rank, world_size=size, timeout=timeout)


def barrier() -> None:
    longest(0)


def longest(seconds: float) -> float:
    """Of all ranks' times. On the CPU, whatever the devices."""
    times = torch.tensor([seconds], dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.item()


def _choose_interface() -> None:
    """The one that reaches the main rank. Gloo would take the host's name, which often means loopback."""
    address = own_address(os.environ["MASTER_ADDR"], one_host=False)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def enter(bench: Bench, contender: Contender) -> Runner:
    """From a contender to its runner."""
    match contender:
        case Ours():
            return OurRunner(bench, contender)
        case DDP():
            return ddp(bench, contender)
        case FSDP2():
            return fsdp2(bench, contender)
        case Pipelining():
            return PipelineBaseline(bench, contender)
        case _:
            return alone(bench)


# What the system says of this process: the memory that it holds, and the bytes that it has sent.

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
        self._device = device
        self._process = psutil.Process()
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


_TRACED_STEPS = 2


def preload(model: str) -> None:
    """Import before the fork what would else count as time to build the model, or to take the first step."""
    torch_compat.import_dynamo()
    modules = ["torch.distributed.tensor"]
    if not (find_preset(model) or names_own_model(model)):
        modules += ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
    for module in modules:
        with contextlib.suppress(ImportError):  # The rank says what to install.
            importlib.import_module(module)


def forked(model: str, descriptors: Sequence[int]) -> None:
    """Become a worker, in a fork server's child."""
    try:
        preload(model)
        obey(Connection(descriptors[0]))
    finally:
        os._exit(1)


def obey(connection: Connection) -> None:
    """An order is the name of a method of `Worker`, with its arguments. The rank ends the worker, always."""
    with contextlib.suppress(OSError):  # If memory does run out, Linux is to kill this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    worker = Worker()
    while True:
        order, arguments = json.loads(connection.recv_bytes())
        try:
            answer = {"value": getattr(worker, order)(**arguments)}
        except Exception as error:
            answer = {"failure": asdict(from_exception(error))}
        sys.stdout.flush()
        connection.send_bytes(json.dumps(answer).encode())


class Worker:
    def begin(self, setup: dict[str, Any], world: str, rank: int, size: int) -> None:
        self._setup = Setup(**setup)
        self._world = world
        self._rank = rank
        self._size = size
        self._workload = make_workload(self._setup)

    def survey(self) -> dict[str, Any]:
        """Asked of a worker, so that the rank itself takes no memory on a GPU."""
        self._join("gloo")
        with connect(self._setup.timeout_seconds) as group:
            found = {"device": str(group.device), "backend": group.backend, "free_bytes": rank_memory(group).free_bytes}
        return found | {"parameters": sum(each.numel() for each in self._workload.model(meta=True).parameters())}

    def count_flops(self, may_run: bool) -> tuple[float, float] | None:
        return step_flops(self._workload, may_run=may_run) if self._rank == 0 else None

    def enter(self, contender: str, backend: str, meta: bool, budgets: list[int] | None) -> dict[str, float]:
        chosen = find_contender(contender)
        device = choose_device()
        if budgets:
            accelerator.limit_memory(device, budgets[self._rank])
        if isinstance(chosen, Alone):
            self._rank = 0
            self._size = 1
            os.environ["WORLD_SIZE"] = "1"
        else:
            self._join(backend)
        self._over_tcp = backend == "gloo" and self._size > 1
        self._gauge = MemoryGauge(device)
        bench = self._bench = Bench(self._workload, device, self._rank, self._size, meta, budgets, self._gauge.note)
        barrier()
        start = time.perf_counter()
        self._runner = enter(bench, chosen)
        self._drain()
        seconds = time.perf_counter() - start
        bench.observer = None
        self._gauge.note("wrap")
        return {"build": bench.build_seconds, "wrap": seconds - bench.build_seconds}

    def warm_up(self, index: int, watched: bool) -> float:
        """One step, and its seconds. Memory is read during a `watched` one, which would slow a timed one."""
        batch = self._workload.batch(index)
        self._bench.observer = self._gauge.note if watched else None
        with self._gauge.sampling() if watched else contextlib.nullcontext():
            barrier()
            seconds, _ = self._step(batch)
        self._bench.observer = None
        return seconds

    def take_turn(self, first: int) -> Turn:
        batches = [self._workload.batch(first + index) for index in range(self._setup.steps)]
        before = tcp_bytes_sent() if self._over_tcp else None
        barrier()
        start = time.perf_counter()
        steps = [self._step(batch) for batch in batches]
        seconds = longest(time.perf_counter() - start)  # A barrier before the clock would add a long link's delay.
        after = tcp_bytes_sent() if self._over_tcp else None
        phases: Counter[str] = Counter()
        for _, cost in steps:
            phases.update(cost.phase_seconds)
        return Turn(
            seconds=seconds,
            step_seconds=[each for each, _ in steps],
            phase_seconds=phases,
            counted_bytes=sum(cost.bytes_sent for _, cost in steps),
            measured_bytes=None if before is None or after is None else after - before,
            skipped=sum(cost.skipped for _, cost in steps),
        )

    def report(self) -> dict[str, Any]:
        memory = {phase: reading._asdict() for phase, reading in self._gauge.readings().items()}
        return {"memory": memory, "notes": self._bench.notes}

    def trace(self, file: str | None) -> None:
        if file:
            self._runner.trace([self._workload.batch(index) for index in range(1 + _TRACED_STEPS)], Path(file))

    def _join(self, backend: str) -> None:
        # Twice, so that the rank's own deadline comes first.
        join_world(self._world, self._rank, self._size, backend, 2 * self._setup.timeout_seconds * self._setup.steps)

    def _step(self, batch: InputsAndTargets) -> tuple[float, StepCost]:
        start = time.perf_counter()
        cost = self._runner.step(batch)
        self._drain()
        return time.perf_counter() - start, cost

    def _drain(self) -> None:
        if self._bench.device.type != "cpu":  # Of all streams, unlike `accelerator.synchronize`.
            torch.get_device_module(self._bench.device).synchronize()

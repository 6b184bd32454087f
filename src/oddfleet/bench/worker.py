"""One contender on one rank, in a process of its own. It does as its rank orders, and answers with what it measured."""

import contextlib
import importlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from oddfleet import accelerator, torch_compat
from oddfleet.bench.contenders import Alone, find_contender
from oddfleet.bench.entrants.arena import Arena, Cost
from oddfleet.bench.entrants.choose import enter
from oddfleet.bench.figures import Turn
from oddfleet.bench.flops import step_flops
from oddfleet.bench.gauges import MemoryGauge, tcp_bytes_sent
from oddfleet.bench.setup import Setup
from oddfleet.bench.workload import Batch, make_workload
from oddfleet.bench.world import barrier, join_world
from oddfleet.comm.connect import connect
from oddfleet.comm.device import choose_device
from oddfleet.launch.failure import from_exception
from oddfleet.probe.memory import rank_memory
from oddfleet.zoo.tasks.load import find_preset

_TRACED_STEPS = 2


def preload(model: str) -> None:
    """Import before the fork what would else count as time to build the model, or to take the first step."""
    torch_compat.import_dynamo()
    modules = ["torch.distributed.tensor"]
    if not find_preset(model):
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
        self._setup, self._world, self._rank, self._size = Setup(**setup), world, rank, size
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
        chosen, device = find_contender(contender), choose_device()
        if budgets:
            accelerator.limit_memory(device, budgets[self._rank])
        if isinstance(chosen, Alone):
            self._rank, self._size, os.environ["WORLD_SIZE"] = 0, 1, "1"
        else:
            self._join(backend)
        self._over_tcp = backend == "gloo" and self._size > 1
        self._gauge = MemoryGauge(device)
        arena = self._arena = Arena(self._workload, device, self._rank, self._size, meta, budgets, self._gauge.note)
        barrier()
        start = time.perf_counter()
        self._entrant = enter(arena, chosen)
        self._drain()
        seconds, arena.observer = time.perf_counter() - start, None
        self._gauge.note("wrap")
        return {"build": arena.build_seconds, "wrap": seconds - arena.build_seconds}

    def warm_up(self, index: int, watched: bool) -> float:
        """One step, and its seconds. Memory is read during a `watched` one, which would slow a timed one."""
        batch = self._workload.batch(index)
        self._arena.observer = self._gauge.note if watched else None
        with self._gauge.sampling() if watched else contextlib.nullcontext():
            barrier()
            seconds, _ = self._step(batch)
        self._arena.observer = None
        return seconds

    def take_turn(self, first: int) -> Turn:
        batches = [self._workload.batch(first + index) for index in range(self._setup.steps)]
        before = tcp_bytes_sent() if self._over_tcp else None
        barrier()
        start = time.perf_counter()
        steps = [self._step(batch) for batch in batches]
        barrier()
        seconds = time.perf_counter() - start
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
        return {"memory": memory, "notes": self._arena.notes}

    def trace(self, file: str | None) -> None:
        if file:
            self._entrant.trace([self._workload.batch(index) for index in range(1 + _TRACED_STEPS)], Path(file))

    def _join(self, backend: str) -> None:
        # Twice, so that the rank's own deadline comes first.
        join_world(self._world, self._rank, self._size, backend, 2 * self._setup.timeout_seconds * self._setup.steps)

    def _step(self, batch: Batch) -> tuple[float, Cost]:
        start = time.perf_counter()
        cost = self._entrant.step(batch)
        self._drain()
        return time.perf_counter() - start, cost

    def _drain(self) -> None:
        if self._arena.device.type != "cpu":  # Of all streams, unlike `accelerator.synchronize`.
            torch.get_device_module(self._arena.device).synchronize()

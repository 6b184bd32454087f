"""Measuring a fleet, with no model."""

import itertools
import platform
import time
from dataclasses import asdict
from pathlib import Path

import torch

from oddfleet.comm.device import synchronize
from oddfleet.comm.group import Group
from oddfleet.probe.links import probe_collectives, probe_link
from oddfleet.probe.memory import rank_memory
from oddfleet.spec.fleet import Device, Fleet

_TIMED_SECONDS = 0.25  # Many slices of a scheduler, so that a shared core shows as a slow one.


def probe_fleet(group: Group) -> Fleet:
    """Every rank calls this, inside a call of the group."""
    group.exchange("the start of the probe")  # Ranks that share cores must be timed at the same moment.
    me = group.members[group.rank]
    memory_bytes = rank_memory(group).total_bytes
    mine = Device(group.rank, me.host, me.device, _name(group.device), memory_bytes, measure_flops(group.device))
    devices = tuple(Device(**fields) for fields in group.exchange("the devices", asdict(mine)))
    links = tuple(probe_link(group, *pair) for pair in itertools.permutations(range(group.size), 2))
    return Fleet(group.backend, devices, links, probe_collectives(group) if links else ())


def measure_flops(device: torch.device, timed_seconds: float = _TIMED_SECONDS) -> float:
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.full((size, size), 0.5, dtype=torch.float32, device=device)
    product = matrix @ matrix
    synchronize(device)
    start, products = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < timed_seconds:
        torch.mm(matrix, matrix, out=product)
        synchronize(device)
        products += 1
    return 2 * size**3 * products / seconds


def _name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    threads = torch.get_num_threads()
    return f"{model or platform.processor() or platform.machine()}, {threads} thread{'s' * (threads > 1)}"

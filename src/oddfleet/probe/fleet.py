"""Measuring a fleet, with no model."""

import itertools
import platform
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch

from oddfleet.comm.device import synchronize
from oddfleet.comm.group import Group
from oddfleet.probe.links import probe_collectives, probe_link
from oddfleet.probe.memory import rank_memory
from oddfleet.spec.fleet import Device, Fleet, Link

_TIMED_SECONDS = 0.25  # Many slices of a scheduler, so that a shared core shows as a slow one.
_ALL_PAIRS = 4


def probe_fleet(group: Group) -> Fleet:
    """Every rank calls this, inside a call of the group."""
    group.exchange("the start of the probe")  # Ranks that share cores must be timed at the same moment.
    me = group.members[group.rank]
    memory_bytes = rank_memory(group).total_bytes
    mine = Device(group.rank, me.host, me.device, device_name(group.device), memory_bytes, measure_flops(group.device))
    devices = tuple(Device(**fields) for fields in group.exchange("the devices", asdict(mine)))
    links = _links(group)
    return Fleet(group.backend, devices, links, probe_collectives(group) if links else ())


def _links(group: Group) -> tuple[Link, ...]:
    """In a large fleet, one pair of ranks stands for all that join the same two hosts."""
    hosts = [(member.host, getattr(member, "address", "")) for member in group.members]
    timed: dict[object, Link] = {}
    links = []
    for source, target in itertools.permutations(range(group.size), 2):
        kind = (source, target) if group.size <= _ALL_PAIRS else (hosts[source], hosts[target])
        if kind not in timed:
            timed[kind] = probe_link(group, source, target)
        links.append(replace(timed[kind], source=source, target=target))
    return tuple(links)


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


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    threads = torch.get_num_threads()
    return f"{model or platform.processor() or platform.machine()}, {threads} thread{'s' * (threads > 1)}"

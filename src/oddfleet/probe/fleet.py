"""Measuring a fleet, with no model."""

import functools
import itertools
import time
from dataclasses import asdict, replace

import torch

from oddfleet.accelerator import device_name, synchronize
from oddfleet.comm.group import Group
from oddfleet.probe.links import probe_collectives, probe_link
from oddfleet.probe.memory import rank_memory
from oddfleet.spec.fleet import Device, Fleet, Link
from oddfleet.timer import both_clocks

_TIMED_SECONDS = 0.25  # Many slices of a scheduler, so that a shared core shows as a slow one.
_LONG_PRODUCT_SECONDS = 0.02
_ALL_PAIRS = 4


def probe_fleet(group: Group) -> Fleet:
    """Every rank calls this, inside a call of the group."""
    group.exchange("the start of the probe")  # Ranks that share cores must be timed at the same moment.
    me = group.members[group.rank]
    memory_bytes = rank_memory(group).total_bytes
    mine = Device(
        group.rank, me.host, me.device, described_device(group.device), memory_bytes, measure_flops(group.device)
    )
    devices = tuple(Device(**fields) for fields in group.exchange("the devices", asdict(mine)))
    links = _links(group)
    return Fleet(group.backend, devices, links, probe_collectives(group) if links else ())


def _links(group: Group) -> tuple[Link, ...]:
    """In a large fleet, one pair of ranks stands for all that join the same two hosts."""
    hosts = [(member.host, member.address) for member in group.members]
    timed: dict[object, Link] = {}
    links = []
    for source, target in itertools.permutations(range(group.size), 2):
        kind = (source, target) if group.size <= _ALL_PAIRS else (hosts[source], hosts[target])
        if kind not in timed:
            timed[kind] = probe_link(group, source, target)
        links.append(replace(timed[kind], source=source, target=target))
    return tuple(links)


def measure_flops(device: torch.device, timed_seconds: float = _TIMED_SECONDS) -> float:
    size, largest = (512, 512) if device.type == "cpu" else (128, 4096)
    while True:  # A GPU shows its speed only on a large product, which would hold up a weak one for seconds.
        matrix = torch.full((size, size), 0.5, dtype=torch.float32, device=device)
        product = matrix @ matrix
        if (
            size == largest
            or both_clocks(functools.partial(torch.mm, matrix, matrix), device)[0] > _LONG_PRODUCT_SECONDS
        ):
            break
        size *= 2
    synchronize(device)
    start, products = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < timed_seconds:
        torch.mm(matrix, matrix, out=product)
        synchronize(device)
        products += 1
    return 2 * size**3 * products / seconds


def described_device(device: torch.device) -> str:
    threads = torch.get_num_threads()
    return device_name(device) + (f", {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else "")

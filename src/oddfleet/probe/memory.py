"""A device's memory, container limits included."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.spec.budget import read_memory

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the use, and the statistics and their key for cached files that can be dropped: cgroup v2, then v1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
]


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


def rank_memory(group: Group) -> Memory:
    """This rank's part of its device, which the ranks on that device share equally."""
    me = group.members[group.rank]
    sharers = sum((member.host, member.gpu_id) == (me.host, me.gpu_id) for member in group.members)
    total, free = _gpu_memory(group.device) if group.device.type == "cuda" else host_memory()
    return Memory(total // sharers, free // sharers)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def free_host_bytes(group: Group) -> int:
    """This rank's part of its host's free memory."""
    return host_memory().free_bytes // sum(member.host == group.members[group.rank].host for member in group.members)


def measure_budgets(group: Group, memory: object, parameters: Iterable[Tensor]) -> tuple[int, ...]:
    """The bytes that each rank may use: the user's `memory`, or what is free beside the parameters that are there."""
    if given := read_memory(memory, group.size):
        own = given[group.rank]
    else:
        present = sum(p.untyped_storage().nbytes() for p in parameters if p.device == group.device and not p.is_sparse)
        own = rank_memory(group).free_bytes + present
    return tuple(group.exchange("the memory budgets", own))


def host_memory(cgroup: Path = _CGROUP) -> Memory:
    host = psutil.virtual_memory()
    for limit_file, use_file, statistics_file, droppable_key in _CGROUP_FILES:
        try:
            limit, used = (int((cgroup / name).read_text()) for name in (limit_file, use_file))
            statistics = dict(line.split() for line in (cgroup / statistics_file).read_text().splitlines())
        except (OSError, ValueError):  # No such cgroup, or its limit is "max".
            continue
        free = limit - used + int(statistics.get(droppable_key, 0))
        return Memory(min(host.total, limit), max(0, min(host.available, free)))
    return Memory(host.total, host.available)


def _gpu_memory(device: torch.device) -> Memory:
    free, total = torch.cuda.mem_get_info(device)
    return Memory(total, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))

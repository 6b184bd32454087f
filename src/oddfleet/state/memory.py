"""A rank's part of its device's memory, and of its host's."""

from collections.abc import Iterable

import psutil
from torch import Tensor

from oddfleet.accelerator import device_memory
from oddfleet.comm.group import Group
from oddfleet.comm.process_group import COMMUNICATOR_BYTES
from oddfleet.config.fleet import nccl_islands
from oddfleet.config.settings import read_memory
from oddfleet.system.limits import Memory, host_memory

_MOST_SUBGROUPS = 3  # A rank's are the ranks at work, its replica, and its counterparts in the other replicas.
_MOST_FOR_A_COMMUNICATOR = 0.04  # Of a GPU.


def rank_memory(group: Group) -> Memory:
    """This rank's part of its device, which the ranks on that device share equally."""
    me = group.members[group.rank]
    sharers = sum((member.host, member.gpu_id) == (me.host, me.gpu_id) for member in group.members)
    total, free = device_memory(group.device)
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
        total, free = rank_memory(group)
        own = max(0, free - _communicators_to_come(group, total)) + present
    return tuple(group.exchange("the memory budgets", own))


def _communicators_to_come(group: Group, total_bytes: int) -> int:
    """The bytes that NCCL may yet take of this GPU, for groups of some ranks. That of all ranks is open already."""
    others = next(len(island) - 1 for island in nccl_islands(group.members) if group.rank in island)
    count = min(others, _MOST_SUBGROUPS) if group.size > 2 else 0
    return count * min(COMMUNICATOR_BYTES, int(_MOST_FOR_A_COMMUNICATOR * total_bytes))

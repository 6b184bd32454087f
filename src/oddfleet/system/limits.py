"""The memory and the cores that this process may really use.

SLURM, systemd and containers set limits through Linux's control groups. A limit on any group above the process's own
holds for it too, so each is read, and the tightest counts. Both versions of cgroups may be mounted at once.
"""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")
_UNREADABLE = (OSError, ValueError)  # The group has no such file, or its limit is "max".
# The limit, the use, and the key in memory.stat for cached files that can be dropped.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),  # Beyond this one, the kernel all but stops the process.
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_QUOTA_FILES = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


def host_memory(process: Path = _PROCESS) -> Memory:
    host = psutil.virtual_memory()
    total = host.total
    free = host.available
    for group in _groups(process, "memory"):
        for limit_file, use_file, droppable_key in _MEMORY_FILES:
            with contextlib.suppress(*_UNREADABLE):
                limit = int((group / limit_file).read_text())
                total = min(total, limit)
                used = int((group / use_file).read_text())
                free = min(free, limit - used + _statistics(group).get(droppable_key, 0))
    return Memory(total, max(0, min(free, total)))


def usable_cores() -> list[int]:
    """Those on which the process may be scheduled. A quota may keep it from using all at once."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count(process: Path = _PROCESS) -> int:
    """How many threads can compute at once."""
    count = len(usable_cores())
    for group in _groups(process, "cpu"):
        for files in _QUOTA_FILES:
            with contextlib.suppress(*_UNREADABLE):
                quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
                if quota > 0:
                    count = min(count, max(1, math.floor(quota / period)))
    return count


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group and of all above it, as far as they are mounted."""
    try:
        memberships = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
    except OSError:
        return
    own = {name: Path(path) for _, names, path in memberships for name in names.split(",")}  # Version 2's name is "".
    for _, _, _, root, mount_point, *_, kind, _, options in mounts:
        if kind == "cgroup2":
            path = own.get("")
        elif kind == "cgroup" and controller in options.split(","):
            path = own.get(controller)
        else:
            continue
        # A container may mount only its own group, under a root that its path then begins with.
        below = path.relative_to(root) if path and path.is_relative_to(root) else Path()
        for folder in (below, *below.parents):
            yield mount_point / folder


def _statistics(group: Path) -> dict[str, int]:
    with contextlib.suppress(*_UNREADABLE):
        return {key: int(value) for key, value in map(str.split, (group / "memory.stat").read_text().splitlines())}
    return {}


_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_WORTH_IT_BYTES = 1 << 20


def trim_heap(passed_bytes: float = _WORTH_IT_BYTES) -> None:
    """After so many bytes have come and gone. It costs page faults when the memory is used again."""
    if _TRIM and passed_bytes >= _WORTH_IT_BYTES:
        _TRIM(0)

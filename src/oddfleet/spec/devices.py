"""Devices by name, and which of a fleet's can talk over NCCL."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from oddfleet.spec.errors import Error

BACKENDS = ("gloo", "nccl")


class Member(NamedTuple):
    """What all ranks know of each."""

    host: str
    device: str
    name: str = ""
    """Of the processor or the GPU."""
    gpu_id: str = ""
    """Alike for ranks that share a GPU, and empty for a device in the host's memory."""
    capability: int = 0
    nccl: str = ""
    """The library and its version, if this rank may use one."""
    address: str = ""


def device_named(text: str, where: str) -> str:
    """`cpu`, `mps` or `cuda:N`, from what a user wrote there."""
    name = text.strip().lower()
    if name in ("cpu", "mps", "mps:0"):
        return name.removesuffix(":0")
    if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name):
        return f"cuda:{int(match[1] or 0)}"
    raise Error(f"{text!r} in {where} is not a device. Name cpu, mps or cuda:N for each rank, as in cuda:0,cuda:1,cpu.")


def nccl_islands(members: Sequence[Member]) -> tuple[tuple[int, ...], ...]:
    """The ranks, in sets that can share a communicator: with one version of NCCL, and no GPU twice."""
    islands: dict[object, list[int]] = {}
    taken: set[str] = set()
    for rank, member in enumerate(members):
        joins = member.nccl and member.gpu_id not in taken
        islands.setdefault(member.nccl if joins else rank, []).append(rank)
        taken.add(member.gpu_id)
    return tuple(map(tuple, islands.values()))


def backend_of(members: Sequence[Member]) -> str:
    return "nccl" if members[0].nccl and len(nccl_islands(members)) == 1 else "gloo"


def round_alike(members: Sequence[Member]) -> bool:
    """Whether all run the same kernels, and so get the same bits from the same numbers."""
    return len({(member.name, member.nccl) for member in members}) == 1

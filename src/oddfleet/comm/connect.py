"""Finding the other ranks: through the default process group, else torchrun's variables, else there are none."""

import functools
import json
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oddfleet.comm.address import own_address
from oddfleet.comm.device import choose_device
from oddfleet.comm.group import Group
from oddfleet.comm.lane import Lane
from oddfleet.comm.lines import Door, Lines, open_lines
from oddfleet.comm.mesh import Member, Mesh, Route
from oddfleet.comm.timeline import Timeline
from oddfleet.spec.errors import Error, PeerError

_LINE_SECONDS = 45
_stores: dict[str, dist.Store] = {}  # Kept for the life of the process, which may be the store's host.


def connect(timeout_seconds: float = 600, present: torch.device | None = None) -> Group:
    """A new group of all ranks, each of which must call this. `present` is the device that the model is on now."""
    device = choose_device(present)
    me = Member(socket.gethostname(), str(device), _identity(device), os.environ.get("ODDFLEET_BACKEND", ""))
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return Group(Mesh(0, [me], Lines({}), None, timeout_seconds), device, _backend([me]))

    store, rank = _store(timeout_seconds)
    # Ranks make their groups in the same order, so the n-th of each belong together.
    store = dist.PrefixStore(f"oddfleet/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store = dist.PrefixStore(str(store.add(f"groups/{rank}", 1)), store)

    def meet(topic: str, value: object) -> list[Any]:
        return _meet(dist.PrefixStore(topic, store), rank, size, value, timeout_seconds)

    members = [Member(*entry) for entry in meet("member", me)]
    backend = _backend(members)
    main_host = os.environ.get("MASTER_ADDR")
    address = own_address(main_host, one_host=not main_host and all(member.host == me.host for member in members))
    try:
        lines = open_lines(rank, address, lambda door: [Door(*entry) for entry in meet("door", door)], _LINE_SECONDS)
    except OSError as error:
        raise Error(
            f"Rank {rank} ({me.host}, {address}) could not connect: {error}. Ranks must reach each other on any TCP "
            "port. If a host has several interfaces, set GLOO_SOCKET_IFNAME to the one that reaches the others."
        ) from None

    members = [member._replace(address=own) for member, own in zip(members, meet("address", address), strict=True)]

    def open_lane(name: str, route: Route, timeline: Timeline) -> Lane:
        gpu, ranks = device if backend == "nccl" and not route.on_host else None, route.ranks
        record = functools.partial(timeline.transfer, name.rpartition("/")[0])
        return Lane(dist.PrefixStore(name, store), ranks.index(rank), len(ranks), address, gpu, timeout_seconds, record)

    return Group(Mesh(rank, members, lines, open_lane, timeout_seconds), device, backend)


def _store(timeout_seconds: float) -> tuple[dist.Store, int]:
    if dist.group.WORLD is not None:
        return dist.group.WORLD.get_group_store(), dist.get_rank()
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise Error(f"WORLD_SIZE is set, but not {', '.join(missing)}. Start with `oddfleet run` or torchrun.")
    where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    if where not in _stores:
        try:
            _stores[where] = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_seconds)))[0]
        except dist.DistError as error:
            raise Error(f"The ranks did not meet at {where}: {error} Check that every rank was started.") from None
    return _stores[where], int(os.environ["RANK"])


def _meet(store: dist.Store, rank: int, size: int, value: object, timeout_seconds: float) -> list[Any]:
    keys = [str(peer) for peer in range(size)]
    try:
        store.set(keys[rank], json.dumps(value))
        try:
            store.wait(keys, timedelta(seconds=timeout_seconds))
        except RuntimeError:
            if absent := [key for key in keys if not store.check([key])]:
                raise PeerError(
                    f"Rank {', '.join(absent)} did not join within {timeout_seconds:g} s. Create the trainer on "
                    "every rank, or raise `timeout`."
                ) from None
        return [json.loads(store.get(key)) for key in keys]
    except dist.DistError as error:
        raise PeerError(f"The host of the ranks' store, usually rank 0, went away while they met: {error}") from None


def _identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _backend(members: list[Member]) -> str:
    """NCCL where every rank has a GPU of its own, else Gloo."""
    gpus = {member.gpu_id for member in members} - {""}
    nccl_works = len(gpus) == len(members) and dist.is_nccl_available()
    asked = {member.backend for member in members} - {""}
    if len(asked) > 1 or not asked <= {"gloo", "nccl"}:
        raise Error(f"The ranks ask for the backend {' and '.join(sorted(asked))}. Give all gloo, or all nccl.")
    if "nccl" in asked and not nccl_works:
        raise Error("The backend nccl needs a CUDA device of its own on every rank. Use gloo.")
    return asked.pop() if asked else "nccl" if nccl_works else "gloo"

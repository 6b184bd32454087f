"""Finding the other ranks: through the default process group, else torchrun's variables, else there are none.

They meet at a store, compare their versions, choose their addresses, and open a line between each two. What goes wrong
on one rank is raised on all, with the hosts that it concerns.
"""

import functools
import os
import socket

import torch
import torch.distributed as dist

from oddfleet.comm.address import LOOPBACK, Way, address_among, interface_of, is_loopback, named_address, way_to
from oddfleet.comm.device import choose_device
from oddfleet.comm.group import Group
from oddfleet.comm.lane import Lane
from oddfleet.comm.lines import OPEN_PORTS, Door, Lines, NoLine, calling_order, open_lines
from oddfleet.comm.meeting import Meeting
from oddfleet.comm.mesh import Member, Mesh, Route
from oddfleet.comm.store import find_venue
from oddfleet.comm.timeline import Timeline
from oddfleet.comm.versions import Versions, mismatch, own_versions
from oddfleet.spec.errors import Error


def connect(timeout_seconds: float = 600, present: torch.device | None = None) -> Group:
    """A new group of all ranks, each of which must call this. `present` is the device that the model is on now."""
    device = choose_device(present)
    me = Member(socket.gethostname(), str(device), _identity(device), os.environ.get("ODDFLEET_BACKEND", ""))
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return Group(Mesh(0, [me], Lines({}), None, timeout_seconds), device, _backend([me]))

    venue = find_venue(size, timeout_seconds)
    meeting, rank = Meeting(venue, size), venue.rank
    members = _join(meeting, me, timeout_seconds)
    try:
        backend = _backend(members)
    except Error as error:
        meeting.refuse(str(error))
    address = _choose_address(meeting, venue.host)
    lines, doors = _open_lines(meeting, address)
    members = [member._replace(address=door.address) for member, door in zip(members, doors, strict=True)]
    if backend == "nccl" and (interface := interface_of(address)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")

    def open_lane(name: str, route: Route, timeline: Timeline) -> Lane:
        gpu, ranks = device if backend == "nccl" and not route.on_host else None, route.ranks
        record = functools.partial(timeline.transfer, name.rpartition("/")[0])
        store = dist.PrefixStore(name, meeting.store)
        return Lane(store, ranks.index(rank), len(ranks), address, gpu, timeout_seconds, record)

    return Group(Mesh(rank, members, lines, open_lane, timeout_seconds), device, backend)


def _join(meeting: Meeting, me: Member, timeout_seconds: float) -> list[Member]:
    """Every later version must understand this much of the first message: the host, and the two versions."""
    hellos = meeting.join({"host": me.host, **own_versions()._asdict(), "member": me}, timeout_seconds)
    for rank, hello in enumerate(hellos):
        if not isinstance(hello, dict):
            meeting.refuse(f"Rank {rank} ({hello[0]}) has an older oddfleet. Install the same one on every machine.")
    meeting.hosts = [hello["host"] for hello in hellos]
    versions = [Versions(hello["oddfleet"], hello["torch"], hello.get("may_mix_torch", False)) for hello in hellos]
    if problem := mismatch(versions, [meeting.name(rank) for rank in range(len(hellos))]):
        meeting.refuse(problem)
    return [Member(*hello["member"]) for hello in hellos]


def _choose_address(meeting: Meeting, store_host: str | None) -> str:
    """The interface that the user named, else the one that routes to the main rank."""
    main, own = store_host or meeting.hosts[0], meeting.hosts[meeting.rank]
    named, way, problem = None, None, ""
    try:
        if named := named_address():
            way = Way(named, not is_loopback(named))
        elif store_host is None and set(meeting.hosts) == {own}:
            way = Way(LOOPBACK, False)
        elif not (way := way_to(main) or way_to(own if meeting.rank else LOOPBACK)):
            problem = f"No route leads to {main}. Set GLOO_SOCKET_IFNAME to the interface that reaches the others."
    except Error as error:
        problem = str(error)
    reports = meeting.share("address", [way, problem])
    for rank, (_, theirs) in enumerate(reports):
        if theirs:
            meeting.refuse(f"On rank {meeting.name(rank)}: {theirs}")
    assert way is not None
    return named or address_among(way, [Way(*each) for each, _ in reports])


def _open_lines(meeting: Meeting, address: str) -> tuple[Lines, list[Door]]:
    doors: list[Door] = []

    def meet(door: Door) -> list[Door]:
        doors.extend(Door(*entry) for entry in meeting.share("door", door))
        return doors

    lines, failure = None, None
    try:
        lines = open_lines(meeting.rank, address, meet)
    except NoLine as error:
        failure = error.args
    except OSError as error:
        raise Error(f"Rank {meeting.name(meeting.rank)} can't listen at {address}: {error}.") from None
    reports = meeting.share("lines", failure)
    if failures := [reports[rank] for rank in calling_order(doors) if reports[rank]]:
        if lines:
            lines.close()
        # A caller knows why it failed, and a listener only that nobody came.
        caller, listener, reason = min(failures, key=lambda each: not each[2])
        meeting.refuse(
            f"Rank {meeting.name(caller)} at {doors[caller].address} can't reach rank {meeting.name(listener)} at "
            f"{doors[listener].address}, port {doors[listener].port}: {reason or 'no call arrived'}. {OPEN_PORTS}"
        )
    assert lines is not None
    return lines, doors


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

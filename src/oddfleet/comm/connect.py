"""Finding the other ranks: through the default process group, else torchrun's variables, else there are none.

They meet at a store, compare their versions, choose their addresses, and open a line between each two. What goes wrong
on one rank is raised on all, with the hosts that it concerns.
"""

import os
import socket
import sys
import warnings

import torch
import torch.distributed as dist

from oddfleet import accelerator
from oddfleet.comm.address import LOOPBACK, Way, address_among, interface_of, is_loopback, named_address, way_to
from oddfleet.comm.device import choose_device, limit_threads
from oddfleet.comm.group import Group
from oddfleet.comm.lanes import Lanes
from oddfleet.comm.lines import OPEN_PORTS, Door, Lines, NoLine, calling_order, open_lines
from oddfleet.comm.meeting import Meeting
from oddfleet.comm.mesh import Mesh, lone_mesh
from oddfleet.comm.store import find_venue
from oddfleet.comm.versions import Versions, mismatch, own_versions
from oddfleet.spec.devices import BACKENDS, Member, backend_of
from oddfleet.spec.errors import Error

_SYSTEMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}


def connect(timeout_seconds: float = 600, present: torch.device | None = None) -> Group:
    """A new group of all ranks, each of which must call this. `present` is the device that the model is on now."""
    limit_threads()
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    asked, problem = os.environ.get("ODDFLEET_BACKEND", ""), ""
    try:
        device = choose_device(present)
    except Error as error:
        if size == 1:
            raise
        device, problem = accelerator.CPU, str(error)  # The others are to hear of it, and not wait in vain.
    me = _describe(device)
    if size == 1:
        return Group(lone_mesh(_with_backend([me], {asked})[0], device, timeout_seconds))

    venue = find_venue(size, timeout_seconds)
    meeting, rank = Meeting(venue, size), venue.rank
    members = _join(meeting, me, asked, problem, timeout_seconds)
    address = _choose_address(meeting, venue.host)
    lines, doors = _open_lines(meeting, address)
    members = [member._replace(address=door.address) for member, door in zip(members, doors, strict=True)]
    if members[rank].nccl and (interface := interface_of(address)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    lanes = Lanes(meeting.store, rank, members, device, timeout_seconds)
    return Group(Mesh(rank, members, device, lines, lanes, timeout_seconds))


def _describe(device: torch.device) -> Member:
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    return Member(
        host=socket.gethostname(),
        device="mps" if device.type == "mps" else str(device),
        name=accelerator.device_name(device),
        gpu_id=accelerator.gpu_identity(device),
        capability=accelerator.capability(device),
        nccl=accelerator.collective_library() if has_nccl else "",
    )


def _join(meeting: Meeting, me: Member, backend: str, problem: str, timeout_seconds: float) -> list[Member]:
    """Every later version must understand this much of the first message: the host, and the two versions."""
    mine = {"host": me.host, **own_versions()._asdict()}
    mine |= {"member": me, "system": sys.platform, "backend": backend, "problem": problem}
    hellos = meeting.join(mine, timeout_seconds)
    meeting.hosts = [hello["host"] for hello in hellos]
    names = [meeting.name(rank) for rank in range(len(hellos))]
    versions = [Versions(hello["oddfleet"], hello["torch"], hello["may_mix_torch"]) for hello in hellos]
    try:
        if difference := mismatch(versions, names):
            raise Error(difference)
        for name, hello in zip(names, hellos, strict=True):
            if hello["problem"]:
                raise Error(f"Rank {name} has no device. {hello['problem']}")
        _check_systems([hello["system"] for hello in hellos], names)
        members = _with_backend([Member(*hello["member"]) for hello in hellos], {hello["backend"] for hello in hellos})
    except Error as error:
        meeting.refuse(str(error))
    libraries = {member.nccl: name for name, member in reversed([*zip(names, members, strict=True)]) if member.nccl}
    if len(libraries) > 1 and meeting.rank == 0:
        listed = ", and ".join(f"rank {name} has {library}" for library, name in reversed(libraries.items()))
        warnings.warn(
            f"The GPUs talk over Gloo, through the hosts' memory, since {listed}. On Ethernet that costs little. For "
            "NCCL, install the same build of torch on every machine.",
            stacklevel=4,
        )
    return members


def _check_systems(systems: list[str], names: list[str]) -> None:
    """torch builds Gloo with one transport on Linux and with another elsewhere, and the two can't talk."""
    for name, system in zip(names, systems, strict=True):
        if (system == "linux") != (systems[0] == "linux"):
            raise Error(
                f"Rank {name} runs {_SYSTEMS.get(system, system)}, and rank {names[0]} runs "
                f"{_SYSTEMS.get(systems[0], systems[0])}. PyTorch's Gloo can't send tensors between Linux and another "
                "system. Leave one of them out, or give it Linux: WSL on Windows, a virtual machine on a Mac."
            )


def _with_backend(members: list[Member], asked: set[str]) -> list[Member]:
    """Unless one is `asked` for, each group's backend follows from its members."""
    asked = asked - {""}
    if len(asked) > 1 or not asked <= set(BACKENDS):
        raise Error(f"The ranks ask for the backend {' and '.join(sorted(asked))}. Give all gloo, or all nccl.")
    if "nccl" in asked and backend_of(members) != "nccl":
        raise Error("The backend nccl needs a CUDA device of its own on every rank, and one version of NCCL. Use gloo.")
    return [member._replace(nccl="") for member in members] if "gloo" in asked else members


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

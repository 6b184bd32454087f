"""Finding the other ranks: through the default process group, else torchrun's variables, else there are none.

They meet at a store, compare their versions, choose their addresses, and open a connection between each two. What goes
wrong on one rank is raised on all, with the hosts that it concerns.
"""

import math
import os
import socket
import sys
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from oddfleet import accelerator
from oddfleet.comm.address import LOOPBACK, NetworkPath, address_among, interface_of, is_loopback, named_address, way_to
from oddfleet.comm.communicator import Communicator, lone_communicator
from oddfleet.comm.connections import OPEN_PORTS, Connections, Endpoint, NoConnection, calling_order, open_connections
from oddfleet.comm.group import Group
from oddfleet.comm.process_group import ProcessGroups
from oddfleet.comm.rendezvous import Rendezvous, find_venue
from oddfleet.config import version
from oddfleet.config.errors import Error
from oddfleet.config.fleet import (
    BACKENDS,
    SITE_VARIABLE,
    YARDSTICK_BYTES,
    Member,
    Sites,
    backend_of,
    device_named,
    length_of,
    sites_by_label,
    sites_by_length,
)
from oddfleet.system.limits import core_count


def choose_device(present: torch.device | None = None) -> torch.device:
    """The launcher's choice, else the accelerator that the model is on (`present`), else this rank's GPU or the CPU."""
    if named := os.environ.get("ODDFLEET_DEVICE"):
        name = device_named(named, "ODDFLEET_DEVICE")
    elif present is not None and present.type in ("cuda", "mps") and not _is_merely_the_first_gpu(present):
        name = device_named(str(present), "the model's place")
    elif _local_rank() < torch.cuda.device_count():
        name = f"cuda:{_local_rank()}"
    else:
        name = "cpu"
    return accelerator.use(name)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def own_rank() -> int:
    """Before any group is open."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def limit_threads() -> None:
    """torch counts the machine's cores, whatever the quota, and threads beyond a quota stall each other."""
    if "OMP_NUM_THREADS" not in os.environ and core_count() < torch.get_num_threads():
        torch.set_num_threads(core_count())


def _is_merely_the_first_gpu(device: torch.device) -> bool:
    """`model.to("cuda")` puts the model of every rank there."""
    return device == torch.device("cuda", 0) and 0 < _local_rank() < torch.cuda.device_count()


def _local_rank() -> int:
    if "LOCAL_RANK" not in os.environ and torch.distributed.is_initialized():
        return torch.distributed.get_rank() % max(torch.cuda.device_count(), 1)
    return int(os.environ.get("LOCAL_RANK", 0))


# Which differences between the ranks' software are errors.
#
# oddfleet's messages may change with any version. Torch's collectives, operators and optimizers may change with a minor
# one. Its patch releases, and its builds for CPU, CUDA and other systems, work together.

_MIXED = "ODDFLEET_MIXED_TORCH"


class Versions(NamedTuple):
    oddfleet: str
    torch: str
    may_mix_torch: bool = False


def own_versions() -> Versions:
    return Versions(version.__version__, str(torch.__version__), os.environ.get(_MIXED) == "1")


def mismatch(versions: Sequence[Versions], names: Sequence[str]) -> str | None:
    """What is wrong and what to do, if anything is."""
    main = versions[0]
    for name, other in zip(names, versions, strict=True):
        if other.oddfleet != main.oddfleet:
            return (
                f"Rank {name} has oddfleet {other.oddfleet}, and rank {names[0]} has {main.oddfleet}. Install the same "
                "version on every machine."
            )
        if other.torch.split(".")[:2] != main.torch.split(".")[:2] and not any(v.may_mix_torch for v in versions):
            return (
                f"Rank {name} has torch {other.torch}, and rank {names[0]} has {main.torch}. Install the same minor "
                f"version on every machine; CPU and CUDA builds may mix. To try as they are, set {_MIXED}=1."
            )
    return None


_SYSTEMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}


def connect(timeout_seconds: float = 600, present: torch.device | None = None) -> Group:
    """A new group of all ranks, each of which must call this. `present` is the device that the model is on now."""
    limit_threads()
    size = world_size()
    asked = os.environ.get("ODDFLEET_BACKEND", "")
    problem = ""
    try:
        device = choose_device(present)
    except Error as error:
        if size == 1:
            raise
        device, problem = accelerator.CPU, str(error)  # The others are to hear of it, and not wait in vain.
    me = _describe(device)
    if size == 1:
        return Group(lone_communicator(_with_backend([me], {asked})[0], device, timeout_seconds))

    venue = find_venue(size, timeout_seconds)
    rendezvous = Rendezvous(venue, size)
    rank = venue.rank
    members = _join(rendezvous, me, asked, problem, timeout_seconds)
    address = _choose_address(rendezvous, venue.host)
    connections, endpoints = _open_connections(rendezvous, address)
    members = [member._replace(address=endpoint.address) for member, endpoint in zip(members, endpoints, strict=True)]
    if members[rank].nccl and (interface := interface_of(address)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    process_groups = ProcessGroups(rendezvous.store, rank, members, device, timeout_seconds)
    return Group(Communicator(rank, members, device, connections, process_groups, timeout_seconds))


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


def _join(rendezvous: Rendezvous, me: Member, backend: str, problem: str, timeout_seconds: float) -> list[Member]:
    """Every later version must understand this much of the first message: the host, and the two versions."""
    mine = {"host": me.host, **own_versions()._asdict()}
    mine |= {"member": me, "system": sys.platform, "backend": backend, "problem": problem}
    hellos = rendezvous.join(mine, timeout_seconds)
    rendezvous.hosts = [hello["host"] for hello in hellos]
    names = [rendezvous.name(rank) for rank in range(len(hellos))]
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
        rendezvous.refuse(str(error))
    libraries = {member.nccl: name for name, member in reversed([*zip(names, members, strict=True)]) if member.nccl}
    if len(libraries) > 1 and rendezvous.rank == 0:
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


def _choose_address(rendezvous: Rendezvous, store_host: str | None) -> str:
    """The interface that the user named, else the one that routes to the main rank."""
    main = store_host or rendezvous.hosts[0]
    own = rendezvous.hosts[rendezvous.rank]
    named = None
    way = None
    problem = ""
    try:
        named = named_address()
        if named:
            way = NetworkPath(named, not is_loopback(named))
        elif store_host is None and set(rendezvous.hosts) == {own}:
            way = NetworkPath(LOOPBACK, False)
        elif not (way := way_to(main) or way_to(own if rendezvous.rank else LOOPBACK)):
            problem = f"No route leads to {main}. Set GLOO_SOCKET_IFNAME to the interface that reaches the others."
    except Error as error:
        problem = str(error)
    reports = rendezvous.share("address", [way, problem])
    for rank, (_, theirs) in enumerate(reports):
        if theirs:
            rendezvous.refuse(f"On rank {rendezvous.name(rank)}: {theirs}")
    assert way is not None
    return named or address_among(way, [NetworkPath(*each) for each, _ in reports])


def _open_connections(rendezvous: Rendezvous, address: str) -> tuple[Connections, list[Endpoint]]:
    endpoints: list[Endpoint] = []

    def meet(endpoint: Endpoint) -> list[Endpoint]:
        endpoints.extend(Endpoint(*entry) for entry in rendezvous.share("endpoint", endpoint))
        return endpoints

    connections = None
    failure = None
    try:
        connections = open_connections(rendezvous.rank, address, meet)
    except NoConnection as error:
        failure = error.args
    except OSError as error:
        raise Error(f"Rank {rendezvous.name(rendezvous.rank)} can't listen at {address}: {error}.") from None
    reports = rendezvous.share("lines", failure)
    if failures := [reports[rank] for rank in calling_order(endpoints) if reports[rank]]:
        if connections:
            connections.close()
        # A caller knows why it failed, and a listener only that nobody came.
        caller, listener, reason = min(failures, key=lambda each: not each[2])
        rendezvous.refuse(
            f"Rank {rendezvous.name(caller)} at {endpoints[caller].address} can't reach rank "
            f"{rendezvous.name(listener)} at {endpoints[listener].address}, port {endpoints[listener].port}: "
            f"{reason or 'no call arrived'}. {OPEN_PORTS}"
        )
    assert connections is not None
    return connections, endpoints


_MOST_TIMINGS, _TIMING_SECONDS = 8, 0.25
_FAR_SECONDS = 0.01  # One way. A busy core alone can hold a message up for a few milliseconds.
_LEAST_PROBE_BYTES = 250_000  # Less fits in a link's burst.


def find_sites(group: Group, model_bytes: int, *, repeatable: bool) -> None:
    """Set `group.sites` and `group.far`, before any sync or subgroup is made.

    Sites set the order of a sum, and so its rounding. In a `repeatable` run nothing measured may shape them.
    """
    names = group.exchange("the names of the sites", os.environ.get(SITE_VARIABLE, ""))
    if any(names):
        if not all(names):
            raise Error(
                f"{SITE_VARIABLE} is set on rank {group.name(names.index(max(names)))} and not on rank "
                f"{group.name(names.index(''))}. Name the site of every rank, or of none."
            )
        group.sites = sites_by_label(names)
        group.far = len(group.sites) > 1
        return
    hosts = sites_by_label([(member.host, member.address) for member in group.members])
    sites, far = (hosts, False) if repeatable or len(hosts) == 1 else _measure(group, hosts, model_bytes)
    if far or sites != hosts or group.backend != "nccl":  # NCCL sums inside a host by itself.
        group.sites = sites
        group.far = far


def _measure(group: Group, hosts: Sites, model_bytes: int) -> tuple[Sites, bool]:
    """The first ranks of all hosts meet in pairs, many at once. None sends more than the model's size in all."""
    firsts = [host[0] for host in hosts]
    probe_bytes = min(YARDSTICK_BYTES, model_bytes // (len(hosts) - 1)) if len(hosts) > 2 else 0
    mine = []
    if group.rank in firsts:
        for turn in range(len(firsts)):
            peer = firsts[(turn - firsts.index(group.rank)) % len(firsts)]
            if peer != group.rank:
                mine.append((peer, *_time_link(group, peer, probe_bytes)))
    links = [(rank, *link) for rank, found in enumerate(group.exchange("the links", mine)) for link in found]
    lengths = {(host[0], rank): 0.0 for host in hosts for rank in host[1:]}
    lengths |= {(rank, peer): length for rank, peer, _, length in links}
    sites = sites_by_length(group.size, lengths) if len(hosts) > 2 else hosts
    return sites, len(sites) > 1 and max(latency for _, _, latency, _ in links) >= _FAR_SECONDS


def _time_link(group: Group, peer: int, probe_bytes: int) -> tuple[float, float]:
    """Its latency and its length."""

    def there_and_back(size_bytes: int) -> float:
        start = time.perf_counter()
        group.exchange_with(peer, "a timed message", body=bytes(size_bytes))
        group.exchange_with(peer, "its answer")
        return time.perf_counter() - start

    def least_seconds(size_bytes: int) -> float:
        """A busy host holds some messages up. Both ends go by one figure, so that they send the same messages."""
        taken: list[float] = []
        while len(taken) < _MOST_TIMINGS and sum(taken) < _TIMING_SECONDS:
            taken.append(min(group.exchange_with(peer, "its time", there_and_back(size_bytes))))
        return min(taken)

    group.exchange_with(peer, "the timing of a link")
    latency = least_seconds(0) / 2
    rate = math.inf
    if probe_bytes >= _LEAST_PROBE_BYTES and latency < _FAR_SECONDS:  # Further away, it would time TCP's slow start.
        rate = probe_bytes / max(least_seconds(probe_bytes) - 2 * latency, latency)
    return latency, length_of(latency, rate)

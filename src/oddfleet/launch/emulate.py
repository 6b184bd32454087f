"""Runs a command as the ranks of an unequal fleet, on one Linux machine.

Each rank is pinned to a core. A slow one shares its core with a busy loop, and their nice values set the split. Or
it is paced: it sleeps for the rest of the time, which leaves the core to other ranks.
"""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from oddfleet.config.errors import Error
from oddfleet.config.fleet import SITE_VARIABLE
from oddfleet.config.local_syncs import Edge
from oddfleet.launch.bootstrap import python_command
from oddfleet.launch.endpoint import LoopbackStore
from oddfleet.launch.local import LaunchOutcome, Rank, rank_variables, supervise
from oddfleet.launch.reaper import Reaper, start_reaper
from oddfleet.system.limits import usable_cores

# How emulated hosts are joined: which share a site, what a site may send, and each link's delay and rate.

_MIN_MBIT, _MAX_MBIT = 0.01, 1e6
_MAX_DELAY_MS = 2000
_MAX_LINKED_SITES = 16  # Each two have a link of their own, and each delay is a process.


class Wire(NamedTuple):
    """The link between two sites, alike in both directions."""

    mbit: float | None = None
    delay_ms: float = 0


@dataclass(frozen=True)
class Wiring:
    sites: tuple[int, ...]
    """How many consecutive ranks each has. Inside one, links are free."""
    mbit: float | None = None
    """What a site may send to all others together."""
    wires: Mapping[Edge, Wire] = field(default_factory=dict)
    """Between each two sites. With none, all sites are on one switch."""

    def site_of_each_rank(self) -> list[int]:
        return [site for site, size in enumerate(self.sites) for _ in range(size)]


def read_sites(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[1-9]\d{0,2}\s*(,\s*[1-9]\d{0,2}\s*)+", text):
        raise Error(f"--sites takes the number of ranks in each of two or more sites, as in 2,2, not {text!r}.")
    return tuple(map(int, text.split(",")))


def read_wiring(
    ranks: int,
    sites: Sequence[int] | None = None,
    mbit: float | None = None,
    delay_ms: float | None = None,
    links: Sequence[str] = (),
) -> Wiring | None:
    """From the flags of the same names. None if they ask for no network."""
    if sites is None and mbit is None and delay_ms is None and not links:
        return None
    if sites is not None and sum(sites) != ranks:
        raise Error(f"--sites has {sum(sites)} ranks and --speeds has {ranks}. Give one speed for each rank.")
    sites = tuple(sites or [1] * ranks)
    _check_mbit("--mbit", mbit)
    _check_delay("--delay", delay_ms or 0)
    if not delay_ms and not links:
        return Wiring(sites, mbit)
    if len(sites) > _MAX_LINKED_SITES:
        raise Error(f"--delay and --link join {_MAX_LINKED_SITES} sites at most. Group the ranks with --sites.")
    usual = Wire(None, delay_ms or 0)
    given = dict[Edge, Wire]()
    for text in links:
        pair, wire = _read_link(text, len(sites), usual)
        if pair in given:
            raise Error(
                f"--link names {pair[0]}-{pair[1]} twice. Give all its settings in one, as in 0-1:mbit=10,delay=80."
            )
        if mbit and wire.mbit and wire.mbit > mbit:
            raise Error(
                f"--link {text} is faster than --mbit {mbit:g}, which limits all that a site sends. Put the two in "
                "one site with --sites, or omit --mbit and give each link its rate."
            )
        given[pair] = wire
    return Wiring(sites, mbit, dict.fromkeys(itertools.combinations(range(len(sites)), 2), usual) | given)


def _read_link(text: str, sites: int, wire: Wire) -> tuple[Edge, Wire]:
    found = re.fullmatch(r"\s*(\d{1,9})-(\d{1,9})\s*:(.+)", text)
    if not found:
        raise Error(f"--link takes two sites and their settings, as in 0-1:mbit=10,delay=80, not {text!r}.")
    low, high = sorted((int(found[1]), int(found[2])))
    if low == high or high >= sites:
        raise Error(
            f"--link {text} names no pair of the {sites} sites, which count from 0. Without --sites, each rank is one."
        )
    for item in found[3].split(","):
        key, _, value = (part.strip() for part in item.partition("="))
        try:
            wire = wire._replace(**{{"mbit": "mbit", "delay": "delay_ms"}[key]: float(value)})
        except (KeyError, ValueError):
            raise Error(
                f"--link {text} has {item!r}. Write mbit=N in Mbit/s, or delay=N in ms, with no unit."
            ) from None
    _check_mbit(f"mbit in --link {text}", wire.mbit)
    _check_delay(f"delay in --link {text}", wire.delay_ms)
    return (low, high), wire


def _check_mbit(name: str, mbit: float | None) -> None:
    if mbit is not None and not _MIN_MBIT <= mbit <= _MAX_MBIT:
        raise Error(f"{name} must be between {_MIN_MBIT} and {_MAX_MBIT:.0f}, not {mbit:g}. Omit it for free links.")


def _check_delay(name: str, delay_ms: float) -> None:
    if not (delay_ms == 0 or 1 <= delay_ms <= _MAX_DELAY_MS):
        raise Error(f"{name} is in milliseconds one way, 0 or from 1 to {_MAX_DELAY_MS}, not {delay_ms:g}.")


# Emulated hosts: a network namespace for each rank, joined by bridges, token buckets and VDE's delay lines.
#
#     host ─┐              uplink                    wire
#           ├─ site bridge ────── border bridge ──────────── each other site's border bridge
#     host ─┘              --mbit                --delay, --link
#
# A site of one host needs no bridge of its own, and without wires all sites share one border bridge. The bridges have a
# namespace of their own, so the machine's real network is neither changed nor reachable.

MAX_HOSTS = 254
_SUBNET = "10.77.0"
_INTERFACE = "eth0"
_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "wirefilter": "vde2"}
_ATTACH_SECONDS = 20


@dataclass(frozen=True)
class EmulatedNetwork:
    hosts: Sequence[str]
    uplinks: Sequence[tuple[str, str]]
    """Each site's, as a namespace and an interface."""

    def on_host(self, rank: int, command: Sequence[str]) -> list[str]:
        return [_tool("ip"), "netns", "exec", self.hosts[rank], *command]

    def variables(self) -> dict[str, str]:
        """Rank 0 hosts the store, since the launcher is outside this network."""
        return {
            "MASTER_ADDR": f"{_SUBNET}.1",
            "MASTER_PORT": "29500",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            "GLOO_SOCKET_IFNAME": _INTERFACE,
        }

    def wire_bytes(self) -> list[int]:
        """What each host has sent so far, headers included."""
        return [_sent_bytes(host, _INTERFACE) for host in self.hosts]

    def site_bytes(self) -> list[int]:
        """What each site has sent to the others."""
        return [_sent_bytes(*uplink) for uplink in self.uplinks]


def build_network(size: int, mbit: float, reaper: Reaper) -> EmulatedNetwork:
    """`size` hosts that each send `mbit` Mbit/s at most. The reaper removes them."""
    return build_sites(Wiring((1,) * size, mbit), reaper)


def build_sites(wiring: Wiring, reaper: Reaper) -> EmulatedNetwork:
    """A host for each rank. The reaper removes them."""
    if os.geteuid() != 0:
        raise Error(
            "Emulating links needs root, to make network namespaces. Use sudo, or give only --speeds to emulate those."
        )
    hub = reaper.folder.name
    site_of = wiring.site_of_each_rank()
    hosts = [f"{hub}-{rank}" for rank in range(len(site_of))]
    for name in (hub, *hosts):
        reaper.run_afterwards([_tool("ip"), "netns", "del", name])
        _run(f"ip netns add {name}")
    borders = [f"border{site if wiring.wires else 0}" for site in range(len(wiring.sites))]
    for border in dict.fromkeys(borders):
        _run(f"ip -n {hub} link add {border} up type bridge")

    uplinks = []
    for site, size in enumerate(wiring.sites):
        if size > 1:
            _run(f"ip -n {hub} link add site{site} up type bridge")
            _run(f"ip -n {hub} link add up{site} type veth peer name down{site}")
            _run(f"ip -n {hub} link set up{site} master site{site} up")
            _run(f"ip -n {hub} link set down{site} master {borders[site]} up")
        uplinks.append((hub, f"up{site}") if size > 1 else (hosts[site_of.index(site)], _INTERFACE))
    for rank, (host, site) in enumerate(zip(hosts, site_of, strict=True)):
        bridge = f"site{site}" if wiring.sites[site] > 1 else borders[site]
        _run(f"ip link add {_INTERFACE} netns {host} type veth peer name port{rank} netns {hub}")
        _run(f"ip -n {hub} link set port{rank} master {bridge} up")
        _run(f"ip -n {host} addr add {_SUBNET}.{rank + 1}/24 dev {_INTERFACE}")
        _run(f"ip -n {host} link set {_INTERFACE} up")
        _run(f"ip -n {host} link set lo up")
    for uplink in uplinks:
        _limit(*uplink, wiring.mbit)
    for (a, b), wire in wiring.wires.items():
        _lay(wire, {f"wire{a}-{b}": borders[a], f"wire{b}-{a}": borders[b]}, hub, reaper)
    return EmulatedNetwork(hosts, uplinks)


def _lay(wire: Wire, bridges: dict[str, str], hub: str, reaper: Reaper) -> None:
    """`bridges` has the wire's two ends, and where each is plugged in."""
    if not wire.delay_ms:
        _run("ip -n {} link add {} type veth peer name {}".format(hub, *bridges))
    for end, bridge in bridges.items():
        if wire.delay_ms:
            _run(f"ip -n {hub} tuntap add {end} mode tap")
        _run(f"ip -n {hub} link set {end} txqueuelen 10000 master {bridge} up")
        # A bridge passes nothing between isolated ports, so the wires form no loop.
        _run(f"ip -n {hub} link set {end} type bridge_slave isolated on")
        _limit(hub, end, wire.mbit)
    if wire.delay_ms:
        _delay(list(bridges), wire.delay_ms, hub, reaper)


def _delay(taps: Sequence[str], delay_ms: float, hub: str, reaper: Reaper) -> None:
    """Join two taps by a wirefilter, and wait until it has both."""
    for tap in taps:  # It takes no address with a colon, but reads one from a file.
        (reaper.folder / tap).write_text(f"tap://{tap}\n")
    os.mkfifo(reaper.folder / f"{taps[0]}.console")  # It ends when its input does.
    script = 'cd "$1" && exec "$2" -v "./$3:./$4" -d "$5" <> "$3.console" 2>&1'
    arguments = [str(reaper.folder), _tool("wirefilter"), *taps, f"{delay_ms:g}"]
    command = [_tool("ip"), "netns", "exec", hub, "sh", "-c", script, "sh", *arguments]
    process = reaper.start(command, stdout=subprocess.DEVNULL)
    with contextlib.suppress(OSError):  # Or the ranks' computing would add to the delay.
        os.setpriority(os.PRIO_PROCESS, process.pid, -10)
    deadline = time.monotonic() + _ATTACH_SECONDS
    while not all(_link(hub, tap)["operstate"] == "UP" for tap in taps):
        if process.poll() is not None or time.monotonic() > deadline:
            raise Error("Can't emulate a delay: wirefilter did not attach to its taps. It needs libvdeplug 4 or later.")
        time.sleep(0.02)


def _limit(namespace: str, interface: str, mbit: float | None) -> None:
    if mbit is not None:
        _run(f"tc -n {namespace} qdisc add dev {interface} root tbf rate {mbit * 1e6:.0f}bit burst 128kb latency 200ms")


def _link(namespace: str, interface: str) -> Any:
    return json.loads(_run(f"ip -n {namespace} -s -j link show {interface}"))[0]


def _sent_bytes(namespace: str, interface: str) -> int:
    return int(_link(namespace, interface)["stats64"]["tx"]["bytes"])


def _tool(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if path is None:
        raise Error(f"Emulating these links needs the `{name}` command. Install {_PACKAGES[name]}.")
    return path


def _run(line: str) -> str:
    name, *arguments = line.split()
    result = subprocess.run([_tool(name), *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(
            f'Can\'t emulate the links: `{line}` failed with "{result.stderr.strip()}". A container needs '
            "CAP_NET_ADMIN and CAP_SYS_ADMIN for this, the kernel needs veth, bridge and sch_tbf, and a delay needs "
            "/dev/net/tun."
        )
    return result.stdout


_WEIGHT_PER_NICE = 1.25  # Linux gives a process this much more of a contended core for each step of nice less.
_MAX_NICE = 19
_LEAST_PACE = 0.01
MOST_PACED_LOAD = 0.8  # Of a core. Beyond that, ranks that wake at once wait for each other.
_BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10000))"


@dataclass(frozen=True)
class Seat:
    """A rank's core, and what is added to its nice value and to its busy loop's, if it has one."""

    core: int
    nice: int = 0
    loop_nice: int | None = None
    pace: float | None = None
    """The part of the time in which a paced rank may compute."""

    @property
    def speed(self) -> float:
        """The part of the core that the rank gets."""
        return (
            (self.pace or 1.0) if self.loop_nice is None else 1 / (1 + _WEIGHT_PER_NICE ** (self.nice - self.loop_nice))
        )


@dataclass(frozen=True)
class Emulation:
    outcome: LaunchOutcome
    wire_bytes: list[int] | None
    """What each rank sent, if the links were shaped."""
    site_bytes: list[int] | None
    """What each site sent to the others."""


def seat_ranks(speeds: Sequence[float], *, paced: bool = False) -> list[Seat]:
    """The seats that come nearest to `speeds`, which count relative to the fastest, or if `paced` to a whole core."""
    if sys.platform != "linux":
        raise Error("oddfleet emulate needs Linux's scheduler and namespaces. For equal ranks, use oddfleet run.")
    if not 0 < len(speeds) <= MAX_HOSTS or not all(0 < speed < math.inf for speed in speeds):
        raise Error(f"--speeds takes a number above 0 for each of up to {MAX_HOSTS} ranks, as in 1,0.33.")
    cores = usable_cores()
    if paced:
        return _paced_seats(speeds, cores)
    room = _MAX_NICE - os.nice(0)
    return [_seat(cores[rank % len(cores)], speed / max(speeds), room) for rank, speed in enumerate(speeds)]


def are_crowded(seats: Sequence[Seat]) -> bool:
    """Whether ranks that share a core will slow each other down."""
    by_core = [[seat.pace or 1 for seat in seats if seat.core == core] for core in {seat.core for seat in seats}]
    return any(len(paces) > 1 and sum(paces) > MOST_PACED_LOAD + 1e-9 for paces in by_core)


def run_emulated(
    command: Sequence[str], seats: Sequence[Seat], links: Wiring | float | None = None, *, stdout: int | None = None
) -> Emulation:
    """Runs `command` once for each seat. With `links`, or just their Mbit/s, each is a host, and that needs root."""
    wiring = links if isinstance(links, Wiring) else read_wiring(len(seats), mbit=links)
    command = _resolve(command)
    with contextlib.ExitStack() as stack:
        store = None if wiring else stack.enter_context(LoopbackStore())
        reaper = stack.enter_context(start_reaper())
        network = build_sites(wiring, reaper) if wiring else None
        env = {"OMP_NUM_THREADS": "1", **rank_variables("cpu", "gloo"), **(network.variables() if network else {})}
        sites = wiring.site_of_each_rank() if wiring and max(wiring.sites) > 1 else None
        pacer = _build_pacer(reaper.folder) if any(seat.pace for seat in seats) else None
        ranks = []
        for rank, seat in enumerate(seats):
            line = ["env", f"LD_PRELOAD={pacer}", f"ODDFLEET_PACE={seat.pace}", *command] if seat.pace else command
            line = network.on_host(rank, line) if network else line
            site = {SITE_VARIABLE: str(sites[rank])} if sites else {}
            ranks.append(Rank(_pinned(line, seat.core, seat.nice), env | site, stdout))
            if seat.loop_nice is not None:
                reaper.start(_pinned([sys.executable, "-I", "-S", "-c", _BUSY_LOOP], seat.core, seat.loop_nice))
        outcome = supervise(ranks, reaper, store)
        return Emulation(
            outcome, network.wire_bytes() if network else None, network.site_bytes() if network and sites else None
        )


def _paced_seats(speeds: Sequence[float], cores: Sequence[int]) -> list[Seat]:
    """The fastest first, each to the core with the least load."""
    if not all(_LEAST_PACE <= speed <= 1 for speed in speeds):
        raise Error(f"With --paced, each speed is a part of one core, from {_LEAST_PACE} to 1, as in 0.4,0.4,0.2,0.2.")
    loads = dict.fromkeys(cores, 0.0)
    seats = {}
    for rank in sorted(range(len(speeds)), key=lambda rank: -speeds[rank]):
        seats[rank] = Seat(min(loads, key=loads.__getitem__), pace=speeds[rank])
        loads[seats[rank].core] += speeds[rank]
    return [seats[rank] for rank in range(len(speeds))]


def _build_pacer(folder: Path) -> Path:
    library = folder / "pace.so"
    source = Path(__file__).with_name("pace.c")
    if shutil.which("cc") is None:
        raise Error("--paced needs a C compiler, as the command `cc`. Install gcc.")
    command = ["cc", "-O2", "-shared", "-fPIC", "-o", str(library), str(source), "-pthread", "-lrt"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"--paced could not compile its pacer: {result.stderr.strip()}. Install the C library's headers.")
    return library


def _seat(core: int, speed: float, room: int) -> Seat:
    # Only root may lower a nice value, so whichever of the two is to get less is raised.
    steps = round(math.log(1 / max(speed, 1e-9) - 1, _WEIGHT_PER_NICE)) if speed < 1 else -math.inf
    if steps < -room:
        return Seat(core)
    if steps > room:
        raise Error(
            f"Can't emulate a rank at {speed:.2g} of the fastest one's speed. "
            f"The least is {Seat(core, room, 0).speed:.2g}."
        )
    return Seat(core, nice=int(max(steps, 0)), loop_nice=int(max(-steps, 0)))


def _pinned(command: Sequence[str], core: int, nice: int) -> list[str]:
    return ["taskset", "-c", str(core), "nice", "-n", str(nice), *command]


def _resolve(command: Sequence[str]) -> list[str]:
    """Finds the program. A script or module for this environment's Python goes through the bootstrap."""
    if shutil.which("taskset") is None:
        raise Error("oddfleet emulate needs the `taskset` command. Install util-linux.")
    name, *arguments = command
    own_folder = Path(sys.executable).parent
    # sudo, and an environment that isn't activated, leave this environment's commands off the PATH.
    found = shutil.which(name, path=own_folder) or shutil.which(name)
    if found is None:
        example = f"python {name}" if name.endswith(".py") else "oddfleet bench"
        raise Error(f"There is no command {name!r}. Put one after --, as in: oddfleet emulate -- {example}")
    path = Path(found).absolute()
    if arguments and path.parent == own_folder and re.fullmatch(r"python[0-9.]*", path.name):
        is_script = not arguments[0].startswith("-") and not Path(arguments[0]).is_dir()
        if is_script and not Path(arguments[0]).exists():
            raise Error(f"There is no file {arguments[0]}. Name a Python script after {name}.")
        if is_script or (arguments[0] == "-m" and len(arguments) > 1):
            return python_command(arguments)
    return [str(path), *arguments]

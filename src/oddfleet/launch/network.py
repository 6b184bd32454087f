"""Emulated hosts: a network namespace for each rank, joined by bridges, token buckets and VDE's delay lines.

    host ─┐              uplink                    wire
          ├─ site bridge ────── border bridge ──────────── each other site's border bridge
    host ─┘              --mbit                --delay, --link

A site of one host needs no bridge of its own, and without wires all sites share one border bridge. The bridges have a
namespace of their own, so the machine's real network is neither changed nor reachable.
"""

import contextlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oddfleet.launch.warden import Warden
from oddfleet.launch.wiring import Wire, Wiring
from oddfleet.spec.errors import Error

MAX_HOSTS = 254
_SUBNET = "10.77.0"
_INTERFACE = "eth0"
_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "wirefilter": "vde2"}
_ATTACH_SECONDS = 20


@dataclass(frozen=True)
class Network:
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


def build_network(size: int, mbit: float, warden: Warden) -> Network:
    """`size` hosts that each send `mbit` Mbit/s at most. The warden removes them."""
    return build_sites(Wiring((1,) * size, mbit), warden)


def build_sites(wiring: Wiring, warden: Warden) -> Network:
    """A host for each rank. The warden removes them."""
    if os.geteuid() != 0:
        raise Error(
            "Emulating links needs root, to make network namespaces. Use sudo, or give only --speeds to emulate those."
        )
    hub, site_of = warden.folder.name, wiring.site_of_each_rank()
    hosts = [f"{hub}-{rank}" for rank in range(len(site_of))]
    for name in (hub, *hosts):
        warden.run_afterwards([_tool("ip"), "netns", "del", name])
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
        _lay(wire, {f"wire{a}-{b}": borders[a], f"wire{b}-{a}": borders[b]}, hub, warden)
    return Network(hosts, uplinks)


def _lay(wire: Wire, bridges: dict[str, str], hub: str, warden: Warden) -> None:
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
        _delay(list(bridges), wire.delay_ms, hub, warden)


def _delay(taps: Sequence[str], delay_ms: float, hub: str, warden: Warden) -> None:
    """Join two taps by a wirefilter, and wait until it has both."""
    for tap in taps:  # It takes no address with a colon, but reads one from a file.
        (warden.folder / tap).write_text(f"tap://{tap}\n")
    os.mkfifo(warden.folder / f"{taps[0]}.console")  # It ends when its input does.
    script = 'cd "$1" && exec "$2" -v "./$3:./$4" -d "$5" <> "$3.console" 2>&1'
    arguments = [str(warden.folder), _tool("wirefilter"), *taps, f"{delay_ms:g}"]
    command = [_tool("ip"), "netns", "exec", hub, "sh", "-c", script, "sh", *arguments]
    process = warden.start(command, stdout=subprocess.DEVNULL)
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

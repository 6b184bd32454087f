"""Emulated hosts: a network namespace for each rank, joined by a bridge, with a token bucket on what each sends.

The bridge has a namespace of its own, so the machine's real network is neither changed nor reachable.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from oddfleet.launch.warden import Warden
from oddfleet.spec.errors import Error

MAX_HOSTS = 254
_SUBNET = "10.77.0"
_INTERFACE = "eth0"


@dataclass(frozen=True)
class Network:
    hosts: Sequence[str]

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
        links = (json.loads(_run(f"ip -n {host} -s -j link show {_INTERFACE}"))[0] for host in self.hosts)
        return [link["stats64"]["tx"]["bytes"] for link in links]


def build_network(size: int, mbit: float, warden: Warden) -> Network:
    """`size` hosts that each send `mbit` Mbit/s at most. The warden removes them."""
    if os.geteuid() != 0:
        raise Error("--mbit needs root, to make network namespaces. Use sudo, or omit --mbit to emulate speeds only.")
    hub = warden.folder.name
    hosts = [f"{hub}-{rank}" for rank in range(size)]
    for name in (hub, *hosts):
        warden.run_afterwards([_tool("ip"), "netns", "del", name])
        _run(f"ip netns add {name}")
    _run(f"ip -n {hub} link add br0 up type bridge")
    for rank, host in enumerate(hosts):
        _run(f"ip link add {_INTERFACE} netns {host} type veth peer name port{rank} netns {hub}")
        _run(f"ip -n {hub} link set port{rank} master br0 up")
        _run(f"ip -n {host} addr add {_SUBNET}.{rank + 1}/24 dev {_INTERFACE}")
        _run(f"ip -n {host} link set {_INTERFACE} up")
        _run(f"ip -n {host} link set lo up")
        _run(f"tc -n {host} qdisc add dev {_INTERFACE} root tbf rate {mbit * 1e6:.0f}bit burst 128kb latency 200ms")
    return Network(hosts)


def _tool(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if path is None:
        raise Error(f"--mbit needs the `{name}` command. Install iproute2, or omit --mbit to emulate speeds only.")
    return path


def _run(line: str) -> str:
    name, *arguments = line.split()
    result = subprocess.run([_tool(name), *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(
            f'Can\'t emulate the links: `{line}` failed with "{result.stderr.strip()}". A container needs '
            "CAP_NET_ADMIN and CAP_SYS_ADMIN for this, and the kernel needs veth, bridge and sch_tbf."
        )
    return result.stdout

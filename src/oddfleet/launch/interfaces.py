"""Which of this machine's network interfaces `--join` may use, and how its ranks are held to one of them.

Gloo and NCCL don't encrypt. So unless the user trusts the network, only loopback, WireGuard and Tailscale will do.
"""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

from oddfleet.comm.address import ADDRESS_VARIABLE, LOOPBACK, interface_of, is_loopback, named_address, way_to
from oddfleet.launch.store import LOOPBACK_ONLY
from oddfleet.spec.errors import Error

_TAILSCALE_NETWORK = ipaddress.ip_network("fd7a:115c:a1e0::/48")
_DEVICES = Path("/sys/class/net")
_WIREGUARD_SOCKETS = Path("/var/run/wireguard")
_NAMING_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def is_private(interface: str) -> bool:
    """Whether what is sent on it stays on this machine, or is encrypted."""
    if re.fullmatch(r"lo0?|(wg|tailscale)[0-9]+", interface):
        return True
    with contextlib.suppress(OSError):  # Linux's own WireGuard, under any name.
        if "DEVTYPE=wireguard" in (_DEVICES / interface / "uevent").read_text().split():
            return True
    with contextlib.suppress(OSError):  # wireguard-go, as on macOS.
        if (_WIREGUARD_SOCKETS / f"{interface}.sock").is_socket():
            return True
    # macOS names every VPN alike. Tailscale's IPv4 addresses prove nothing, since providers use that range too.
    addresses = [each.address for each in psutil.net_if_addrs().get(interface, []) if each.family == socket.AF_INET6]
    return interface.startswith("utun") and any(ipaddress.ip_address(each) in _TAILSCALE_NETWORK for each in addresses)


def check_address(address: str, trusted: bool) -> None:
    """Refuses one of this machine's addresses if tensors would leave it unencrypted, without the user's consent."""
    interface = interface_of(address) or "an unknown interface"
    if not (trusted or is_loopback(address) or is_private(interface)):
        raise _refusal(f"{interface} ({address})")


def own_interfaces(trusted: bool) -> list[str]:
    """As `ADDRESS/MASK`, without loopback, and first that of the host's name.

    Only the one that GLOO_SOCKET_IFNAME names, if it is set. Only the private ones, if there are some and they matter.
    """
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    entries = [
        (name, entry)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and (name == named if named else not is_loopback(entry.address))
    ]
    allowed = [entry for name, entry in entries if trusted or is_private(name)] or [entry for _, entry in entries]
    with contextlib.suppress(OSError):
        preferred = socket.gethostbyname(socket.gethostname())
        allowed.sort(key=lambda entry: entry.address != preferred)
    return [f"{entry.address}/{entry.netmask or 32}" for entry in allowed]


def shared_address(interfaces: Sequence[Sequence[str]]) -> str:
    """The first machine's address in a network that all machines are in, or else its first.

    An address that several have, such as that of Docker's bridge, leads nowhere.
    """
    first, *others = ([ipaddress.ip_interface(text) for text in machine] for machine in interfaces)
    own = [each for each in first if not any(each in other for other in others if other != first)]
    if not own or all(other == first for other in others):
        return "127.0.0.1"
    common = (each for each in own if all(any(theirs.ip in each.network for theirs in other) for other in others))
    return str(next(common, own[0]).ip)


def interface_variables(main_address: str, trusted: bool) -> dict[str, str]:
    """What holds this machine's ranks, and a script's own process group, to the interface that leads to the main rank.

    Left to themselves they would look for the route to their store, which is a tunnel on loopback.
    """
    if is_loopback(main_address):
        return LOOPBACK_ONLY | {ADDRESS_VARIABLE: LOOPBACK}
    way = way_to(main_address)
    if way is None:
        raise Error(f"No route leads from {socket.gethostname()} to {main_address}. Check its network or its VPN.")
    check_address(way.address, trusted)
    named = {variable: os.environ[variable] for variable in _NAMING_VARIABLES if os.environ.get(variable)}
    for variable, names in named.items():
        if not trusted and not all(map(is_private, names.removeprefix("=").split(","))):
            raise _refusal(f"{names}, which {variable} names")
    address = named_address() or way.address
    variables = {ADDRESS_VARIABLE: address}
    if interface := interface_of(address):
        variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if not trusted:
        variables["NCCL_NET"] = "Socket"  # Or NCCL would take InfiniBand or RoCE, past the VPN.
    return variables | named


def _refusal(interface: str) -> Error:
    return Error(
        f"{socket.gethostname()} would send weights and gradients unencrypted over {interface}. Either connect the "
        "machines by WireGuard or Tailscale and give --join the first one's address there, or, if you trust everyone "
        "on this network, add --trusted-network on every machine."
    )

"""The address at which other ranks can reach this one. It comes from the routing table, so nothing is contacted."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from oddfleet.config.errors import Error

LOOPBACK = "127.0.0.1"
ADDRESS_VARIABLE = "ODDFLEET_ADDRESS"
_NO_ROUTE = (errno.ENETUNREACH, errno.ENETDOWN)
_STOPPED_ON_THE_WAY = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.EACCES, errno.EPERM)


class NetworkPath(NamedTuple):
    """How a rank gets to the main rank's host."""

    address: str
    """Its own, on that way."""
    leaves_host: bool


def way_to(host: str) -> NetworkPath | None:
    with contextlib.suppress(OSError):
        for family, target in resolve(host):
            # Connecting a datagram socket looks up the route and sends nothing.
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((target, 9))
                address = str(probe.getsockname()[0])
                return NetworkPath(address, address != target and not is_loopback(address))
    return None


def resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    """IPv4 first, so that all ranks prefer the same family."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted({(family, str(target[0])) for family, _, _, _, target in found})


def named_address() -> str | None:
    """The one that the launcher chose, or that of the interface which the user named."""
    if chosen := os.environ.get(ADDRESS_VARIABLE):
        return chosen
    names = os.environ.get("GLOO_SOCKET_IFNAME")
    return _of_interface(names.split(",")[0]) if names else None


def own_address(main_host: str | None, one_host: bool) -> str:
    """The interface that the user named, else loopback for a fleet on one host, else the route to the main rank."""
    if named := named_address():
        return named
    if one_host:
        return LOOPBACK
    host = main_host or socket.gethostname()
    if way := way_to(host):
        return way.address
    raise Error(f"No route leads to {host}. Set GLOO_SOCKET_IFNAME to the interface that reaches the other ranks.")


def address_among(own: NetworkPath, ways: Sequence[NetworkPath]) -> str:
    """On the main rank's host its name often means loopback, so there the route back to another host counts."""
    remote = next((way.address for way in ways if way.leaves_host), None)
    back = way_to(remote) if remote and not own.leaves_host else None
    return (back or own).address


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_network_fault(error: OSError) -> bool:
    """As against a want on this machine, such as of memory or file descriptors."""
    return isinstance(error, TimeoutError | ConnectionError) or error.errno in (*_NO_ROUTE, *_STOPPED_ON_THE_WAY)


def explain_no_connection(error: OSError, port: int, if_closed: str) -> str:
    """The cause, and what to do. A firewall is named only where the call went unanswered or was forbidden."""
    if isinstance(error, ConnectionError):
        advice = if_closed
    elif error.errno in _NO_ROUTE:
        advice = "Check the address, and that this machine's network or VPN is up."
    elif is_network_fault(error):
        advice = (
            f"Check that the host is up, that the VPN is if there is one, and that no firewall stops TCP port {port}."
        )
    else:
        advice = "The cause is on this machine, not in the network."
    return f"{error.strerror or 'No answer'}. {advice}"


def _of_interface(name: str) -> str:
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in interfaces.get(name, []):
            if entry.family == family:
                return entry.address
    raise Error(f"GLOO_SOCKET_IFNAME names '{name}', which has no address. This machine has {', '.join(interfaces)}.")

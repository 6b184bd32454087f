"""The address at which other ranks can reach this one. It comes from the routing table, so nothing is contacted."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from oddfleet.spec.errors import Error

LOOPBACK = "127.0.0.1"


class Way(NamedTuple):
    """How a rank gets to the main rank's host."""

    address: str
    """Its own, on that way."""
    leaves_host: bool


def way_to(host: str) -> Way | None:
    with contextlib.suppress(OSError):
        for family, target in resolve(host):
            # Connecting a datagram socket looks up the route and sends nothing.
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((target, 9))
                address = str(probe.getsockname()[0])
                return Way(address, address != target and not is_loopback(address))
    return None


def resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    """IPv4 first, so that all ranks prefer the same family."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted({(family, str(target[0])) for family, _, _, _, target in found})


def named_address() -> str | None:
    """That of the interface which the user named."""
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


def address_among(own: Way, ways: Sequence[Way]) -> str:
    """On the main rank's host its name often means loopback, so there the route back to another host counts."""
    remote = next((way.address for way in ways if way.leaves_host), None)
    back = way_to(remote) if remote and not own.leaves_host else None
    return (back or own).address


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _of_interface(name: str) -> str:
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in interfaces.get(name, []):
            if entry.family == family:
                return entry.address
    raise Error(f"GLOO_SOCKET_IFNAME names '{name}', which has no address. This machine has {', '.join(interfaces)}.")

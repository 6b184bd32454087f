"""The address at which other ranks can reach this one."""

import contextlib
import os
import socket

import psutil

from oddfleet.spec.errors import Error

_LOOPBACK = "127.0.0.1"


def own_address(main_host: str | None, one_host: bool) -> str:
    """The interface that the user named, else loopback for a fleet on one host, else the route to the main rank."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return _of_interface(names.split(",")[0])
    if one_host:
        return _LOOPBACK
    host = main_host or socket.gethostname()
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            # Connecting a datagram socket looks up the route and sends nothing.
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    raise Error(f"No route leads to {host}. Set GLOO_SOCKET_IFNAME to the interface that reaches the other ranks.")


def _of_interface(name: str) -> str:
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in interfaces.get(name, []):
            if entry.family == family:
                return entry.address
    raise Error(f"GLOO_SOCKET_IFNAME names '{name}', which has no address. This machine has {', '.join(interfaces)}.")

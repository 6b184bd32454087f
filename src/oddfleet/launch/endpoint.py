"""What `--join` names, which machine hosts it, and the address at which all machines reach the first one."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from oddfleet.spec.errors import Error

DEFAULT_PORT = 29400
_CONNECT_SECONDS = 45.0


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_endpoint(text: str) -> Endpoint | Path:
    if "/" in text:
        path = Path(text.removeprefix("file://")).absolute()
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise Error(f"--join can't use the file {path}. Name one in a folder that all machines may write to.")
        return path
    if (endpoint := parse_endpoint(text) or parse_endpoint(f"{text}:{DEFAULT_PORT}")) is None:
        raise Error(f"--join is {text!r}. Give HOST:PORT, as in gpu-box:{DEFAULT_PORT}, or the path of a shared file.")
    return endpoint


def parse_endpoint(text: str) -> Endpoint | None:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    return Endpoint(match[1] or match[2], int(match[3])) if match and 0 < int(match[3]) < 2**16 else None


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def resolve(endpoint: Endpoint) -> str:
    try:
        return str(min(socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError):
        raise Error(f"{socket.gethostname()} knows no host named {endpoint.host}. Give its address instead.") from None


def listen(endpoint: Endpoint) -> socket.socket | None:
    """None if the endpoint is another machine's, or if another launcher on this one was first."""
    address = resolve(endpoint)
    # Debian resolves a machine's own name to loopback, which says nothing of where the others will call.
    everywhere = is_loopback(address) and not is_loopback(endpoint.host)
    try:
        where = ("" if everywhere else address, endpoint.port)
        return socket.create_server(where, family=family_of(address), backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAFNOSUPPORT):
            return None
        raise Error(f"Can't listen on {endpoint}: {error.strerror}. Choose another port.") from None


def reach(endpoint: Endpoint, advice: str, seconds: float = _CONNECT_SECONDS) -> tuple[str, str]:
    """Waits until the endpoint answers. Returns this machine's address on the way there, and the endpoint's."""
    address, deadline = resolve(endpoint), time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((address, endpoint.port), timeout=5) as line:
                return line.getsockname()[0], address
        except OSError as error:
            if time.monotonic() > deadline:
                cause = error.strerror or "no answer"
                raise Error(f"{socket.gethostname()} can't reach {endpoint}: {cause}. {advice}") from None
        time.sleep(0.5)


def own_interfaces() -> list[str]:
    """As `ADDRESS/MASK`, without loopback. The one that GLOO_SOCKET_IFNAME names, or first that of the host's name."""
    named, preferred = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0], None
    with contextlib.suppress(OSError):
        preferred = socket.gethostbyname(socket.gethostname())
    entries = [
        entry
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and (name == named if named else not is_loopback(entry.address))
    ]
    return [f"{each.address}/{each.netmask or 32}" for each in sorted(entries, key=lambda e: e.address != preferred)]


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

"""What `--join` names, which machine hosts it, and how the others reach it."""

import errno
import ipaddress
import os
import re
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from oddfleet.comm.address import explain_no_connection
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
        address = str(min(socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError):
        raise Error(f"{socket.gethostname()} knows no host named {endpoint.host}. Give its address instead.") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise Error(f"{endpoint.host} means every interface. Give the one address at which the others reach the host.")
    return address


def listen(endpoint: Endpoint) -> socket.socket | None:
    """On one address. None if that is another machine's, or if another launcher on this one was first."""
    try:
        where = (endpoint.host, endpoint.port)
        return socket.create_server(where, family=family_of(endpoint.host), backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAFNOSUPPORT):
            return None
        raise Error(f"Can't listen on {endpoint}: {error.strerror}. Choose another port.") from None


def reach(endpoint: Endpoint, if_closed: str, seconds: float = _CONNECT_SECONDS) -> tuple[str, str]:
    """Waits until the endpoint answers. Returns this machine's address on the way there, and the endpoint's."""
    address, deadline = resolve(endpoint), time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((address, endpoint.port), timeout=5) as line:
                return line.getsockname()[0], address
        except OSError as error:
            if time.monotonic() > deadline:
                cause = explain_no_connection(error, endpoint.port, if_closed)
                raise Error(f"{socket.gethostname()} can't reach {endpoint}: {cause}") from None
        time.sleep(0.5)

"""What `--join` names, which machine hosts it, and how the others reach it."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from oddfleet.comm.address import (
    ADDRESS_VARIABLE,
    LOOPBACK,
    explain_no_connection,
    interface_of,
    is_loopback,
    named_address,
    way_to,
)
from oddfleet.config.errors import Error

DEFAULT_PORT = 29400
_CONNECT_SECONDS = 45.0


@dataclass(frozen=True)
class JoinAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_endpoint(text: str) -> JoinAddress | Path:
    if "/" in text:
        path = Path(text.removeprefix("file://")).absolute()
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise Error(f"--join can't use the file {path}. Name one in a folder that all machines may write to.")
        return path
    endpoint = parse_endpoint(text) or parse_endpoint(f"{text}:{DEFAULT_PORT}")
    if endpoint is None:
        raise Error(f"--join is {text!r}. Give HOST:PORT, as in gpu-box:{DEFAULT_PORT}, or the path of a shared file.")
    return endpoint


def parse_endpoint(text: str) -> JoinAddress | None:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    return JoinAddress(match[1] or match[2], int(match[3])) if match and 0 < int(match[3]) < 2**16 else None


def is_local_name(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def resolve(endpoint: JoinAddress) -> str:
    try:
        address = str(min(socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError):
        raise Error(f"{socket.gethostname()} knows no host named {endpoint.host}. Give its address instead.") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise Error(f"{endpoint.host} means every interface. Give the one address at which the others reach the host.")
    return address


def listen(endpoint: JoinAddress) -> socket.socket | None:
    """On one address. None if that is another machine's, or if another launcher on this one was first."""
    try:
        where = (endpoint.host, endpoint.port)
        return socket.create_server(where, family=family_of(endpoint.host), backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAFNOSUPPORT):
            return None
        raise Error(f"Can't listen on {endpoint}: {error.strerror}. Choose another port.") from None


def reach(endpoint: JoinAddress, if_closed: str, seconds: float = _CONNECT_SECONDS) -> tuple[str, str]:
    """Waits until the endpoint answers. Returns this machine's address on the way there, and the endpoint's."""
    address = resolve(endpoint)
    deadline = time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((address, endpoint.port), timeout=5) as line:
                return line.getsockname()[0], address
        except OSError as error:
            if time.monotonic() > deadline:
                cause = explain_no_connection(error, endpoint.port, if_closed)
                raise Error(f"{socket.gethostname()} can't reach {endpoint}: {cause}") from None
        time.sleep(0.5)


# The store at which ranks meet. A launcher hosts it, on one address: loopback, for the ranks of one machine.

_ADDRESS = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}


def store_variables(address: str, port: int) -> dict[str, str]:
    """What sends `env://` rendezvous there. With the store on loopback, the ranks' own sockets stay there too."""
    variables = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return variables | LOOPBACK_ONLY if is_local_name(address) else variables


class RanksStore:
    """Listens at once, so that ranks can start, and answers from `serve` on, which has to import torch."""

    def __init__(self, address: str) -> None:
        # Left to bind by itself, TCPStore would listen on every interface.
        self._listener = socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
        self._address = address
        self.port: int = self._listener.getsockname()[1]
        self._server: object = None

    def variables(self) -> dict[str, str]:
        return store_variables(self._address, self.port)

    def serve(self) -> None:
        import torch.distributed as dist

        descriptor = self._listener.detach()  # The server closes it.
        self._server = dist.TCPStore(
            self._address, self.port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )

    def close(self) -> None:
        """Ranks that are waiting on the store get an error."""
        self._server = None
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LoopbackStore(RanksStore):
    def __init__(self) -> None:
        super().__init__(_ADDRESS)


# Which of this machine's network interfaces `--join` may use, and how its ranks are held to one of them.
#
# Gloo and NCCL don't encrypt. So unless the user trusts the network, only loopback, WireGuard and Tailscale will do.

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

"""One TCP connection between each two ranks, for small control messages."""

import contextlib
import ipaddress
import json
import os
import secrets
import selectors
import socket
import struct
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oddfleet.comm.address import is_network_fault

# Accepts TCP connections and reads each caller's greeting, so that no stranger can hold up a listener.
#
# Callers are read side by side, and never beyond the size of a greeting. One that takes too long is dropped.

_GREETING_SECONDS = 5.0
_MOST_WAITING = 64  # Well below the 256 open files that macOS allows a process.


@dataclass(eq=False)
class Caller:
    socket: socket.socket
    address: str
    deadline: float
    challenge: bytes
    """What it was sent first."""
    greeting: bytes = b""


class Greeter:
    def __init__(
        self, listeners: Iterable[socket.socket], greeting_bytes: int, challenge: Callable[[], bytes] = bytes
    ) -> None:
        self._greeting_bytes = greeting_bytes
        self._challenge = challenge
        self._waiting: list[Caller] = []  # Oldest first.
        self._selector = selectors.DefaultSelector()
        self.listeners = list(listeners)
        for listener in self.listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)

    def wait(self, seconds: float) -> Caller | None:
        """The next caller whose greeting is whole, or None after `seconds`. Its socket is yours to close."""
        deadline = time.monotonic() + seconds
        while True:
            for caller in list(self._waiting):
                if len(caller.greeting) == self._greeting_bytes:
                    self._release(caller).setblocking(True)
                    return caller
                if time.monotonic() > caller.deadline:
                    self._release(caller).close()
            self._make_room()
            if time.monotonic() >= deadline:
                return None
            wake = min([deadline, *(caller.deadline for caller in self._waiting)])
            for key, _ in self._selector.select(wake - time.monotonic()):
                if isinstance(key.data, Caller):
                    self._read(key.data)
                elif isinstance(key.fileobj, socket.socket):
                    self._accept(key.fileobj)

    def stop_listening(self, listener: socket.socket) -> None:
        self.listeners.remove(listener)
        self._selector.unregister(listener)
        listener.close()

    def close(self) -> None:
        for each in [*self.listeners, *(caller.socket for caller in self._waiting)]:
            each.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, (address, *_) = listener.accept()
        except (BlockingIOError, ConnectionError):  # It has hung up already.
            return
        caller = Caller(connection, address, time.monotonic() + _GREETING_SECONDS, self._challenge())
        connection.setblocking(False)
        with contextlib.suppress(OSError):  # Reading finds the loss too.
            connection.sendall(caller.challenge)
        self._waiting.append(caller)
        self._selector.register(connection, selectors.EVENT_READ, caller)

    def _read(self, caller: Caller) -> None:
        try:
            data = caller.socket.recv(self._greeting_bytes - len(caller.greeting))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        caller.greeting += data
        if not data:
            self._release(caller).close()

    def _make_room(self) -> None:
        """The address with the most callers loses its oldest, so a flood from one host pushes out only itself."""
        while len(self._waiting) > _MOST_WAITING:
            counts = Counter(caller.address for caller in self._waiting)
            oldest = max(self._waiting, key=lambda caller: counts[caller.address])
            self._release(oldest).close()

    def _release(self, caller: Caller) -> socket.socket:
        self._waiting.remove(caller)
        self._selector.unregister(caller.socket)
        return caller.socket


# One TCP connection between each two ranks, for small messages.
#
# Gloo and NCCL move tensors well, but need sizes agreed beforehand, can't say who is missing, and take a millisecond
# where a socket takes microseconds. So scalars, headers and bad news travel here. No thread is involved: whoever
# waits for something turns `pump`.

_FRAME = struct.Struct("!II")  # The lengths of a message's head and body.
_GREETING = struct.Struct("!16sI")  # The listener's token, and the caller's rank.
_OPENING_SECONDS = 20

OPEN_PORTS = (
    "Ranks must reach each other on any TCP port, in both directions. Check the firewalls, and put machines behind NAT "
    "on one VPN. If an address is on the wrong network, name the right interface in GLOO_SOCKET_IFNAME there."
)

# The kernel answers for a process that is busy or stopped, so only a host that has vanished falls silent.
_SILENT_HOST = {
    "TCP_KEEPIDLE": 5,
    "TCP_KEEPALIVE": 5,  # macOS's name for the same.
    "TCP_KEEPINTVL": 3,
    "TCP_KEEPCNT": 5,
    "TCP_USER_TIMEOUT": 20_000,
}


_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """Or a forked child, such as a data worker, would keep the connections of a dead rank open."""
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


class Message(NamedTuple):
    head: dict[str, Any]
    body: bytes = b""


@dataclass
class Connection:
    socket: socket.socket
    messages: deque[Message] = field(default_factory=deque)
    lost_at: float | None = None
    farewell: int | None = None
    """How many calls the peer had made when it closed its group. None if it hasn't, or if it died."""
    unsent: bytearray = field(default_factory=bytearray)
    unread: bytearray = field(default_factory=bytearray)


class Connections:
    def __init__(self, sockets: Mapping[int, socket.socket]) -> None:
        self.peers = {rank: Connection(sockets[rank]) for rank in sorted(sockets)}
        self.calls = 0
        """How many this rank has begun since its last failure."""
        self._selector = selectors.DefaultSelector()
        _open_sockets.update(sockets.values())
        for connection in self.peers.values():
            connection.socket.setblocking(False)
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _SILENT_HOST.items():
                if hasattr(socket, option):
                    connection.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def post(self, message: Message, ranks: Sequence[int] | None = None) -> int:
        """Send to these peers, or all, without blocking, and return the bytes that it takes."""
        head = json.dumps(message.head, separators=(",", ":")).encode()
        frame = _FRAME.pack(len(head), len(message.body)) + head + message.body
        connections = [connection for rank, connection in self.peers.items() if ranks is None or rank in ranks]
        for connection in connections:
            if connection.lost_at is None:
                connection.unsent += frame
                self._write(connection)
        return len(frame) * len(connections)

    def pump(self, seconds: float) -> None:
        """Move what can be moved, waiting at most `seconds` for that."""
        for key, events in self._selector.select(seconds):
            if events & selectors.EVENT_WRITE:
                self._write(key.data)
            if events & selectors.EVENT_READ:
                self._read(key.data)

    def close(self) -> None:
        self.post(Message({"farewell": self.calls}))
        self._selector.close()
        for connection in self.peers.values():
            connection.socket.close()

    def _write(self, connection: Connection) -> None:
        try:
            del connection.unsent[: connection.socket.send(connection.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            connection.unsent.clear()  # Reading finds the loss too, after the peer's last words.
        self._selector.modify(
            connection.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0), connection
        )

    def _read(self, connection: Connection) -> None:
        try:
            data = connection.socket.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            connection.lost_at = time.monotonic()
            connection.unsent.clear()
            self._selector.unregister(connection.socket)
        connection.unread += data
        while len(connection.unread) >= _FRAME.size:
            head_bytes, body_bytes = _FRAME.unpack_from(connection.unread)
            middle = _FRAME.size + head_bytes
            if len(connection.unread) < (end := middle + body_bytes):
                break
            head = json.loads(connection.unread[_FRAME.size : middle])
            if "farewell" in head:
                connection.farewell = head["farewell"]
            else:
                connection.messages.append(Message(head, bytes(connection.unread[middle:end])))
            del connection.unread[:end]


class Endpoint(NamedTuple):
    """Where a rank listens until all its connections are up. The token keeps strays and other runs out."""

    address: str
    port: int
    token: str


class NoConnection(Exception):
    """Its arguments: the rank that calls, the rank that listens, and the caller's reason if this is the caller."""


def calling_order(endpoints: Sequence[Endpoint]) -> list[int]:
    """Each rank calls those before it. Gloo calls in this direction too, and would hang where a firewall stops it."""
    return sorted(range(len(endpoints)), key=lambda rank: ipaddress.ip_address(endpoints[rank].address).packed)


def open_connections(rank: int, address: str, meet: Callable[[Endpoint], Sequence[Endpoint]]) -> Connections:
    """Connect all ranks to each other. `meet` publishes this rank's endpoint and returns every rank's."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sockets: dict[int, socket.socket] = {}
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    with listener, contextlib.closing(Greeter([listener], _GREETING.size)) as greeter:
        token = secrets.token_bytes(16)
        endpoints = meet(Endpoint(address, listener.getsockname()[1], token.hex()))
        order = calling_order(endpoints)
        deadline = time.monotonic() + _OPENING_SECONDS
        called = order[: order.index(rank)]
        try:
            for peer in called:
                endpoint = endpoints[peer]
                sockets[peer] = socket.create_connection((endpoint.address, endpoint.port), _seconds_until(deadline))
                sockets[peer].sendall(_GREETING.pack(bytes.fromhex(endpoint.token), rank))
            while missing := [peer for peer in order if peer != rank and peer not in sockets]:
                peer = missing[0]
                sockets |= _await_call(greeter, token, missing, deadline)
        except OSError as error:
            for opened in sockets.values():
                opened.close()
            if not is_network_fault(error):
                raise
            reason = error.strerror or "it doesn't answer"
            raise (NoConnection(rank, peer, reason) if peer in called else NoConnection(peer, rank, "")) from None
    return Connections(sockets)


def _await_call(greeter: Greeter, token: bytes, ranks: Sequence[int], deadline: float) -> dict[int, socket.socket]:
    """The connection of the next of these `ranks` that calls. Strangers are dropped."""
    deadline = time.monotonic() + _seconds_until(deadline)
    while caller := greeter.wait(deadline - time.monotonic()):
        offered, rank = _GREETING.unpack(caller.greeting)
        if secrets.compare_digest(offered, token) and rank in ranks:
            return {rank: caller.socket}
        caller.socket.close()
    raise TimeoutError


def _seconds_until(deadline: float) -> float:
    """Never quite none, so that a rank that is late itself still takes the calls that are waiting."""
    return max(deadline - time.monotonic(), 0.5)

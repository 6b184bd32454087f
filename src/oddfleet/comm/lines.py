"""One TCP line between each two ranks, for small messages.

Gloo and NCCL move tensors well, but need sizes agreed beforehand, can't say who is missing, and take a millisecond
where a socket takes microseconds. So scalars, headers and bad news travel here. No thread is involved: whoever
waits for something turns `pump`.
"""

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
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oddfleet.comm.address import is_network_fault
from oddfleet.comm.greeter import Greeter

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
    """Or a forked child, such as a data worker, would keep the lines of a dead rank open."""
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


class Message(NamedTuple):
    head: dict[str, Any]
    body: bytes = b""


@dataclass
class Line:
    socket: socket.socket
    messages: deque[Message] = field(default_factory=deque)
    lost_at: float | None = None
    farewell: int | None = None
    """How many calls the peer had made when it closed its group. None if it hasn't, or if it died."""
    unsent: bytearray = field(default_factory=bytearray)
    unread: bytearray = field(default_factory=bytearray)


class Lines:
    def __init__(self, sockets: Mapping[int, socket.socket]) -> None:
        self.peers = {rank: Line(sockets[rank]) for rank in sorted(sockets)}
        self.calls = 0
        """How many this rank has begun since its last failure."""
        self._selector = selectors.DefaultSelector()
        _open_sockets.update(sockets.values())
        for line in self.peers.values():
            line.socket.setblocking(False)
            line.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _SILENT_HOST.items():
                if hasattr(socket, option):
                    line.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            self._selector.register(line.socket, selectors.EVENT_READ, line)

    def post(self, message: Message, ranks: Sequence[int] | None = None) -> int:
        """Send to these peers, or all, without blocking, and return the bytes that it takes."""
        head = json.dumps(message.head, separators=(",", ":")).encode()
        frame = _FRAME.pack(len(head), len(message.body)) + head + message.body
        lines = [line for rank, line in self.peers.items() if ranks is None or rank in ranks]
        for line in lines:
            if line.lost_at is None:
                line.unsent += frame
                self._write(line)
        return len(frame) * len(lines)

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
        for line in self.peers.values():
            line.socket.close()

    def _write(self, line: Line) -> None:
        try:
            del line.unsent[: line.socket.send(line.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            line.unsent.clear()  # Reading finds the loss too, after the peer's last words.
        self._selector.modify(line.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if line.unsent else 0), line)

    def _read(self, line: Line) -> None:
        try:
            data = line.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            line.lost_at = time.monotonic()
            line.unsent.clear()
            self._selector.unregister(line.socket)
        line.unread += data
        while len(line.unread) >= _FRAME.size:
            head_bytes, body_bytes = _FRAME.unpack_from(line.unread)
            middle = _FRAME.size + head_bytes
            if len(line.unread) < (end := middle + body_bytes):
                break
            head = json.loads(line.unread[_FRAME.size : middle])
            if "farewell" in head:
                line.farewell = head["farewell"]
            else:
                line.messages.append(Message(head, bytes(line.unread[middle:end])))
            del line.unread[:end]


class Door(NamedTuple):
    """Where a rank listens until all its lines are up. The token keeps strays and other runs out."""

    address: str
    port: int
    token: str


class NoLine(Exception):
    """Its arguments: the rank that calls, the rank that listens, and the caller's reason if this is the caller."""


def calling_order(doors: Sequence[Door]) -> list[int]:
    """Each rank calls those before it. Gloo calls in this direction too, and would hang where a firewall stops it."""
    return sorted(range(len(doors)), key=lambda rank: ipaddress.ip_address(doors[rank].address).packed)


def open_lines(rank: int, address: str, meet: Callable[[Door], Sequence[Door]]) -> Lines:
    """Connect all ranks to each other. `meet` publishes this rank's door and returns every rank's."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sockets: dict[int, socket.socket] = {}
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    with listener, contextlib.closing(Greeter([listener], _GREETING.size)) as greeter:
        token = secrets.token_bytes(16)
        doors = meet(Door(address, listener.getsockname()[1], token.hex()))
        order, deadline = calling_order(doors), time.monotonic() + _OPENING_SECONDS
        called = order[: order.index(rank)]
        try:
            for peer in called:
                door = doors[peer]
                sockets[peer] = socket.create_connection((door.address, door.port), _seconds_until(deadline))
                sockets[peer].sendall(_GREETING.pack(bytes.fromhex(door.token), rank))
            while missing := [peer for peer in order if peer != rank and peer not in sockets]:
                peer = missing[0]
                sockets |= _await_call(greeter, token, missing, deadline)
        except OSError as error:
            for opened in sockets.values():
                opened.close()
            if not is_network_fault(error):
                raise
            reason = error.strerror or "it doesn't answer"
            raise (NoLine(rank, peer, reason) if peer in called else NoLine(peer, rank, "")) from None
    return Lines(sockets)


def _await_call(greeter: Greeter, token: bytes, ranks: Sequence[int], deadline: float) -> dict[int, socket.socket]:
    """The line of the next of these `ranks` that calls. Strangers are dropped."""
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

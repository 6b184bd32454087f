"""Accepts TCP connections and reads each caller's greeting, so that no stranger can hold up a listener.

Callers are read side by side, and never beyond the size of a greeting. One that takes too long is dropped.
"""

import contextlib
import selectors
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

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

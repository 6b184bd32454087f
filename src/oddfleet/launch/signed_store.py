"""The key-value store beneath the rendezvous, in which every value carries a signature made with the secret.

torchrun's rendezvous unpickles what it reads, and torch's stores take values from anybody. So a value is checked here
before torch sees it, and the host's store has no port of its own: other machines reach it through a gate, with one
line of JSON for each request and each answer.
"""

import base64
import json
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from oddfleet.launch.gate import WrongSecret
from oddfleet.launch.secret import Secret

_PREFIX = "signed/"  # A file may hold the unsigned values of an earlier release.
_MOST_LINE_BYTES = 1 << 24
_POLL_SECONDS = 0.05

Backend = Callable[[list[str]], list[str]]
"""Carries out a request, as `execute` does, here or on the host."""


def execute(store: dist.Store, request: list[str]) -> list[str]:
    """None of the requests waits. `get` gives all values, or none if one is missing."""
    match request:
        case ["set", key, value]:
            store.set(_PREFIX + key, value)
            return []
        case ["compare_set", key, expected, desired]:
            return [store.compare_set(_PREFIX + key, expected, desired).decode(errors="replace")]
        case ["get", *names]:
            keys = [_PREFIX + name for name in names]
            return [value.decode(errors="replace") for value in store.multi_get(keys)] if store.check(keys) else []
    raise ValueError("There is no such request.")


def serve(store: dist.Store, connection: socket.socket) -> None:
    """Answers one machine until it hangs up, or sends something that is no request."""
    with connection.makefile("rb") as lines:
        while True:
            try:
                answer = execute(store, json.loads(lines.readline(_MOST_LINE_BYTES)))
            except (ValueError, TypeError):
                return
            connection.sendall(json.dumps(answer).encode() + b"\n")


def remote(connection: socket.socket) -> Backend:
    """The store that the other end serves."""
    lines = connection.makefile("rb")
    lock = threading.Lock()  # The rendezvous sends its heartbeats from a thread of its own.

    def ask(request: list[str]) -> list[str]:
        try:
            with lock:
                connection.sendall(json.dumps(request).encode() + b"\n")
                return list(map(str, json.loads(lines.readline(_MOST_LINE_BYTES))))
        except (OSError, ValueError) as error:
            raise dist.DistNetworkError("The host has hung up.") from error

    return ask


class SignedStore(dist.Store):
    """As much of a store as the rendezvous uses."""

    def __init__(self, backend: Backend, secret: Secret, where: str, timeout_seconds: float) -> None:
        super().__init__()
        self._backend = backend
        self._secret = secret
        self._where = where
        self._timeout_seconds = timeout_seconds

    def set(self, key: str, value: str | bytes) -> None:
        self._backend(["set", key, self._signed(key, value)])

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        # An empty `expected` stands for a key that is absent.
        request = ["compare_set", key, self._signed(key, expected) if expected else "", self._signed(key, desired)]
        return self._checked(key, self._backend(request)[0])

    def check(self, keys: list[str]) -> bool:
        return bool(self._backend(["get", *keys]))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        deadline = time.monotonic() + self._timeout_seconds
        while not (texts := self._backend(["get", *keys])):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Nobody has set {', '.join(keys)}.")
            time.sleep(_POLL_SECONDS)
        return [self._checked(key, text) for key, text in zip(keys, texts, strict=True)]

    def _signed(self, key: str, value: str | bytes) -> str:
        """The same value always gives the same text, as `compare_set` needs."""
        content = value.encode() if isinstance(value, str) else value
        signature = self._secret.sign(b"value", key.encode(), content)
        return f"{signature.hex()}:{base64.b64encode(content).decode()}"

    def _checked(self, key: str, text: str) -> bytes:
        try:
            signature, encoded = text.split(":")
            content = base64.b64decode(encoded)
            if self._secret.has_signed(bytes.fromhex(signature), b"value", key.encode(), content):
                return content
        except ValueError:
            pass
        raise WrongSecret(f"The secret in {self._secret.origin} is wrong: {self._where} was written with another.")

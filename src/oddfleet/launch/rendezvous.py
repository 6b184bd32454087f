"""torchrun's rendezvous, which settles who is in a round, and what those machines then tell each other in its store.

A store's calls block for ever if its host vanishes, so each is made on a thread that can be left behind.
"""

import base64
import contextlib
import functools
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import api
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from oddfleet.config.errors import Error, PeerError
from oddfleet.launch.endpoint import JoinAddress, listen, reach, resolve
from oddfleet.launch.gate import Gate, Secret, WrongSecret, call, how_to_copy, stored_secret
from oddfleet.launch.rounds import GATHER_SECONDS, Limits

# The key-value store beneath the rendezvous, in which every value carries a signature made with the secret.
#
# torchrun's rendezvous unpickles what it reads, and torch's stores take values from anybody. So a value is checked here
# before torch sees it, and the host's store has no port of its own: other machines reach it through a gate, with one
# line of JSON for each request and each answer.

_PREFIX = "signed/"  # A file may hold the unsigned values of an earlier release.
_MOST_LINE_BYTES = 1 << 24
_POLL_SECONDS = 0.05

StoreBackend = Callable[[list[str]], list[str]]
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


def remote(connection: socket.socket) -> StoreBackend:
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

    def __init__(self, backend: StoreBackend, secret: Secret, where: str, timeout_seconds: float) -> None:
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


T = TypeVar("T")

_HEARTBEATS = 5  # In one silence.
_LEAST_ANSWER_SECONDS = 30.0


class Ended(Exception):
    """The run ended while this machine waited for a round."""


class ElasticRendezvous:
    def __init__(
        self, where: JoinAddress | Path, limits: Limits, terms: str, secret: Secret | None, aliases: Sequence[str] = ()
    ) -> None:
        """Refuses this machine, before the others notice it, unless it has their secret and their `terms`.

        Without a `secret`, the stored one is used. The host listens on its `aliases` too, until a machine comes.
        """
        self._where = where
        self._limits = limits
        self._terms = terms
        self._secret = secret
        self._is_first = False
        self._closed = threading.Event()
        self.is_host = False
        self.route: tuple[str, str] | None = None
        """This machine's address and the host's, on the way between them."""
        if isinstance(where, Path):
            self._open_file(where)
        elif listener := listen(JoinAddress(resolve(where), where.port)):
            others = [listen(JoinAddress(alias, where.port)) for alias in aliases]
            self._host([listener, *filter(None, others)])
        else:
            self._call_host(where)
        silence = timedelta(seconds=limits.silence_seconds)
        # Or each machine would keep the first round's answer to where the ranks meet, and a newcomer wait for it.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        name = f"oddfleet-{self._generation}"
        self._handler = DynamicRendezvousHandler.from_backend(
            name,
            self._store,
            self.ask(lambda: C10dRendezvousBackend(self._store, name)),
            limits.least,
            limits.most,
            local_addr=f"{socket.gethostname()}-{secrets.token_hex(4)}",
            timeout=RendezvousTimeout(join=timedelta(seconds=GATHER_SECONDS), last_call=silence / 3),
            keep_alive_interval=limits.silence_seconds / _HEARTBEATS,  # type: ignore[arg-type]
            keep_alive_max_attempt=_HEARTBEATS,
        )

    @property
    def secret(self) -> Secret:
        if self._secret is None:
            host = self._where.host if isinstance(self._where, JoinAddress) else None
            self._secret = stored_secret(is_first=self._is_first, first_host=host)
        return self._secret

    def gather(self, meanwhile: Callable[[], None]) -> "Board":
        """Wait for a place in the next round."""
        while True:
            joining = _begin(self._handler.next_rendezvous)
            while not wait([joining], timeout=0.25).done:
                meanwhile()
                self._check_going_on()
            try:
                place = joining.result()
                return Board(self, place.store, place.rank, place.world_size)
            except api.RendezvousTimeoutError:
                raise PeerError(
                    f"No round of at least {self._limits.least} machines formed at {self._where} in "
                    f"{GATHER_SECONDS / 60:.0f} minutes. Start the command on more, or lower --nodes. Their clocks "
                    f"must agree to {self._limits.silence_seconds / 2:g} s."
                ) from None
            except (api.RendezvousError, RuntimeError):  # A machine was lost as the round formed, or the host was.
                self._check_going_on()

    def has_newcomers(self) -> bool:
        return bool(self.ask(self._handler.num_nodes_waiting))

    def close(self) -> None:
        """Stop listening, and stop claiming a file. The run goes on without this machine, unless it is the host."""
        self._closed.set()
        if self.is_host:
            self._gate.close()

    def end_run(self) -> None:
        """End the run for the machines that wait, and leave the place to another run."""
        with contextlib.suppress(PeerError):
            self.ask(lambda: self._store.compare_set("generation", self._generation, str(int(self._generation) + 1)))

    def ask(self, request: Callable[[], T]) -> T:
        """Make a call to the store."""
        try:
            return _begin(request).result(max(_LEAST_ANSWER_SECONDS, 2 * self._limits.silence_seconds))
        except (api.RendezvousError, RuntimeError, OSError) as error:
            if isinstance(self._where, Path):
                raise PeerError(f"The file {self._where} fails as a rendezvous ({error}). Name a new one.") from error
            raise PeerError(
                f"The rendezvous at {self._where} is gone. To resume from the last checkpoint, start the command again "
                "on the machines that are left, with one of them in --join."
            ) from error

    def _check_going_on(self) -> None:
        if self.ask(lambda: self._store.get("generation")).decode() != self._generation:
            raise Ended

    def _host(self, listeners: list[socket.socket]) -> None:
        self.is_host = self._is_first = True
        address = listeners[0].getsockname()[0]
        self.route = address, address
        store = dist.HashStore()
        self._enter(functools.partial(execute, store))  # Before the gate opens, so that the host's terms count.
        self._gate = Gate(listeners, self.secret, functools.partial(serve, store))

    def _call_host(self, host: JoinAddress) -> None:
        _, address = self.route = reach(host, f"Start the same command on {host.host} first.")
        try:
            connection = self.ask(lambda: call(JoinAddress(address, host.port), lambda: self.secret))
        except WrongSecret as error:
            raise Error(f"{error} {how_to_copy(host.host)}") from None
        self._enter(remote(connection))

    def _open_file(self, path: Path) -> None:
        self.ask(lambda: _touch_privately(path))
        backend = functools.partial(execute, self.ask(lambda: dist.FileStore(str(path), -1)))
        self._is_first = not self.ask(lambda: backend(["get", "generation"]))
        try:
            self._enter(backend)
        except WrongSecret as error:
            raise Error(f"{error} For another run, name a new file. {how_to_copy(None)}") from None
        _begin(self._renew_terms)

    def _enter(self, backend: StoreBackend) -> None:
        self._store = SignedStore(backend, self.secret, str(self._where), self._limits.silence_seconds)
        # Runs are counted, since a file outlasts them.
        self._generation = self.ask(lambda: self._store.compare_set("generation", "", "0")).decode()
        key = f"terms/{self._generation}"
        held = self.ask(lambda: self._store.compare_set(key, "", self._claim()))
        if json.loads(held)["terms"] != self._terms and isinstance(self._where, Path):
            # They may be those of a run that was killed. One that lives renews them meanwhile.
            time.sleep(self._limits.silence_seconds / 2)
            held = self.ask(lambda: self._store.compare_set(key, held, self._claim()))
        theirs = json.loads(held)
        if theirs["terms"] != self._terms:
            here = socket.gethostname()
            raise Error(f"{theirs['host']} has {theirs['terms']}, but {here} has {self._terms}. Make them alike.")

    def _claim(self) -> str:
        return json.dumps({"terms": self._terms, "host": socket.gethostname(), "time": time.time()})

    def _renew_terms(self) -> None:
        while not self._closed.wait(self._limits.silence_seconds / _HEARTBEATS):
            self._store.set(f"terms/{self._generation}", self._claim())


class Board:
    """Where the machines of one round post JSON values. `place` is this one's. All may agree on another order."""

    def __init__(self, rendezvous: ElasticRendezvous, store: dist.Store, place: int, size: int) -> None:
        self._ask = rendezvous.ask
        self._store = store
        self.place = place
        self.size = size

    def post(self, topic: str, value: Any) -> None:
        self._ask(lambda: self._store.set(f"{topic}/{self.place}", json.dumps(value)))

    def read(self, topic: str, seconds: float = 0, places: list[int] | None = None) -> list[Any] | None:
        """The values of all machines, or None if one is still missing after `seconds`."""
        keys = [f"{topic}/{place}" for place in places or range(self.size)]
        deadline = time.monotonic() + seconds
        while not self._ask(lambda: self._store.check(keys)):
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.05)
        return [json.loads(value) for value in self._ask(lambda: self._store.multi_get(keys))]

    def decide(self, topic: str, proposal: Any) -> Any:
        """The first proposal that any machine has made. None is no proposal."""
        if proposal is None and not self._ask(lambda: self._store.check([topic])):
            return None
        return json.loads(self._ask(lambda: self._store.compare_set(topic, "", json.dumps(proposal))))


def _touch_privately(path: Path) -> None:
    """torch would let everyone read the hosts and tracebacks in it. One that is made for a group stays the group's."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    with contextlib.suppress(PermissionError):  # It is another member's.
        path.chmod(path.stat().st_mode & 0o770)


def _begin(request: Callable[[], T]) -> Future[T]:
    future = Future[T]()

    def work() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future

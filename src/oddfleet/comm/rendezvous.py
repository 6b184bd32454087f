"""Reaching the key-value store at which ranks meet: the default process group's, or the one in torchrun's variables."""

import contextlib
import functools
import json
import os
import socket
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from oddfleet.comm.address import explain_no_connection, is_loopback, resolve
from oddfleet.config.errors import Error, MismatchError, PeerError

_PATIENCE_SECONDS = 40
_PATIENCE_OF_TIMEOUT = 1 / 15  # So that the default timeout gives the same, and a longer one more.
_KNOCK_SECONDS = 5
_PAUSE_SECONDS = 0.2


class Venue(NamedTuple):
    store: dist.Store
    rank: int
    host: str | None
    """Where the store is, which is usually the main rank's host. None for a store in a file."""


_venues: dict[str, Venue] = {}  # Kept for the life of the process, which may be the store's host.


def patience_seconds(timeout_seconds: float) -> float:
    """How long a rank waits at the start before it says what it is waiting for."""
    return min(timeout_seconds, max(_PATIENCE_SECONDS, timeout_seconds * _PATIENCE_OF_TIMEOUT))


def find_venue(size: int, timeout_seconds: float) -> Venue:
    if dist.group.WORLD is not None:
        inner = store = dist.group.WORLD.get_group_store()
        while isinstance(inner, dist.PrefixStore):
            inner = inner.underlying_store
        host = inner.host if isinstance(inner, dist.TCPStore) else None
        return Venue(store, dist.get_rank(), os.environ.get("MASTER_ADDR") or host)
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise Error(f"WORLD_SIZE is set, but not {', '.join(missing)}. Start with `oddfleet run` or torchrun.")
    host = os.environ["MASTER_ADDR"]
    rank = _number("RANK", size)
    port = _number("MASTER_PORT", 2**16)
    where = f"{host}:{port}"
    if where not in _venues:
        _venues[where] = _open(host, port, rank, size, timeout_seconds)
    return _venues[where]._replace(rank=rank)


def _number(name: str, limit: int) -> int:
    text = os.environ[name].strip()
    if not text.isdecimal() or int(text) >= limit:
        raise Error(f"{name} is '{text}', and must be a number from 0 to {limit - 1}.")
    return int(text)


def _open(host: str, port: int, rank: int, size: int, timeout_seconds: float) -> Venue:
    of_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    timeout = timedelta(seconds=timeout_seconds)
    libuv = os.environ.get("USE_LIBUV", "1") == "1"
    if rank == 0 and not of_launcher:
        try:  # The others are awaited later, by name.
            store = dist.TCPStore(
                "localhost", port, size, True, timeout, wait_for_workers=False, multi_tenant=True, use_libuv=libuv
            )
        except dist.DistError as error:
            raise Error(
                f"Rank 0 ({socket.gethostname()}) can't listen on port {port}. Choose another MASTER_PORT. {error}"
            ) from None
        return Venue(store, rank, host)

    address = _knock(host, port, rank, timeout_seconds)
    client = functools.partial(dist.TCPStore, address, port, size, timeout=timeout)
    try:
        return Venue(client() if of_launcher else _within(patience_seconds(timeout_seconds), client), rank, address)
    except dist.DistError as error:
        raise PeerError(f"The ranks did not meet at {host}:{port}: {error} Check that rank 0 is there.") from None
    except TimeoutError:
        raise PeerError(
            f"What listens at {host}:{port} doesn't answer rank {rank} ({socket.gethostname()}) as the main rank "
            "would. Check the address, or give all ranks another MASTER_PORT."
        ) from None


def _within(seconds: float, client: Callable[[], dist.Store]) -> dist.Store:
    """Whatever its timeout, torch waits for ever on another program that has the port."""
    future = Future[dist.Store]()

    def run() -> None:
        try:
            future.set_result(client())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)


def _knock(host: str, port: int, rank: int, timeout_seconds: float) -> str:
    """The address at which the store's port is open. Torch would try for the whole timeout, and not say why."""
    start = time.monotonic()
    patience = patience_seconds(timeout_seconds)
    # Only a launcher sets this. It has started rank 0 and watches it, so a closed port means that rank 0 is late.
    launched = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "False"
    while True:
        failure: OSError = OSError()
        address = ""
        try:
            for _, address in resolve(host):
                try:
                    socket.create_connection((address, port), min(_KNOCK_SECONDS, patience)).close()
                    return address
                except OSError as error:
                    failure = failure if isinstance(failure, ConnectionRefusedError) else error
        except OSError as error:
            failure = error
        waited = time.monotonic() - start
        if waited >= patience:
            message = (
                f"Rank {rank} ({socket.gethostname()}) has not reached the main rank at {host}:{port} in "
                f"{patience:g} s. {_advice(host, address, port, failure)}"
            )
            if waited >= timeout_seconds or not (launched and isinstance(failure, ConnectionRefusedError)):
                raise PeerError(message)
            warnings.warn(f"{message} Still trying.", stacklevel=2)
            patience = timeout_seconds
        time.sleep(_PAUSE_SECONDS)


def _advice(host: str, address: str, port: int, failure: OSError) -> str:
    if isinstance(failure, socket.gaierror):
        return f"The name {host} is unknown here. Give the main rank's IP address in its place."
    here = f" On this machine {host} means the machine itself." if address != host and is_loopback(address) else ""
    if_closed = (
        f"The port is closed.{here} Check the address and port, and that rank 0 has been started. If it is just slow "
        "to start, raise `timeout`."
    )
    return explain_no_connection(failure, port, if_closed)


_ROUND_SECONDS = 30
_LEAVING_SECONDS = 5


class Rendezvous:
    """What ranks tell each other through the store, before they have connections."""

    def __init__(self, venue: Venue, size: int) -> None:
        self.rank = venue.rank
        self._size = size
        self.hosts: list[str] = []
        """By rank, for errors, once they are known."""
        # Ranks make their groups in the same order, so the n-th of each belong together.
        store = dist.PrefixStore(f"oddfleet/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", venue.store)
        self.store = dist.PrefixStore(str(store.add(f"groups/{self.rank}", 1)), store)

    def name(self, rank: int) -> str:
        return f"{rank} ({self.hosts[rank]})"

    def join(self, value: object, timeout_seconds: float) -> list[Any]:
        """The first round, for which a rank may be late."""
        patience = patience_seconds(timeout_seconds)
        values, absent = self._round("member", value, patience)
        advice = "Check that it was started, creates the trainer, and can reach the main rank's address and port."
        if absent and patience < timeout_seconds:
            if self.rank == min(set(range(self._size)) - set(absent)):
                warnings.warn(f"Still waiting for rank {', '.join(map(str, absent))}. {advice}", stacklevel=2)
            values, absent = self._round("member", value, timeout_seconds - patience)
        if absent:
            raise PeerError(
                f"Rank {', '.join(map(str, absent))} did not join within {timeout_seconds:g} s. {advice} If it is "
                "just slow, raise `timeout`."
            )
        return values

    def share(self, topic: str, value: object) -> list[Any]:
        """Every rank's `value`, through JSON."""
        values, absent = self._round(topic, value, _ROUND_SECONDS)
        if absent:
            raise PeerError(
                f"Rank {' and '.join(map(self.name, absent))} went away while the ranks connected. Look at its output."
            )
        return values

    def refuse(self, message: str) -> NoReturn:
        """Raise what all ranks have found, once they all have: the store may end with this process."""
        with contextlib.suppress(PeerError):
            self._round("refusal", None, _LEAVING_SECONDS)
        raise MismatchError(message)

    def _round(self, topic: str, value: object, seconds: float) -> tuple[list[Any], list[int]]:
        """All values, or the ranks that are absent."""
        keys = [f"{topic}/{rank}" for rank in range(self._size)]
        try:
            self.store.set(keys[self.rank], json.dumps(value))
            try:
                self.store.wait(keys, timedelta(seconds=seconds))
            except RuntimeError:
                if absent := [rank for rank, key in enumerate(keys) if not self.store.check([key])]:
                    return [], absent
            return [json.loads(text) for text in self.store.multi_get(keys)], []
        except dist.DistError as error:
            raise PeerError(
                f"The host of the ranks' store, usually rank 0, went away while they met: {error}"
            ) from None

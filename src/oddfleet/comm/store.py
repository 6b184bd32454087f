"""Reaching the key-value store at which ranks meet: the default process group's, or the one in torchrun's variables."""

import functools
import os
import socket
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from oddfleet.comm.address import explain_no_connection, is_loopback, resolve
from oddfleet.spec.errors import Error, PeerError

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
    host, rank, port = os.environ["MASTER_ADDR"], _number("RANK", size), _number("MASTER_PORT", 2**16)
    if (where := f"{host}:{port}") not in _venues:
        _venues[where] = _open(host, port, rank, size, timeout_seconds)
    return _venues[where]._replace(rank=rank)


def _number(name: str, limit: int) -> int:
    text = os.environ[name].strip()
    if not text.isdecimal() or int(text) >= limit:
        raise Error(f"{name} is '{text}', and must be a number from 0 to {limit - 1}.")
    return int(text)


def _open(host: str, port: int, rank: int, size: int, timeout_seconds: float) -> Venue:
    of_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    timeout, libuv = timedelta(seconds=timeout_seconds), os.environ.get("USE_LIBUV", "1") == "1"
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
    start, patience = time.monotonic(), patience_seconds(timeout_seconds)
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
        if (waited := time.monotonic() - start) >= patience:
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

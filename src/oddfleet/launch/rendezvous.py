"""torchrun's rendezvous, which settles who is in a round, and what those machines then tell each other in its store.

A store's calls block for ever if its host vanishes, so each is made on a thread that can be left behind.
"""

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import api
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from oddfleet.launch.endpoint import Endpoint, listen, reach, resolve
from oddfleet.launch.rounds import GATHER_SECONDS, Limits
from oddfleet.spec.errors import PeerError

T = TypeVar("T")

_HEARTBEATS = 5  # In one silence.
_LEAST_ANSWER_SECONDS = 30.0


class Ended(Exception):
    """The run ended while this machine waited for a round."""


class Rendezvous:
    def __init__(self, where: Endpoint | Path, limits: Limits) -> None:
        self._where, self._limits = where, limits
        self.is_host = False
        self.route: tuple[str, str] | None = None
        """This machine's address and the host's, on the way between them."""
        silence = timedelta(seconds=limits.silence_seconds)
        self._store = self._open(silence)
        # Or each machine would keep the first round's answer to where the ranks meet, and a newcomer wait for it.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        # Runs are counted, since a file outlasts them.
        self._generation = self.ask(lambda: self._store.compare_set("generation", "", "0")).decode()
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
        """End the run for the machines that wait, and leave the place to another run."""
        with contextlib.suppress(PeerError):
            self.ask(lambda: self._store.compare_set("generation", self._generation, str(int(self._generation) + 1)))

    def ask(self, call: Callable[[], T]) -> T:
        """Make a call to the store."""
        try:
            return _begin(call).result(max(_LEAST_ANSWER_SECONDS, 2 * self._limits.silence_seconds))
        except (api.RendezvousError, RuntimeError, OSError) as error:
            if isinstance(self._where, Path):
                raise PeerError(f"The file {self._where} fails as a rendezvous: {error} Name a new one.") from error
            raise PeerError(
                f"The rendezvous at {self._where} is gone, or something else has that port. To resume from the last "
                "checkpoint, start the command again on the machines that are left, with one of them in --join."
            ) from error

    def _check_going_on(self) -> None:
        if self.ask(lambda: self._store.get("generation")).decode() != self._generation:
            raise Ended

    def _open(self, timeout: timedelta) -> dist.Store:
        if isinstance(where := self._where, Path):
            store: dist.Store = self.ask(lambda: dist.FileStore(str(where), -1))
            store.set_timeout(timeout)
            return store
        if listener := listen(where):
            self.is_host = True
            self._server = dist.TCPStore(
                resolve(where), where.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        advice = f"Start the same command on {where.host}, and let TCP port {where.port} through its firewall."
        _, address = self.route = reach(where, advice)
        return self.ask(lambda: dist.TCPStore(address, where.port, timeout=timeout))


class Board:
    """Where the machines of one round post JSON values. `place` is this one's, in the rendezvous' own order."""

    def __init__(self, rendezvous: Rendezvous, store: dist.Store, place: int, size: int) -> None:
        self._ask, self._store, self.place, self.size = rendezvous.ask, store, place, size

    def post(self, topic: str, value: Any) -> None:
        self._ask(lambda: self._store.set(f"{topic}/{self.place}", json.dumps(value)))

    def read(self, topic: str, seconds: float = 0, places: list[int] | None = None) -> list[Any] | None:
        """The values of all machines, or None if one is still missing after `seconds`."""
        keys, deadline = [f"{topic}/{place}" for place in places or range(self.size)], time.monotonic() + seconds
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


def _begin(call: Callable[[], T]) -> Future[T]:
    future = Future[T]()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future

"""The actor on each node. The driver says again and again what should be running, and hears how it is going."""

import os
import selectors
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from oddfleet.launch import bootstrap
from oddfleet.launch.cluster.parcel import Parcel, unpack
from oddfleet.launch.fork_server import ForkServer
from oddfleet.launch.machine import Machine
from oddfleet.launch.rounds import Report, Round
from oddfleet.launch.store import store_variables

RESULT = "oddfleet-result"
"""The attachment in which the main rank leaves what the driver is to return."""
_PIPE_BYTES = 1 << 20  # No pipe holds more.


@dataclass(frozen=True)
class Order:
    """Without a round, the node is to be idle."""

    round: Round | None = None
    index: int = 0
    stop: str = ""
    """A reason for the ranks to save and exit."""


@dataclass(frozen=True)
class Answer:
    round: Round | None
    report: Report
    gpus: tuple[str, ...]
    output: tuple[bytes, bytes]
    """Standard output and error, since the last answer."""
    result: bytes = b""


class _Output:
    """A pipe whose content waits in memory for the driver. With a file, a full disk would fail the script's `print`."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self.file = os.fdopen(writing, "wb")
        self._reader = os.fdopen(reading, "rb", buffering=0)
        self._chunks: list[bytes] = []
        self._lock = threading.Lock()
        threading.Thread(target=self._collect, daemon=True).start()

    def take(self) -> bytes:
        """All that has been written since the last call."""
        with self._lock:
            chunks, self._chunks = self._chunks, []
            return b"".join([*chunks, self._reader.read(_PIPE_BYTES) or b""])

    def _collect(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._reader, selectors.EVENT_READ)
        while True:
            selector.select()
            with self._lock:
                chunk = self._reader.read(_PIPE_BYTES)
                if chunk == b"":
                    return
                self._chunks.append(chunk or b"")  # None if `take` came first.


class Node:
    def __init__(self, parcel: Parcel, cores: int, gpus: int, backend: str | None) -> None:
        """Ray has reserved so many `gpus`. It counts those of any make, also where torch has no kernels for them."""
        self._scratch = tempfile.TemporaryDirectory(prefix="oddfleet-")
        program, folder, code = unpack(parcel, Path(self._scratch.name))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(code)]))
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's value is for the whole actor.
        # Not Ray's own logs, which drop repeated lines, and the last ones of a job.
        self._stdout, self._stderr = _Output(), _Output()
        self._forks = ForkServer(bootstrap.__name__, folder=folder, stdout=self._stdout.file, stderr=self._stderr.file)
        self._machine = Machine(self._forks, program, cores, backend)
        self._round: Round | None = None
        # Both imports of torch end here, since the node would seem lost during a later one.
        from oddfleet.accelerator import usable_gpus

        # Ray hides no GPU from an actor that has reserved none.
        self._gpus = tuple(usable_gpus()[:gpus]) if gpus else ()
        self._forks.reap()

    def host_store(self, address: str) -> int:
        return self._machine.host_store(address)

    def follow(self, order: Order) -> Answer:
        if order.round != self._round:
            if self._round:
                self._machine.end()
            if order.round:
                self._machine.start(order.round, order.index, store_variables(order.round.address, order.round.port))
            self._round = order.round
        if order.stop:
            self._machine.stop(order.stop)
        report, path, result = self._machine.report(), Path(self._scratch.name, RESULT), b""
        if not report.running and path.exists():
            result = path.read_bytes()
            path.unlink()
        return Answer(self._round, report, self._gpus, (self._stdout.take(), self._stderr.take()), result)

    def close(self) -> Answer:
        answer = self.follow(Order())
        self._forks.close()
        self._scratch.cleanup()
        return answer

"""A process that imports torch once, and forks a fresh worker whenever its rank asks for one.

A rank can't fork them itself, since threads and CUDA don't survive a fork, and importing anew takes seconds. The
nursery ends its workers when its socket closes, so none outlives a rank that was killed. Only Linux can fork a process
that has loaded torch, so elsewhere each worker imports it for itself.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, Self

from oddfleet.spec.errors import Error

_WORKER = "oddfleet.bench.worker"
_MESSAGE_BYTES = 256
_DEFAULTS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Or an import that asks for a GPU would start CUDA before the fork.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "KINETO_LOG_LEVEL": "6",
}


class Child(NamedTuple):
    pid: int
    connection: Connection


class Nursery:
    """The rank's end. It starts at once, with this process's present environment."""

    def __init__(self, model: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), model],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is for the figures.
                pass_fds=[theirs.fileno()],
                env=_DEFAULTS | dict(os.environ),
            )
        self._has_forked = False

    def fork(self) -> Child:
        ours, theirs = socket.socketpair()
        with theirs:
            pid = self._ask(None, [theirs.fileno()])
        self._has_forked = True
        return Child(pid, Connection(ours.detach()))

    def end(self, child: Child) -> int:
        """Kill it if it still runs. Returns its exit status, or the negative number of the signal that ended it."""
        status = self._ask(child.pid, [])
        child.connection.close()
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        if not self._has_forked:  # It may be seconds from the end of its imports.
            self._process.kill()
        self._process.wait()

    def _ask(self, request: int | None, descriptors: list[int]) -> int:
        try:
            socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
            return int(self._socket.recv(_MESSAGE_BYTES))
        except (OSError, ValueError):
            raise Error("The process that starts the contenders has died. Check this machine's memory.") from None


def _serve(rank: socket.socket, model: str) -> None:
    children: set[int] = set()
    with contextlib.suppress(OSError):
        while (request := socket.recv_fds(rank, _MESSAGE_BYTES, 1))[0]:
            if descriptors := request[1]:
                if (answer := os.fork()) == 0:
                    rank.close()
                    _become(model, descriptors[0])
                os.close(descriptors[0])
                children.add(answer)
            else:
                children.remove(pid := int(request[0]))
                answer = _end(pid)
            rank.sendall(str(answer).encode())
    for pid in children:
        _end(pid)


def _become(model: str, descriptor: int) -> NoReturn:
    try:
        _load(model).obey(Connection(descriptor))
    finally:
        os._exit(1)


@functools.cache
def _load(model: str) -> Any:
    worker = importlib.import_module(_WORKER)
    worker.preload(model)
    return worker


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The rank gets Ctrl-C too, and closes the socket.
    gc.disable()
    if sys.platform == "linux":
        _load(sys.argv[2])
    gc.freeze()  # Or a worker's collections would walk all that was imported, and so copy its pages.
    gc.enable()
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # Unloading torch takes a second.

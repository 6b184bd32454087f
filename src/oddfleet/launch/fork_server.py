"""A process that imports torch once, and forks a fresh rank or worker on request. Imports are most of a start.

It starts no thread and touches no GPU, since neither survives a fork. Only Linux can fork a process that has loaded
torch, so elsewhere each child imports it for itself.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from oddfleet.config.errors import Error

_DEFAULTS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Or an import that asks for a GPU would start CUDA before the fork.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
Output = IO[bytes] | int | None


class ForkServer:
    """The client's end. The children inherit this folder, this output and this environment.

    The server calls `preload(*arguments)` of `module` once, and each child calls its `forked(request, descriptors)`.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        folder: Path | None = None,
        stdout: Output = None,
        stderr: Output = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), module, *arguments],
                cwd=folder,
                env={**_DEFAULTS, **(env or {}), **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Out of Ctrl-C's reach.
            )
        self.pid = self._process.pid
        self._has_dependants = False

    def fork(self, request: Any = None, descriptors: Sequence[int] = (), process_group: int | None = None) -> int:
        """Returns the child's id. Unless it joins a process group, it ends with the client, even a killed one."""
        self._has_dependants |= process_group is None
        return int(self._ask({"fork": request, "group": process_group}, descriptors))

    def reap(self) -> dict[int, int]:
        """The return codes of those that have ended since the last call. Until then, their ids are not reused."""
        return dict(self._ask({"reap": None}))

    def end(self, pid: int) -> int:
        """Kill a child if it still runs. Returns its exit status, or the negative number of its signal."""
        return int(self._ask({"end": pid}))

    def close(self) -> None:
        self._socket.close()
        if not self._has_dependants:  # It has nothing to end first, and may be seconds from the end of its imports.
            self._process.kill()
        self._process.wait()

    def _ask(self, message: object, descriptors: Sequence[int] = ()) -> Any:
        try:
            _send(self._socket, message, descriptors)
            answer, _ = _receive(self._socket)
        except (OSError, ValueError):
            raise Error(
                f"The process that starts the ranks on {socket.gethostname()} has died. Check that machine's memory, "
                "and that it can import torch."
            ) from None
        return answer


def _send(line: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(line, [b" "], descriptors)
    line.sendall(json.dumps(message).encode() + b"\n")


def _receive(line: socket.socket) -> tuple[Any, list[int]]:
    """The two ends take turns, so a buffer can't read ahead into the next message."""
    _, descriptors, _, _ = socket.recv_fds(line, 1, 1)
    with line.makefile("rb") as reader:
        return json.loads(reader.readline()), descriptors


def _serve(client: socket.socket) -> tuple[Any, list[int]]:
    """Returns only in a new child, with its request and its descriptors."""
    dependants: set[int] = set()
    answer: object
    with contextlib.suppress(OSError, ValueError), client:  # The client has gone.
        while True:
            message, descriptors = _receive(client)
            if "reap" in message:
                answer = ended = _reap()
                dependants -= {pid for pid, _ in ended}
            elif "end" in message:
                dependants.discard(message["end"])
                answer = _end(message["end"])
            else:
                answer = pid = os.fork()
                if message["group"] is None:
                    dependants.add(pid)
                else:
                    with contextlib.suppress(OSError):  # Both do so, since either may come first.
                        os.setpgid(pid, message["group"])
                if pid == 0:
                    return message["fork"], descriptors
                for descriptor in descriptors:
                    os.close(descriptor)
            _send(client, answer)
    for pid in dependants:
        _end(pid)
    os._exit(0)  # Unloading torch takes a second.


def _reap() -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(descriptor: str, module: str, *arguments: str) -> None:
    gc.disable()
    if sys.platform == "linux":
        import_module(module).preload(*arguments)
    gc.freeze()  # Or a child's collections would walk all that was imported, and so copy its pages.
    gc.enable()
    request, descriptors = _serve(socket.socket(fileno=int(descriptor)))
    import_module(module).forked(request, descriptors)


if __name__ == "__main__":
    main(*sys.argv[1:])

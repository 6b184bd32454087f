"""A process that imports torch once, and forks a machine's ranks in every round. Imports are most of a restart.

It starts no thread and touches no GPU, since neither survives a fork. Only Linux can fork a process that has loaded
torch, so elsewhere each rank starts a Python of its own.
"""

import contextlib
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from oddfleet.launch import bootstrap
from oddfleet.spec.errors import Error

_PRELOADED = ("oddfleet.engine.trainer", "torch._dynamo")  # Every optimizer imports the second.
_DEFAULTS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Or an import that asks for a GPU would start CUDA before the fork.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
Output = IO[bytes] | None


class Forks:
    """The launcher's end. The ranks inherit this folder and this output."""

    def __init__(self, folder: Path | None = None, stdout: Output = None, stderr: Output = None) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                cwd=folder,
                env=_DEFAULTS | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Out of Ctrl-C's reach.
            )
            self._line = ours.makefile("rwb")
        self.pid = self._process.pid

    def start(self, program: Sequence[str], env: Mapping[str, str], process_group: int) -> int:
        """Returns the new process's id."""
        return int(self._ask({"program": list(program), "env": dict(env), "group": process_group}))

    def reap(self) -> dict[int, int]:
        """The return codes of those that have ended since the last call. Until then, their ids are not reused."""
        return dict(self._ask(None))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._line.close()

    def _ask(self, request: object) -> Any:
        try:
            self._line.write(json.dumps(request).encode() + b"\n")
            self._line.flush()
            return json.loads(self._line.readline())
        except (OSError, ValueError):
            raise Error(
                f"The process that starts the ranks on {socket.gethostname()} has died. Check that machine's memory, "
                "and that it can import torch."
            ) from None


def _serve(descriptor: int) -> dict[str, Any]:
    """Returns only in a new rank, with its request."""
    with contextlib.suppress(OSError), socket.socket(fileno=descriptor) as launcher, launcher.makefile("rb") as lines:
        for request in map(json.loads, lines):
            if request is None:
                answer: object = _reap()
            elif pid := os.fork():
                answer = pid
                with contextlib.suppress(OSError):  # The child does so too, since either may come first.
                    os.setpgid(pid, request["group"])
            else:
                os.setpgid(0, request["group"])
                return dict(request)
            launcher.sendall(json.dumps(answer).encode() + b"\n")
    os._exit(0)


def _reap() -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


def _become_rank(program: Sequence[str], env: Mapping[str, str]) -> None:
    os.environ.update(env)
    if "torch" not in sys.modules:
        os.execv(sys.executable, bootstrap.python_command(program))
    import numpy
    import torch

    # What the imports would have done in a new process.
    torch.set_num_threads(int(env["OMP_NUM_THREADS"].partition(",")[0]))
    torch.default_generator.seed()
    numpy.random.seed()
    bootstrap.main(program)


if __name__ == "__main__":
    gc.disable()
    for _name in _PRELOADED if sys.platform == "linux" else ():
        importlib.import_module(_name)
    gc.freeze()  # Or a rank's collections would walk all that was imported, and so copy its pages.
    gc.enable()
    _request = _serve(int(sys.argv[1]))
    _become_rank(_request["program"], _request["env"])

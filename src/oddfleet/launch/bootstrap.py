"""Runs a script or module as `python` would, but hands an uncaught exception to the launcher in place of printing it.

Without this, one failure would print a traceback on every rank, and the first cause would drown among them.
"""

import atexit
import builtins
import contextlib
import io
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import psutil

from oddfleet.launch.failure import exit_on_ctrl_c, from_exception, hand_over


def python_command(program: Sequence[str]) -> list[str]:
    """The command that runs `program` through this module: `[SCRIPT, ARG…]` or `["-m", MODULE, ARG…]`."""
    # -P keeps the user's files from shadowing what this module imports.
    return [sys.executable, "-P", "-m", "oddfleet.launch.bootstrap", *program]


def _run_script(script: str, arguments: Sequence[str]) -> None:
    # Not runpy.run_path, which takes `__main__` away again before threads and exit handlers are done with it.
    path = Path(script).absolute()
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=str(path), __loader__=SourceFileLoader("__main__", str(path)), __builtins__=builtins)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _run_module(name: str, arguments: Sequence[str]) -> None:
    sys.argv = [name, *arguments]
    sys.path.insert(0, str(Path.cwd()))
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _without_own_frames(frames: TracebackType | None) -> TracebackType | None:
    own_files = {__file__, exit_on_ctrl_c.__code__.co_filename, runpy.run_module.__code__.co_filename}
    while frames and frames.tb_frame.f_code.co_filename in own_files:
        frames = frames.tb_next
    return frames


def _end_detached_children() -> None:
    """The reaper can't tell that a child outside the ranks' process group is ours once its parent is gone."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(child.pid) != os.getpgrp():
                child.terminate()


def main(program: Sequence[str]) -> None:
    atexit.register(_end_detached_children)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Whole lines: ranks don't write into each other's, and one that is killed has lost none.
            stream.reconfigure(line_buffering=True, write_through=False)
    try:
        if program[0] == "-m":
            exit_on_ctrl_c(lambda: _run_module(program[1], program[2:]))
        else:
            exit_on_ctrl_c(lambda: _run_script(program[0], program[1:]))
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            raise
        failure = from_exception(error.with_traceback(_without_own_frames(error.__traceback__)))
        if not hand_over(failure):
            print(failure.describe(), file=sys.stderr)
        sys.exit(failure.status)


def preload() -> None:
    """For a fork server."""
    from oddfleet import torch_compat
    from oddfleet.engine import trainer  # noqa: F401

    torch_compat.import_dynamo()


def forked(request: Mapping[str, Any], _descriptors: Sequence[int]) -> None:
    """Become a rank, in a fork server's child."""
    os.environ.update(request["env"])
    if "torch" not in sys.modules:
        os.execv(sys.executable, python_command(request["program"]))
    import numpy
    import torch

    # What the imports would have done in a new process.
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    torch.default_generator.seed()
    numpy.random.seed()
    main(request["program"])


if __name__ == "__main__":
    main(sys.argv[1:])

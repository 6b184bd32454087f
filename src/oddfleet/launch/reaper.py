"""A small process that clears up after a launch, even if the launcher is killed.

The reaper leads the process group that all ranks join, and reads from a pipe that only the launcher holds. When the
pipe closes, for whatever reason, it ends the group and its descendants, runs the commands that it was given, and
removes its folder. The group is not the terminal's, so Ctrl-C reaches the launcher alone.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

_TERMINATE_SECONDS = 3.0
_KILL_SECONDS = 10.0


class Reaper:
    """The launcher's end. Make one with `start_reaper`."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.folder = folder
        self.group = process.pid
        self._process = process
        self._children: list[subprocess.Popen[bytes]] = []

    def start(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, stdout: int | None = None
    ) -> subprocess.Popen[bytes]:
        """Starts a process that won't outlive the launch."""
        # The same session, since Linux compares nice values only inside one. No input, since reading the terminal
        # would stop the whole group.
        child = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=stdout, process_group=self._process.pid
        )
        self._children.append(child)
        return child

    def run_afterwards(self, command: Sequence[str]) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(list(command)).encode() + b"\n")
        self._process.stdin.flush()

    def signal_all(self, number: signal.Signals) -> None:
        os.killpg(self._process.pid, number)

    def dismiss(self) -> None:
        self._process.communicate()
        for child in self._children:
            child.kill()  # Does nothing, unless someone killed the reaper.
            child.wait()


@contextlib.contextmanager
def start_reaper(parent: str | None = None) -> Iterator[Reaper]:
    """On leaving the block, all that the reaper started is gone, and so is its folder in `parent`."""
    folder = Path(tempfile.mkdtemp(prefix="oddfleet-", dir=parent))
    command = [sys.executable, "-P", "-m", "oddfleet.launch.reaper", str(folder)]
    reaper = Reaper(subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0), folder)
    try:
        yield reaper
    finally:
        reaper.dismiss()


def _wards() -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if pid != os.getpid() and os.getpgid(pid) == os.getpid():
                process = psutil.Process(pid)
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _end(processes: set[psutil.Process], number: signal.Signals, seconds: float) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _keep_watch(folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    commands = [json.loads(line) for line in sys.stdin]
    wards = _wards()
    _end(wards, signal.SIGTERM, _TERMINATE_SECONDS)
    _end(wards | _wards(), signal.SIGKILL, _KILL_SECONDS)
    for command in commands:
        subprocess.run(command, capture_output=True, check=False)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # Whatever was forked meanwhile, and the reaper itself.


if __name__ == "__main__":
    _keep_watch(sys.argv[1])

import socket
import subprocess
import sys

_AS_ON_A_MAC = """
import runpy, sys, multiprocessing.connection, subprocess
sys.platform = "darwin"
runpy.run_module("oddfleet.launch.fork_server", run_name="__main__")
"""


def test_outside_linux_torch_is_not_imported_before_a_fork():
    ours, theirs = socket.socketpair()
    ours.close()
    with theirs:
        command = [
            sys.executable,
            "-X",
            "importtime",
            "-c",
            _AS_ON_A_MAC,
            str(theirs.fileno()),
            "oddfleet.tools.bench.worker",
            "gpt",
        ]
        done = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "oddfleet.config.errors" in imported
    assert "torch" not in imported

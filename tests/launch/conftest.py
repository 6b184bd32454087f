import subprocess

import pytest

from tests.launch.scripts import ODDFLEET


@pytest.fixture
def start():
    """Starts `oddfleet` in a process group of its own, as a shell does, and kills it if the test leaves it running."""
    processes = []

    def start(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen([*ODDFLEET, *arguments], text=True, process_group=0, **pipes | options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()

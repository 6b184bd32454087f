import subprocess
import sys

import pytest

from tests.launch.scripts import ODDFLEET

# For scripts that never meet: hosting their store would cost each test an import of torch.
WITHOUT_STORE = [
    sys.executable,
    "-c",
    "from oddfleet import cli; from oddfleet.launch.endpoint import LoopbackStore; "
    "LoopbackStore.serve = lambda _: None; cli.main()",
]


@pytest.fixture
def start():
    """Starts `oddfleet` in a process group of its own, as a shell does, and kills it if the test leaves it running."""
    processes = []

    def start(*arguments, store=True, **options):
        command = [*(ODDFLEET if store else WITHOUT_STORE), *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, text=True, process_group=0, **pipes | options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()

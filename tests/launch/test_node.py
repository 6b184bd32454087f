import subprocess
import sys

from oddfleet.launch.cluster.node import _Output


def test_output_needs_no_disk_and_all_of_it_arrives_without_being_asked_for():
    output = _Output()
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); print('x' * 3_000_000)"
    with output.file:
        subprocess.run([sys.executable, "-c", script], stdout=output.file, check=True)
        assert output.take() == b"x" * 3_000_000 + b"\n"
        assert output.take() == b""

import subprocess
import sys

import pytest

from oddfleet import __version__

EVERY_HELP = """
import contextlib, sys, typer
from oddfleet import cli

for command in [[], *([name] for name in typer.main.get_command(cli.build_app()).commands)]:
    with contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
sys.exit("torch" in sys.modules)
"""


def test_no_help_imports_torch():
    result = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Usage:") >= 5


def test_version(oddfleet):
    assert oddfleet("--version") == (0, f"oddfleet {__version__}\n", "")


def test_no_arguments_show_the_help(oddfleet):
    assert oddfleet() == oddfleet("--help")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "frobnicate"),
        ("run", "oddfleet run --help"),
        ("run --rank 2 script.py", "--rank"),
        ("run --ranks two script.py", "--ranks"),
        ("run missing.py", "There is no file missing.py"),
        ("emulate", "oddfleet emulate --help"),
        ("bench --rounds 0", "--rounds"),
        ("bench --devices cpu,gpu", "'gpu' in --devices is not a device"),
        ("probe --devices cuda:99", "--devices names cuda:99"),
        ("probe --out .", "Can't save to ."),
        ("probe --out missing/fleet.json", "Can't save to missing/fleet.json"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(oddfleet, line, message):
    status, out, err = oddfleet(*line.split())
    assert (status, out) == (2, "")
    assert err.startswith("Error: ")
    assert message in err
    assert len(err.splitlines()) <= 2


@pytest.mark.parametrize("line", ["--debug run missing.py", "run --debug missing.py"])
def test_debug_adds_the_traceback(oddfleet, line):
    status, _, err = oddfleet(*line.split())
    assert status == 2
    assert err.startswith("Traceback")
    assert err.splitlines()[-1].startswith("Error: There is no file")

"""Writing small scripts for ranks, and watching their processes."""

import sys
import textwrap
import time

import psutil

ODDFLEET = [sys.executable, "-m", "oddfleet"]
PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path

rank, here = int(os.environ["RANK"]), Path(__file__).parent

def note(name, value=None):
    draft = here / f"draft-{os.getpid()}"
    draft.write_text(json.dumps(value))
    draft.replace(here / name)

def wait_for(name):
    while not (here / name).exists():
        time.sleep(0.01)
"""


def write_script(folder, body):
    """A script that knows its `rank`, and can `note` a value in its folder or `wait_for` another rank's note."""
    path = folder / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return str(path)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]

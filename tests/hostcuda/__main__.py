import os
import sys

from tests import hostcuda

if reason := hostcuda.why_unavailable():
    sys.exit(f"Nothing was run: {reason}.")
if len(sys.argv) < 2:
    sys.exit("Name a script: python -m tests.hostcuda SCRIPT [ARG ...]")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | hostcuda.environment())

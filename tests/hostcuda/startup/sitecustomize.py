"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.hostcuda import AroundTorch

del sys.path[0]
sys.meta_path.insert(0, AroundTorch())

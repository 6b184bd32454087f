import signal

import pytest

from oddfleet.launch.failure import exit_on_ctrl_c
from oddfleet.launch.local import run_local
from tests.launch.scripts import write_script

SWALLOWS = """
import signal
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("module", "status"), [("torch", 130), ("users_own", 0)])
def test_only_torchs_import_may_not_swallow_ctrl_c(tmp_path, module, status):
    (tmp_path / f"{module}.py").write_text(SWALLOWS)
    assert run_local([write_script(tmp_path, f"import {module}")], ["cpu"]).status == status


@pytest.mark.thorough
def test_an_error_that_ctrl_c_caused_counts_as_ctrl_c():
    def work():
        raise ImportError from KeyboardInterrupt()

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit, match="130"):
        exit_on_ctrl_c(work)
    assert signal.getsignal(signal.SIGINT) is handler

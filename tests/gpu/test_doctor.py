import contextlib
import io
import json
import subprocess
import sys

import pytest
import torch

from oddfleet import Error
from oddfleet.layouts.base import NAMES
from oddfleet.state.update import Updater
from oddfleet.tools import doctor
from tests.ranks import needs_the_stand_in, on_ranks, rank

CHECKS = ["versions", "kernels", "bf16", "links", *(f"layout {name}" for name in NAMES), "retry"]


def run_doctor(prints_json, sabotage=None):
    if sabotage:
        sabotage()
    output, error = io.StringIO(), None
    with contextlib.redirect_stdout(output):
        try:
            doctor.main(prints_json=prints_json, on_each_machine=False)
        except Error as raised:
            error = str(raised)
    return output.getvalue(), error


@pytest.mark.thorough
@needs_the_stand_in
def test_a_healthy_fleet_passes_and_its_old_gpu_gets_advice():
    devices, variables = ["cuda:0", "cuda:1", "cpu"], {"HOSTCUDA_CC": "8.9,7.5"}
    (text, error), *others = on_ranks(3, run_doctor, True, devices=devices, variables=variables)
    assert [error, *others] == [None, ("", None), ("", None)]
    checks = {each["check"]: each for each in json.loads(text)["checks"]}
    assert list(checks) == CHECKS
    assert all(each["status"] == "passed" for name, each in checks.items() if name not in ("bf16", "links"))
    assert "Ranks 0 and 1 use NCCL" in checks["links"]["text"]
    assert checks["bf16"]["status"] == "warning"
    assert "fp16" in checks["bf16"]["fix"]
    assert [each["capability"] for each in checks["versions"]["facts"]] == [89, 75, 0]


def break_a_kernel_and_an_update():
    def refuse(*_, **__):
        raise RuntimeError("no kernel image is available")

    doctor.NAMES = ("data",)
    if rank() == 1:
        torch.nn.functional.conv2d = refuse
        clip = Updater.clip
        Updater.clip = lambda self, *arguments: clip(self, *arguments[:-1], 0)


def test_what_fails_on_one_rank_is_named_and_the_other_checks_go_on():
    (text, error), (_, other_error) = on_ranks(2, run_doctor, False, break_a_kernel_and_an_update)
    assert error == other_error
    assert all(name in error for name in ("kernels", "layout data", "retry")), text
    assert "links" not in error
    assert all(words in text for words in ("FAILED   kernels", "no kernel image", "Fix: Don't train with this layout"))


@pytest.mark.thorough
@needs_the_stand_in
@pytest.mark.parametrize(("devices", "status"), [("cuda:0", 0), ("cuda:0,cuda:9", 1)])
def test_the_command(devices, status):
    command = [sys.executable, "-m", "tests.hostcuda", "-m", "oddfleet", "doctor", "--json", "--devices", devices]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert bool(done.returncode) == status
    assert [each["check"] for each in json.loads(done.stdout)["checks"]] == (["devices"] if status else CHECKS)

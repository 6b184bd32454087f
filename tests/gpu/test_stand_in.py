"""The stand-in has the rules on which the other tests rely."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

from oddfleet.comm.connect import connect
from oddfleet.comm.group import BACKGROUND, BLOCKING
from tests.hostcuda import runtime
from tests.ranks import assert_refused, distributed, needs_the_stand_in, outcomes, rank

pytestmark = needs_the_stand_in


@distributed("cuda:0", HOSTCUDA_MEMORY="1e6")
def test_devices_do_not_mix_and_memory_runs_out():
    ones = torch.ones(1000, device="cuda")
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(1000, device=other)
    assert torch.cuda.memory_allocated() == 4000
    with pytest.raises(torch.OutOfMemoryError):
        ones.repeat(250)
    del ones
    assert torch.cuda.mem_get_info() == (10**6, 10**6)


@distributed("cuda:0", HOSTCUDA_FLOPS="1")
def test_the_host_runs_ahead_of_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    matrix, syncs = torch.ones(10, 10, device="cuda"), runtime.host_syncs()
    start.record()
    matrix @ matrix
    end.record()
    assert (end.query(), runtime.host_syncs()) == (False, syncs)
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)


@distributed("cuda:0")
def test_a_copy_that_does_not_block_shows_only_after_a_wait():
    copy = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1] * 4


def launch_crossed(same_communicator):
    with connect() as group, group.call("a test"):
        pair = group if same_communicator else group.among([0, 1]) if rank() < 2 else None
        launches = [(group, BLOCKING, 2), (pair, BACKGROUND, 3)]
        launches = [each for each in (launches if rank() else launches[::-1]) if each[0]]
        works = [
            among.process_group(name).all_reduce(torch.ones(size, device="cuda")) for among, name, size in launches
        ]
        for work in works:
            group.wait(work)


@pytest.mark.parametrize("same_communicator", [True, False])
def test_two_orders_of_collectives_are_an_error(same_communicator):
    devices, variables = ["cuda:0", "cuda:1", "cuda:2"], {"HOSTCUDA_PATIENCE": "1"}
    assert_refused(outcomes(3, launch_crossed, same_communicator, devices=devices, variables=variables), "one order")


@distributed("mps")
def test_mps_has_no_float64_and_gloo_takes_none_of_its_tensors():
    ones = torch.ones(2, device="mps")
    with pytest.raises(TypeError, match="float64"):
        ones.double()
    with pytest.raises(RuntimeError, match="unsupported device type mps"):
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1).allreduce([ones], dist.AllreduceOptions())


@pytest.mark.thorough
def test_a_script_and_the_ranks_that_it_starts_run_on_it(tmp_path):
    script = """
        import sys, torch
        from oddfleet.launch.local import run_local
        print(sys.argv[1], torch.cuda.device_count(), flush=True)
        if sys.argv[1] == "launcher":
            sys.exit(run_local([__file__, "rank"], ["cuda:1"]).status)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "tests.hostcuda", tmp_path / "script.py", "launcher"]
    assert (
        subprocess.check_output(command, env=os.environ | {"HOSTCUDA_GPUS": "3"}, text=True) == "launcher 3\nrank 3\n"
    )

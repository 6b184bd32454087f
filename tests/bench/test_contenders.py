from oddfleet.launch.local import run_local
from tests.launch.scripts import write_script

SAME_WORK = """
from contextlib import ExitStack
from dataclasses import replace

import torch, torch.distributed as dist

from oddfleet.bench.contenders import Arena, alone, find_contender
from oddfleet.bench.workload import make_workload

dist.init_process_group("gloo")
workload, models = make_workload("gpt", rows=4, length=8), []

def build():
    models.append(workload.build().double())
    return models[-1]

with ExitStack() as cleanup:
    arena = Arena(replace(workload, build=build), torch.device("cpu"), rank, 2, cleanup)
    for contender in [alone, *map(find_contender, ["ddp", "ddp-1mb", "oddfleet"])]:
        step = contender(arena)
        step(0), step(1)
if rank == 0:
    assert not torch.equal(models[0].head.weight, workload.model().double().head.weight)
    for model in models[1:]:
        torch.testing.assert_close(model.head.weight, models[0].head.weight, atol=1e-9, rtol=0)
dist.destroy_process_group()
"""


def test_contenders_do_the_same_work(tmp_path):
    outcome = run_local([write_script(tmp_path, SAME_WORK)], ["cpu", "cpu"])
    assert outcome.status == 0, outcome.failure.describe()

"""Contenders can be compared only if they do the same work, so each must end with plain PyTorch's weights."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import oddfleet
from oddfleet.recipes.models.language import GPT, MoEGPT
from oddfleet.recipes.models.vision import ResNet
from oddfleet.tools.bench.baselines import Bench
from oddfleet.tools.bench.options import Setup, find_contender
from oddfleet.tools.bench.worker import barrier, enter, join_world, tcp_bytes_sent
from oddfleet.tools.bench.workload import Workload, make_workload
from tests.ranks import distributed, rank
from tests.tools.bench import hub

SETUP = Setup(rows=4, length=8, optimizer="nesterov", dtype="float64", shares=(1, 1))
CPU = torch.device("cpu")


def gpt(width=16, **changes):
    return Workload(replace(SETUP, **changes), lambda: GPT(32, 8, layers=4, heads=2, width=width), (8,), 32)


def bench_for(name, workload, **options):
    place = (0, 1) if name == "alone" else (rank(), dist.get_world_size())
    return Bench(workload, CPU, *place, **options)


def trained(name, workload, steps=2, **options):
    """The parameters that this rank has, by name."""
    models = []

    def build():
        models.append(workload.build())
        return models[-1]

    bench = bench_for(name, replace(workload, build=build), **options)
    with bench.cleanup:
        runner = enter(bench, find_contender(name))
        for step in range(steps):
            runner.step(workload.batch(step))
        if name.startswith("oddfleet"):
            return runner.trainer.state_dict()
    own = set(runner.model.parameters())
    parameters = {key: value for model in models for key, value in model.named_parameters() if value in own}
    return {key: getattr(value, "full_tensor", value.detach)() for key, value in parameters.items()}


def assert_same_work(workload, names, atol=1e-11):
    expected, start = trained("alone", workload), workload.model().state_dict()
    assert max((expected[key] - start[key]).abs().max() for key in expected) > 1e4 * atol
    for name in names:
        found = trained(name, workload)
        everywhere = [None] * dist.get_world_size()
        dist.all_gather_object(everywhere, set(found))
        assert set().union(*everywhere) >= expected.keys(), name
        for key in found.keys() & expected.keys():
            torch.testing.assert_close(found[key], expected[key], atol=atol, rtol=0, msg=f"{name}: {key}")


def check_bytes(name, excess=1.0):
    workload = gpt(width=64, rows=32, dtype="float32")
    bench = bench_for(name, workload)
    with bench.cleanup:
        runner = enter(bench, find_contender(name))
        for step in range(3):
            barrier()
            before, cost = tcp_bytes_sent(), runner.step(workload.batch(step))
            barrier()
        if before is not None:
            assert tcp_bytes_sent() - before == pytest.approx(excess * cost.bytes_sent, rel=0.05), name


def check_phases(name, **changes):
    ended, workload = [], gpt(**changes)
    bench = bench_for(name, workload, observer=ended.append)
    with bench.cleanup:
        runner = enter(bench, find_contender(name))
        cost = runner.step(workload.batch(0))
    assert not cost.skipped, name
    assert all(cost.phase_seconds[phase] > 0 for phase in ("forward", "backward", "optimizer", "wait")), name
    assert list(dict.fromkeys(ended)) == ["build", "forward", "backward", "optimizer"], name


@distributed(2)
def test_on_two_ranks(tmp_path):
    join_world("test", rank(), 2, "gloo", 100)
    fsdp = ["fsdp2", "fsdp2:keep=forward,prefetch=both", "fsdp2:offload=true,prefetch=none,activations=recompute"]
    assert_same_work(gpt(), ["oddfleet=sharded", "ddp", "ddp-1mb:activations=recompute", *fsdp, "gpipe", "1f1b", "zbv"])
    for model in ("llama", "bert", "vit"):
        workload = make_workload(replace(SETUP, model=hub.folder(tmp_path / str(rank()), model)))
        assert_same_work(workload, ["1f1b", "fsdp2"], atol=1e-9)

    for name in ("ddp", "ddp-fp16", "ddp-powersgd", "1f1b", "zbv:microbatches=2", "gpipe:replicas=2"):
        check_bytes(name)
    check_bytes("fsdp2:keep=forward", excess=1.5)  # Gloo's reduce-scatter is an all-reduce.

    for name in ("oddfleet=data", "oddfleet=pipeline", "ddp", "fsdp2", "zbv"):
        check_phases(name, dtype="float32", precision="fp16")
    check_phases("1f1b", dtype="bfloat16")

    # Blocks that change the shape, buffers, and no values to begin with.
    resnet = Workload(SETUP, lambda: ResNet(3, 8, 5, width=4, depths=(1, 1)), (3, 8, 8), 5)
    tied = make_workload(replace(SETUP, model=hub.folder(tmp_path / str(rank()), "tied")))
    for name in ("oddfleet=sharded", "fsdp2", "1f1b:microbatches=2"):
        for workload in (resnet, tied):
            found = trained(name, workload, steps=1, meta=True)
            assert found or (rank() and name.startswith("oddfleet"))
            assert all(value.isfinite().all() for value in found.values())

    # So few tokens that each rank leaves other experts idle.
    moe = Workload(replace(SETUP, rows=2), lambda: MoEGPT(32, 1, layers=2, heads=2, width=8, experts=6), (1,), 32)
    for name in ("ddp", "fsdp2", "1f1b"):
        assert all(value.isfinite().all() for value in trained(name, moe).values())

    t5 = make_workload(replace(SETUP, model=hub.folder(tmp_path / str(rank()), "t5")))
    for name, workload, words in [
        ("ddp", gpt(rows=1), "a row for each rank"),
        ("zbv", resnet, "2 repeated blocks, too few for 4 stages"),
        ("zbv:replicas=2", resnet, "Use 1f1b or gpipe"),
        ("1f1b:microbatches=3", resnet, "only 2, 4"),
        ("1f1b:replicas=4", resnet, "must divide"),
        ("1f1b", t5, "2 lists of blocks"),
    ]:
        with pytest.raises(oddfleet.Error, match=words):
            trained(name, workload)


@distributed(4)
def test_pipelines_with_ddp_across_their_replicas():
    join_world("test", rank(), 4, "gloo", 100)
    assert_same_work(gpt(), ["1f1b:replicas=2", "gpipe"])

import pytest
import torch

from oddfleet import Error, accelerator
from oddfleet.launch.local import choose_devices


@pytest.fixture
def see(monkeypatch):
    """Has torch see GPUs, each with its problem or with None."""
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return lambda *problems: monkeypatch.setattr(
        accelerator, "visible_gpus", lambda: {f"cuda:{n}": p for n, p in enumerate(problems)}
    )


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ({}, 0, "cpu cpu"),
        ({}, 1, "cuda:0"),
        ({"backend": "nccl"}, 3, "cuda:0 cuda:1 cuda:2"),
        ({"ranks": 3}, 0, "cpu cpu cpu"),
        ({"ranks": 1}, 2, "cuda:0"),
        ({"ranks": 3}, 2, "cuda:0 cuda:1 cpu"),
        ({"devices": "cuda:1, CUDA ,cpu", "ranks": 3}, 2, "cuda:1 cuda:0 cpu"),
        ({"devices": "cuda:0,cuda:0", "backend": "gloo"}, 1, "cuda:0 cuda:0"),
    ],
)
def test_each_rank_gets_a_device(see, flags, gpus, expected):
    see(*[None] * gpus)
    assert choose_devices(**flags) == expected.split()


def test_named_cpu_ranks_need_no_look_at_the_gpus(monkeypatch):
    monkeypatch.setattr(accelerator, "problem_with", pytest.fail)
    assert choose_devices(devices="cpu,cpu") == ["cpu", "cpu"]


def test_a_gpu_that_torch_cannot_use_is_left_out_by_name_or_refused(see, capsys):
    see("torch has no kernels for it.", None)
    assert choose_devices() == ["cuda:1"]
    assert "leaves cuda:0 out: torch has no kernels" in capsys.readouterr().err
    with pytest.raises(Error, match="names cuda:0, but torch has no kernels"):
        choose_devices(devices="cuda:0,cuda:1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ranks": 0}, "at least 1"),
        ({"devices": "cuda:0,cpus"}, "'cpus' in --devices is not a device"),
        ({"devices": ""}, "not a device"),
        ({"devices": "cpu,,cpu"}, "not a device"),
        ({"devices": "cuda:-1"}, "not a device"),
        ({"devices": "cuda:2"}, "names cuda:2, but torch sees cuda:0, cuda:1"),
        ({"devices": "MPS"}, "names mps, but torch sees no Apple GPU"),
        ({"devices": "cpu", "ranks": 2}, "--ranks is 2, but --devices names 1"),
        ({"backend": "mpi"}, "Use gloo or nccl"),
        ({"devices": "cuda:0,cpu", "backend": "nccl"}, "rank 1 has none"),
        ({"ranks": 3, "backend": "nccl"}, "rank 2 has none"),
        ({"devices": "cuda,cuda:0", "backend": "nccl"}, "two ranks on cuda:0"),
    ],
)
def test_bad_flags_are_refused_by_name(see, flags, message):
    see(None, None)
    with pytest.raises(Error, match=message):
        choose_devices(**flags)

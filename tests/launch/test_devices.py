import pytest

from oddfleet import Error
from oddfleet.launch.devices import choose_devices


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
def test_each_rank_gets_a_device(flags, gpus, expected):
    assert choose_devices(**flags, gpus=lambda: gpus) == expected.split()


def test_named_cpu_ranks_need_no_look_at_the_gpus():
    assert choose_devices(devices="cpu,cpu", gpus=pytest.fail) == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ranks": 0}, "at least 1"),
        ({"devices": "cuda:0,cpus"}, "'cpus' in --devices is not a device"),
        ({"devices": ""}, "not a device"),
        ({"devices": "cpu,,cpu"}, "not a device"),
        ({"devices": "cuda:-1"}, "not a device"),
        ({"devices": "cuda:2"}, "names cuda:2, but torch sees cuda:0, cuda:1"),
        ({"devices": "cpu", "ranks": 2}, "--ranks is 2, but --devices names 1"),
        ({"backend": "mpi"}, "Use gloo or nccl"),
        ({"devices": "cuda:0,cpu", "backend": "nccl"}, "rank 1 has none"),
        ({"ranks": 3, "backend": "nccl"}, "rank 2 has none"),
        ({"devices": "cuda,cuda:0", "backend": "nccl"}, "two ranks on cuda:0"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, message):
    with pytest.raises(Error, match=message):
        choose_devices(**flags, gpus=lambda: 2)

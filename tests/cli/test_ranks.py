import os
from unittest import mock

import pytest

from oddfleet import Error
from oddfleet.cli.flags import become_rank

SECOND_HOST = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


@pytest.fixture(autouse=True)
def one_gpu_and_a_private_environment(monkeypatch):
    monkeypatch.setattr("oddfleet.accelerator.visible_gpus", lambda: {"cuda:0": None})
    with mock.patch.dict(os.environ, clear=True):
        yield


def test_one_rank_needs_no_child():
    become_rank(None, None, None, "nccl")
    assert (os.environ["ODDFLEET_DEVICE"], os.environ["ODDFLEET_BACKEND"]) == ("cuda:0", "nccl")
    assert os.environ["GLOO_SOCKET_IFNAME"] in {"lo", "lo0"}


def test_under_torchrun_the_local_rank_picks_the_device():
    os.environ.update(SECOND_HOST)
    become_rank(None, None, None, None)
    assert not {"ODDFLEET_DEVICE", "ODDFLEET_BACKEND", "GLOO_SOCKET_IFNAME"} & os.environ.keys()
    become_rank(None, 4, "cpu,cuda:0", "gloo")
    assert (os.environ["ODDFLEET_DEVICE"], os.environ["ODDFLEET_BACKEND"]) == ("cuda:0", "gloo")


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({}, (2, None, None), "--ranks is 2, but the launcher started 4"),
        ({}, (None, "cpu", None), "--devices names 1, but the launcher started 2"),
        ({}, (None, None, "mpi"), "no backend 'mpi'"),
        ({"WORLD_SIZE": "four"}, (None, None, None), "WORLD_SIZE is 'four'"),
    ],
)
def test_flags_that_disagree_with_the_launcher_are_refused(env, flags, message):
    os.environ.update(SECOND_HOST | env)
    with pytest.raises(Error, match=message):
        become_rank(None, *flags)

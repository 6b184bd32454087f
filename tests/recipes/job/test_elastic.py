"""An elastic run's folder, on ranks that each stand for a machine with its own disk."""

import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from oddfleet.comm.connect import connect
from oddfleet.recipes.job.folder import saved_steps
from oddfleet.recipes.job.request import JobRequest
from oddfleet.recipes.job.resume import copy_records
from tests.ranks import assert_refused, distributed, on_ranks, outcomes, rank
from tests.recipes.job import running

SETTINGS = {"batch_size": 6, "optimizer": "sgd", "lr": 0.01, "steps": 8, "save_every": 2, "keep": 2}


def take_part(root, disks, number, stop_at, flags):
    os.chdir(root / disks[rank()])
    with mock.patch.object(running, "JobRequest", lambda **fields: JobRequest(round=number, **fields)):
        at = {stop_at: running.crash}
        return running.job(Path("run"), root / "text.txt", at=at, **SETTINGS | flags).steps


def test_a_run_outlives_each_of_its_machines_in_turn(tmp_path):
    shutil.copy(random.__file__, tmp_path / "text.txt")
    for disk in "abcd":
        (tmp_path / disk).mkdir()
    outcomes(2, take_part, tmp_path, "ab", 0, 5, {"layout": "data", "shares": "2,1"})
    saved = saved_steps(tmp_path / "b/run")[-1]
    shutil.rmtree(tmp_path / "a")
    # The new main rank has nothing, and gets no further than its first step.
    outcomes(2, take_part, tmp_path, "cb", 1, saved + 1, {"layout": "sharded"})
    assert saved_steps(tmp_path / "c/run") == [saved]
    shutil.rmtree(tmp_path / "b")
    assert_refused(outcomes(2, take_part, tmp_path, "dc", 2, 0, {"seed": 1}), "another run")
    assert on_ranks(2, take_part, tmp_path, "dc", 2, 0, {"layout": "data"}) == [8, 8]

    running.job(tmp_path / "alone", tmp_path / "text.txt", **SETTINGS)
    losses, expected = ([line[1] for line in running.losses(tmp_path / name)] for name in ("d/run", "alone"))
    assert losses == pytest.approx(expected, abs=1e-4)
    assert saved_steps(tmp_path / "c/run") == saved_steps(tmp_path / "d/run") == [6, 8]


@distributed(3)
def test_copied_records_are_the_same_whatever_was_there_and_only_news_travel(tmp_path):
    path, chance = tmp_path / str(rank()) / "metrics.jsonl", random.Random(0)
    path.parent.mkdir()
    whole, sizes = chance.randbytes(1 << 18), (0, 1, 1 << 16, 70_000, 1 << 17, 1 << 18)
    with connect() as group, group.call("test"):
        for _ in range(20):
            contents = [whole[: chance.choice(sizes)] + chance.choice([b"", b"cut"]) for _ in range(3)]
            path.write_bytes(contents[rank()])
            copy_records(group, path.parent, source := chance.randrange(3))
            assert path.read_bytes() == contents[source]
        path.write_bytes(whole + b"new" * (rank() == 0))
        before = group.bytes_sent
        copy_records(group, path.parent)
        assert group.bytes_sent - before < 5000

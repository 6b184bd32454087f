"""Machines whose folder, data or disk is not what the run needs."""

import os
import random
import resource
import shutil
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest

from oddfleet.config.errors import Error, MismatchError
from oddfleet.engine.trainer import Trainer
from oddfleet.recipes.job import sharing
from oddfleet.recipes.job.folder import checkpoint_at, saved_steps
from oddfleet.recipes.job.request import JobRequest
from tests import toy
from tests.ranks import assert_refused, distributed, on_ranks, outcomes, rank
from tests.recipes.job import running
from tests.recipes.job.running import contents, job, lines

SETTINGS = {"batch_size": 6, "steps": 2, "save_every": 1, "samples": 0, "layout": "data"}


@pytest.fixture
def root(tmp_path):
    for machine in "abc":
        (tmp_path / machine).mkdir()
        shutil.copy(random.__file__, tmp_path / machine / "text.txt")
    return tmp_path


def take_part(root, **flags):
    os.chdir(root / "abc"[rank()])
    with mock.patch.object(running, "JobRequest", lambda **fields: JobRequest(round=0, shares_data=True, **fields)):
        return job(Path("run"), Path("text.txt"), **SETTINGS | {"length": 8} | flags).steps


def turned_away(root):
    with pytest.raises(MismatchError) as mismatch:
        take_part(root, steps=3)
    return str(mismatch.value), mismatch.value.ranks


def change_one_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"e", 5000)] = ord("a")
    path.write_bytes(data)


@pytest.mark.thorough
@pytest.mark.parametrize("left", ["everything", "second copies"])
def test_a_machine_that_holds_another_run_is_turned_away_before_any_change(root, left):
    for machine in "ac":
        job(root / machine / "run", root / machine / "text.txt", **SETTINGS)
    if left == "second copies":
        (root / "c/run").rename(root / "c/old")
        shutil.copytree(root / "c/old/checkpoints", root / "c/run/checkpoints")
    before = contents(root)
    for message, ranks in on_ranks(3, turned_away, root):
        assert ("holds another run on rank 2" in message, ranks) == (True, (2,))
    assert contents(root) == before


@pytest.mark.thorough
def test_data_that_differs_in_one_byte_is_noticed_between_machines_and_on_resuming(root):
    change_one_byte(root / "b/text.txt")
    for message, ranks in on_ranks(3, turned_away, root):
        assert ("the data is" in message, ranks) == (True, (1,))
    assert not list(root.glob("*/run"))

    job(root / "run", root / "a/text.txt", **SETTINGS)
    with pytest.raises(Error, match="other data"):
        job(root / "run", root / "b/text.txt", resume=True, steps=3)
    assert job(root / "run", (root / "c/text.txt").rename(root / "renamed.txt"), resume=True, steps=3).steps == 3


def fetch_twice(root):
    """Gives how often data was sent, and the files in this machine's cache."""
    os.environ["ODDFLEET_CACHE"] = str(root / "caches" / "abb"[rank()])
    with mock.patch.object(sharing, "_send_file", wraps=sharing._send_file) as sent:
        steps = [take_part(root), take_part(root, steps=3)]
    return steps, sent.call_count, [path.read_bytes() for path in root.glob(f"caches/{'abb'[rank()]}/*/data-*/*/*.txt")]


@pytest.mark.thorough
def test_machines_that_lack_the_data_get_it_once(root):
    for machine in "bc":
        (root / machine / "text.txt").unlink()
    text = (root / "a/text.txt").read_bytes()
    assert on_ranks(3, fetch_twice, root) == [([2, 3], 1, copies) for copies in ([], [text], [text])]
    shutil.rmtree(root / "a")
    (root / "a").mkdir()
    assert_refused(outcomes(1, take_part, root), "no file or folder text.txt")


@pytest.mark.thorough
@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["plan.json", "report.html", "metrics.jsonl", "config.toml"])
def test_a_file_of_the_users_in_the_run_folder_is_refused_by_name(root, name, resume):
    (out := root / "run").mkdir()
    (out / name).write_text("steps = 1\n")
    with pytest.raises(Error, match=f"already holds.*{name}"):
        job(out, root / "a/text.txt", resume=resume)
    assert contents(out) == {out / name: b"steps = 1\n"}


def limit_files(size_bytes):
    """As a full disk does, it lets files be made, and cuts a write short."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))


def fill_the_second_disk(root):
    def step(trainer, batch):
        if rank() == 1 and trainer.steps == 2:
            limit_files(100)
        return plain_step(trainer, batch)

    plain_step = Trainer.step
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(Trainer, "step", step):
        warnings.simplefilter("always")
        steps = take_part(root, steps=5, keep=2)
    return steps, " ".join(str(warning.message) for warning in caught)


@pytest.mark.thorough
def test_a_full_disk_on_the_second_machine_costs_a_warning_and_no_step(root):
    (steps, said), _ = on_ranks(2, fill_the_second_disk, root)
    assert (steps, saved_steps(root / "a/run")) == (5, [4, 5])
    assert "can't keep a copy of the run's records" in said
    assert "Only the main rank has a copy" in said
    assert not checkpoint_at(root / "b/run", 5).exists()
    assert on_ranks(2, take_part, root) == [5, 5]
    assert [line["step"] for line in lines(root / "b/run/metrics.jsonl")] == [1, 2, 3, 4, 5]


@pytest.mark.thorough
@distributed(1)
def test_a_full_disk_under_the_log_costs_one_warning_and_the_lines_follow_when_there_is_room(tmp_path):
    def train(steps):
        for _ in range(steps):
            trainer.step(toy.batch())
            trainer.log({"mine": trainer.steps})

    with toy.trainer(run_dir=tmp_path) as trainer:
        train(2)
        limit_files((tmp_path / "metrics.jsonl").stat().st_size + 7)
        with pytest.warns(UserWarning, match="Training goes on") as caught:
            train(4)
        limit_files(resource.RLIM_INFINITY)
        train(2)
    assert len(caught) == 1
    records = lines(tmp_path / "metrics.jsonl")
    assert [(record["step"], record["mine"]) for record in records] == [(step, step) for step in range(1, 9)]

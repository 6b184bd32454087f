"""Nothing saved is lost, and nothing damaged is loaded."""

import errno
import json
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from torch import nn

import oddfleet
from tests import toy
from tests.ranks import Failure, assert_refused, on_ranks, outcomes, rank


def half_frozen():
    net = toy.model()
    net[0].requires_grad_(False)
    return net


def save_and_die(folder, stage):
    """Save over a checkpoint, and die before the `stage`-th call that the folder's code makes to anything in C."""
    net = half_frozen()
    trainer = toy.trainer(net)
    trainer.load(folder)
    net[0].bias.data += 1
    trainer.step(toy.batch())
    calls = 0

    def count(frame, event, function):
        nonlocal calls
        ours = frame.f_code.co_filename.endswith(
            ("checkpoint/folder.py", "tensor_file.py", "stored.py", "pathlib.py", "_local.py")
        )
        touches_disk = getattr(function, "__name__", "") in ("open", "write", "flush", "fsync", "replace", "unlink")
        if event == "c_call" and ours and touches_disk and (calls := calls + 1) == stage:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    trainer.save(folder, toy.snapshot(net))
    sys.setprofile(None)


def test_a_writer_killed_at_any_stage_leaves_the_old_checkpoint_or_the_new(tmp_path):
    net = half_frozen()
    toy.trainer(net).save(tmp_path / "old", toy.snapshot(net))
    steps, result = [], Failure("died", False, "")
    while isinstance(result, Failure):
        assert result.message == "died", result.traceback
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(len(steps)))
        (result,) = outcomes(1, save_and_die, folder, len(steps) + 1)
        with toy.trainer(net := half_frozen()) as trainer:
            toy.assert_close(trainer.load(folder), net.state_dict(), 0)
            steps.append(trainer.steps)
            trainer.save(folder)
        assert len(list(folder.iterdir())) == 3
    assert steps == sorted(steps)
    assert (steps.count(0) > 15, steps.count(1) > 2) == (True, True)


def save_on_a_full_disk(folder):
    trainer = toy.trainer(toy.model(nn.Linear(8, 2000), nn.Linear(2000, 8)))
    trainer.save(folder, "first")
    trainer.step(toy.batch())
    before = sorted(folder.iterdir())
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    with pytest.raises(oddfleet.Error, match=f"could not be written to .*{os.strerror(errno.EFBIG)}"):
        trainer.save(folder, "second")
    assert rank() or sorted(folder.iterdir()) == before
    return trainer.load(folder)


def test_a_full_disk_is_an_error_on_every_rank_and_spares_the_last_checkpoint(tmp_path):
    assert on_ranks(2, save_on_a_full_disk, tmp_path) == ["first"] * 2


def edit(pattern, change):
    def damage(folder):
        (path,) = folder.glob(pattern)
        path.write_bytes(change(path.read_bytes()))

    return damage


DAMAGE = {
    "truncated": (edit("state-*", lambda data: data[:-8]), r"state-\w+.safetensors has \d+ bytes in place of"),
    "one bit": (edit("frozen-*", lambda data: data[:-1] + bytes([data[-1] ^ 1])), "frozen-.* match its checksum"),
    "a huge header": (edit("state-*", lambda data: b"\xff" * 7 + data[7:]), "doesn't match its checksum"),
    "a missing file": (lambda folder: next(folder.glob("state-*")).unlink(), "is missing"),
    "no manifest": (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
    "half a manifest": (edit("manifest.json", lambda data: data[:500]), "manifest.json is cut short"),
    "an edited manifest": (edit("manifest.json", lambda data: data.replace(b'"lr": 0.1', b'"lr": 0.2')), "was altered"),
    "a missing field": (edit("manifest.json", lambda data: data.replace(b'"files"', b'"fils"')), "is damaged at files"),
    "a newer format": (
        edit("manifest.json", lambda data: data.replace(b'"version": 1', b'"version": 2')),
        "has version 2",
    ),
    "no folder": (shutil.rmtree, "holds no checkpoint"),
}


def assert_load_refused(folder, message, net=None, **options):
    trainer, untouched = toy.trainer(net := net or half_frozen(), **options), toy.snapshot(net)
    with pytest.raises(oddfleet.Error, match=message):
        trainer.load(folder)
    assert trainer.steps == 0
    toy.assert_close(net.state_dict(), untouched, 0)


@pytest.fixture
def checkpoint(tmp_path):
    trainer = toy.trainer(half_frozen())
    trainer.step(toy.batch())
    trainer.save(tmp_path / "run" / "last")
    return tmp_path / "run" / "last"


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_by_name_and_changes_nothing(checkpoint, name):
    damage, message = DAMAGE[name]
    damage(checkpoint)
    assert_load_refused(checkpoint, message)


def test_another_model_optimizer_or_folder_is_refused_by_name(checkpoint):
    assert_load_refused(checkpoint, "another model: it lacks 1.weight", toy.model(nn.Linear(8, 8)))
    assert_load_refused(checkpoint, r"is float64 of shape \(2,\) there and float32", toy.model().float())
    assert_load_refused(checkpoint, "with SGD, not Adam", optimizer=lambda net: torch.optim.Adam(net.parameters()))
    assert_load_refused(checkpoint, "other parameter groups in SGD: see 0.bias", optimizer=lambda net: toy.sgd(net[2]))
    assert_load_refused(checkpoint.parent, "Did you mean .*last")


def load(folder):
    toy.trainer(half_frozen()).load(folder)


def test_every_rank_hears_of_damage(checkpoint):
    DAMAGE["truncated"][0](checkpoint)
    assert_refused(outcomes(2, load, checkpoint), "it was cut or altered")


def test_a_save_that_is_refused_spares_what_is_there(checkpoint, tmp_path):
    with pytest.raises(oddfleet.Error, match="extra/model is a Linear, which can't be saved"):
        toy.trainer().save(checkpoint, {"model": nn.Linear(1, 1)}, overwrite=True)
    load(checkpoint)
    (tmp_path / "manifest.json").write_text(json.dumps({"name": "an app"}))
    with pytest.raises(oddfleet.Error, match="belongs to something else"):
        toy.trainer().save(tmp_path)

"""A save in the background holds the moment at which it began, and no failure of it passes unseen."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import oddfleet
from oddfleet.checkpoint import checkpoints
from oddfleet.checkpoint.catalogue import Draft
from oddfleet.config.errors import PeerError
from tests import toy
from tests.checkpoint.machines import OPTIMIZERS, before, fill_disk, half_frozen, holders, move_to
from tests.ranks import assert_refused, distributed, on_ranks, outcomes, rank, succeeded

CASES = [  # The layout that saves and its shares, the optimizer, and the layout that resumes.
    ("data", (2, 0, 1), "adam", "sharded"),
    ("sharded", (2, 1, 1), "adam", "auto"),
    ("data:ranks=1/2", None, "sgd", "pipeline"),
    ("pipeline", (2, 1, 1), "sgd", "data"),
]


def save_while_training(root):
    """Nothing is written until two more steps have changed every tensor."""
    gate, staged = threading.Event(), []
    before("write", gate.wait)
    for case, (layout, shares, optimizer, _) in enumerate(CASES):
        move_to(root / str(case))
        carry = torch.zeros(3)
        with toy.trainer(half_frozen(), optimizer=OPTIMIZERS[optimizer], layout=layout, shares=shares) as trainer:
            gate.set()
            for step in range(4):
                trainer.step(toy.batch(step))
                carry += 1
                if step == 1:
                    assert trainer.checkpoints(".") == [Path("last")]
                    gate.clear()
                if step < 2:
                    trainer.save("last", carry, background=True)
            tensors = trainer._checkpoints._host_copy._tensors
            staged.append(sum(tensor.numel() for key, tensor in tensors.items() if key[0].startswith("model/")))
            gate.set()
    return staged


def resume(root):
    results = []
    for case, (_, _, optimizer, layout) in enumerate(CASES):
        move_to(root / str(case), "cb")
        with toy.trainer(half_frozen(), optimizer=OPTIMIZERS[optimizer], layout=layout, shares=(1, 2)) as trainer:
            trainer.save("last", trainer.load("last"), background=True)
            assert trainer.load("last").tolist() == [2, 2, 2]
            results.append(([trainer.step(toy.batch(step)).loss for step in (2, 3)], trainer.state_dict()))
    return results


def test_it_holds_its_moment_and_outlives_the_main_machine_under_any_layout(tmp_path):
    staged = on_ranks(3, save_while_training, tmp_path)
    trained = sum(parameter.numel() for parameter in half_frozen().parameters() if parameter.requires_grad)
    assert all(elements[1] < trained for elements in staged)
    for case in tmp_path.iterdir():
        assert holders(case, "last") == "ab"
        shutil.rmtree(case / "a")
    for (_, _, optimizer, _), result in zip(CASES, on_ranks(2, resume, tmp_path)[0], strict=True):
        losses = toy.plain(net := half_frozen(), map(toy.batch, range(4)), optimizer=OPTIMIZERS[optimizer])
        toy.assert_close(result, (losses[2:], net.state_dict()))


@distributed(2)
def test_replicas_that_step_apart_resume_bit_for_bit_from_the_second_copy(tmp_path):
    move_to(tmp_path)
    for sync in ("diloco:every=2", "topk"):
        first, second = (toy.trainer(sync=sync, shares=(2, 1), ema=0.5) for _ in range(2))
        for step in range(3):
            first.step(toy.batch(step))
        first.save("last", background=True, overwrite=True)
        expected = [first.step(toy.batch(step)).loss for step in range(3, 6)]
        first.checkpoints(".")
        if rank() == 0:
            shutil.rmtree("last")
        second.load("last")
        assert [second.step(toy.batch(step)).loss for step in range(3, 6)] == expected


@distributed(3)
def test_its_failure_is_raised_once_on_every_rank_by_whatever_waits_for_it(tmp_path):
    move_to(tmp_path)
    fill_disk(full := set())
    trainer = toy.trainer(shares=(1, 1, 1))
    waits = [lambda: trainer.save("other"), lambda: trainer.load("last"), lambda: trainer.checkpoints(".")]
    for wait in [*waits, trainer.close]:
        trainer.save("last", "good", background=True)
        assert trainer.load("last") == "good"
        full.add(0)
        trainer.save("newer", "bad", background=True)
        trainer.prune(".", 1)
        trainer.step(toy.batch())
        with pytest.raises(oddfleet.Error, match=r"save\('newer'\) failed in the background.*No space left"):
            wait()
        full.clear()
        assert Path("last/manifest.json").exists() == (rank() < 2)
        assert not Path("newer/manifest.json").exists()
    trainer.close()


def test_its_failure_does_not_hide_the_users_own(tmp_path, monkeypatch):
    def train():
        with toy.trainer() as trainer:
            trainer.save(tmp_path, background=True)
            raise KeyError("mine")

    monkeypatch.setattr(Draft, "commit", lambda *_: 1 / 0)
    with pytest.raises(KeyError, match="mine"), pytest.warns(UserWarning, match="ZeroDivisionError"):
        train()


def test_another_trainer_of_the_process_waits_for_it_too(tmp_path, monkeypatch):
    first, second, write = toy.trainer(), toy.trainer(), Draft.write
    monkeypatch.setattr(Draft, "write", lambda *args, **options: (time.sleep(0.1), write(*args, **options))[1])
    first.save(tmp_path / "last", "whole", background=True)
    assert second.load(*second.checkpoints(tmp_path)) == "whole"
    first.close()


def test_without_room_for_a_copy_the_save_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "free_host_bytes", lambda _: 100)
    monkeypatch.setattr(threading.Thread, "start", None)
    with pytest.warns(UserWarning, match="Training waits for this save"):
        toy.trainer().save(tmp_path, "whole", background=True)
    assert toy.trainer().load(tmp_path) == "whole"


def die_while_saving(root, victim, method):
    move_to(root)
    trainer = toy.trainer(half_frozen(), layout="sharded", shares=(1, 1))
    trainer.save("last", trainer.state_dict())
    trainer.step(toy.batch())
    state = trainer.state_dict()
    before(method, lambda: rank() == victim and os.kill(os.getpid(), signal.SIGKILL))
    trainer.save("last", state, background=True)
    trainer.checkpoints(".")


@pytest.mark.parametrize(("victim", "method", "steps"), [(0, "write", 0), (0, "commit", 1), (1, "commit", 1)])
def test_a_machine_killed_in_mid_save_is_named_and_either_disk_still_loads(tmp_path, victim, method, steps):
    results = outcomes(2, die_while_saving, tmp_path, victim, method)
    assert results.pop(victim).message == "died"
    assert_refused(results, f"Rank {victim}", "is gone")
    for index, machine in enumerate("ab"):
        with toy.trainer(net := half_frozen()) as trainer:
            toy.assert_close(trainer.load(tmp_path / machine / "last"), net.state_dict(), 0)
            assert trainer.steps == (0 if index == victim else steps)


def train_until_killed(root, layout, victim, seconds):
    """The steps that it resumed from, the last that it knew to be saved, and the weights that it resumed with."""
    move_to(root)
    trainer = toy.trainer(half_frozen(), layout=layout, shares=(1, 2, 1))
    if found := trainer.checkpoints("saves"):
        trainer.save(found[-1], trainer.load(found[-1]))
    resumed = saved = trainer.steps
    state = trainer.state_dict()
    if rank() == victim:
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with contextlib.suppress(PeerError), trainer:
        while True:
            trainer.step(toy.batch(trainer.steps))
            trainer.save(f"saves/{trainer.steps % 3}", background=True)
            saved = max(saved, trainer.steps - 1)
            trainer.prune("saves", 1)
    return resumed, saved, state


@pytest.mark.thorough
def test_machines_that_vanish_at_random_moments_lose_nothing_that_was_saved(tmp_path):
    draw, known = random.Random(0), 0
    for turn in range(9):
        victim, layout = turn % 3, draw.choice(["data", "sharded"])
        results = outcomes(3, train_until_killed, tmp_path, layout, victim, draw.uniform(0.2, 1.5))
        resumed, saved, state = succeeded(results[victim == 0])
        assert resumed >= known
        if victim:
            toy.plain(net := half_frozen(), map(toy.batch, range(resumed)))
            toy.assert_close(state, net.state_dict())
        known = saved
        shutil.rmtree(tmp_path / "abc"[victim])


LEAVES_AT_ONCE = """
import threading, torch
from oddfleet.checkpoint.catalogue import Draft
from tests import toy

write = Draft.write
Draft.write = lambda *args, **options: (threading.main_thread().join(), write(*args, **options))[1]
toy.trainer().save("{folder}/good", "whole", background=True)
toy.trainer().save("{folder}/bad", torch.zeros(1, dtype=torch.complex128), background=True)
log = open("{folder}/log", "w")
log.write("flushed")
"""


def test_the_process_waits_for_it_and_exits_with_its_failure(tmp_path):
    command = [sys.executable, "-c", LEAVES_AT_ONCE.format(folder=tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=200)
    assert result.returncode == 2, result.stderr
    assert "bad') failed in the background. extra is of complex128" in result.stderr
    assert (toy.trainer().load(tmp_path / "good"), (tmp_path / "log").read_text()) == ("whole", "flushed")

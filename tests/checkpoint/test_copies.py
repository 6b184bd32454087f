"""Who keeps a copy, which copy is loaded, and which checkpoints are listed and pruned across machines."""

import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oddfleet
from tests import toy
from tests.checkpoint.machines import fill_disk, half_frozen, holders, move_to
from tests.ranks import distributed, on_ranks, rank


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(warning.message) for warning in caught)


def names(folder):
    return sorted(path.name for path in Path(folder).glob("*"))


@distributed(3)
def test_a_second_copy_goes_to_the_first_rank_that_has_another_disk_and_can_write(tmp_path):
    fill_disk(full := set())

    def save(case, machines):
        move_to(tmp_path / case, machines)
        with toy.trainer(half_frozen()) as trainer:
            said = warnings_of(lambda: (trainer.save("x/1"), trainer.save("x/2")))
        return holders(tmp_path / case, "x/2"), said

    assert save("shared", "aaa") == ("a", "")
    assert save("two ranks on the main machine", "aab") == ("ab", "")
    assert save("apart", "abc") == ("ab", "")
    assert names(tmp_path / "apart" / "c") == []
    for machine in "ab":
        assert len(names(folder := tmp_path / "apart" / machine / "x" / "2")) == 3
        assert next(folder.glob("frozen-*")).stat().st_nlink == 2

    for case in ("a file in the way", "nowhere else"):
        (tmp_path / case / "b").mkdir(parents=True, exist_ok=True)
        (tmp_path / case / "b" / "x").touch()
    assert save("a file in the way", "abc") == ("ac", "")
    kept, said = save("nowhere else", "aab")
    assert (kept, said.count("Only the main rank has a copy of the checkpoint. On rank 2")) == ("a", rank() == 0)
    full.add(1)
    kept, said = save("a full disk", "abc")
    assert (kept, "No space left" in said) == ("a", rank() == 0)

    full.clear()
    os.path.lexists = lambda _: rank() == 0
    assert save("a network disk that answers from its cache", "aaa") == ("a", "")


@distributed(2)
def test_the_copy_saved_last_is_loaded_unless_it_is_damaged_whatever_the_clocks(tmp_path):
    def save_alone(machine, extra):
        move_to(tmp_path, machine * 2)
        trainer.save("last", extra, overwrite=True)

    def load():
        move_to(tmp_path)
        said = warnings_of(lambda: extras.append(trainer.load("last")))
        return extras[-1], said

    trainer, extras = toy.trainer(), []
    save_alone("a", "another run")
    trainer = toy.trainer()
    save_alone("b", "old")
    extra, said = load()
    assert (extra, "of another run" in said) == ("old", rank() == 0)

    time.time = lambda: 1e9
    save_alone("a", "new")
    assert load() == ("new", "")
    if rank() == 0:
        (path,) = Path("last").glob("state-*")
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    extra, said = load()
    assert (extra, "doesn't match its checksum" in said) == ("old", rank() == 0)


def train_and_prune(root, machines, steps):
    move_to(root, machines)
    loss = None
    with toy.trainer(shares=[1] * len(machines)) as trainer:
        if found := trainer.checkpoints("saves"):
            trainer.save(found[-1], trainer.load(found[-1]), background=True)
        while trainer.steps < steps:
            loss = trainer.step(toy.batch(trainer.steps)).loss
            trainer.save(f"saves/step-{trainer.steps}", background=True)
            trainer.prune("saves", keep=2, spare=["step-1"])
        return [path.name for path in trainer.checkpoints("saves")], loss


@pytest.mark.thorough
def test_a_run_outlives_each_machine_in_turn_and_prunes_on_all(tmp_path):
    on_ranks(3, train_and_prune, tmp_path, "abc", 4)
    assert names(tmp_path / "a/saves") == names(tmp_path / "b/saves") == ["step-1", "step-3", "step-4"]
    shutil.rmtree(tmp_path / "a")
    on_ranks(2, train_and_prune, tmp_path, "cb", 4)
    assert holders(tmp_path, "saves/step-4") == "bc"
    shutil.move(tmp_path / "b", tmp_path / "away")
    (tmp_path / "c/saves/step-9").mkdir()
    (tmp_path / "c/saves/step-9/state-0123456789ab.safetensors").touch()
    on_ranks(2, train_and_prune, tmp_path, "ac", 6)
    shutil.move(tmp_path / "away", tmp_path / "b")
    for listed, loss in on_ranks(3, train_and_prune, tmp_path, "acb", 7):
        assert listed == ["step-1", "step-6", "step-7"]
        toy.assert_close(loss, toy.plain(toy.model(), map(toy.batch, range(7)))[-1])
    assert [names(tmp_path / machine / "saves") for machine in "abc"] == [listed[1:], listed[:1], listed[1:]]


@settings(max_examples=8)
@given(st.lists(st.sampled_from("1234"), min_size=1, max_size=5), st.integers(1, 3), st.sets(st.sampled_from("12")))
def test_pruning_leaves_the_newest_the_spared_and_whatever_is_not_the_runs(order, keep, spare):
    with tempfile.TemporaryDirectory() as name, toy.trainer() as trainer:
        folder = Path(name)
        toy.trainer().save(folder / "s-other-run")
        trainer.save(folder / "unmatched")
        (folder / "s-notes").mkdir()
        for each in order:
            trainer.save(folder / f"s-{each}")
        newest = [f"s-{each}" for each in dict.fromkeys(reversed(order))][::-1]
        assert trainer.checkpoints(folder, "s-*") == [folder / each for each in newest]
        trainer.prune(folder, keep, pattern="s-*", spare=[f"s-{each}" for each in spare])
        staying = {*newest[-keep:], *(f"s-{each}" for each in spare if each in order)}
        assert set(names(folder)) == staying | {"s-other-run", "unmatched", "s-notes"}


def test_only_complete_checkpoints_are_listed_and_mistakes_are_named(tmp_path):
    trainer = toy.trainer()
    assert trainer.checkpoints(tmp_path / "none") == []
    for name in "ab":
        trainer.save(tmp_path / name)
    next((tmp_path / "b").glob("state-*")).write_bytes(b"cut")
    with pytest.warns(UserWarning, match="b is kept, but passed over.*has 3 bytes"):
        assert trainer.checkpoints(tmp_path) == trainer.checkpoints(tmp_path / "a") == [tmp_path / "a"]
    with pytest.raises(oddfleet.Error, match="keep must be a whole number above 0"):
        trainer.prune(tmp_path, 0)
    with pytest.raises(oddfleet.Error, match="directly inside the folder"):
        trainer.checkpoints(tmp_path, "*/step-*")

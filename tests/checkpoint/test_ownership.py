"""oddfleet replaces or deletes only what the same run wrote, and damage is never silence."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import oddfleet
from oddfleet.checkpoint.catalogue import Draft
from tests import hf_models as hf
from tests import toy
from tests.checkpoint.machines import half_frozen, move_to
from tests.checkpoint.test_copies import names, warnings_of
from tests.checkpoint.test_damage import DAMAGE
from tests.ranks import distributed, rank
from tests.recipes.job.running import contents
from tests.released.test_formats import RELEASED

KINDS_OF_DAMAGE = [name for name in DAMAGE if name != "no folder"]


def saved(folder, steps, **options):
    """A run that has saved each of its steps."""
    trainer = toy.trainer(net := half_frozen(), **options)
    for step in range(1, steps + 1):
        trainer.step(toy.batch(step))
        net[0].bias.data += 1  # So that no two checkpoints share a file.
        trainer.save(folder / f"step-{step}")
    return trainer


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


# ---- Saving and pruning ----------------------------------------------------------------------------------------------


def test_another_runs_checkpoint_is_replaced_only_when_asked_and_then_whole(tmp_path):
    saved(tmp_path, 1)
    write((folder := tmp_path / "step-1") / "notes.md")
    before, other = contents(tmp_path), toy.trainer()
    with pytest.raises(oddfleet.Error, match=r"step-1 holds a checkpoint of another run.*overwrite=True"):
        other.save(folder)
    assert contents(tmp_path) == before
    other.save(folder, overwrite=True)
    assert [name.partition("-")[0] for name in names(folder)] == ["manifest.json", "notes.md", "state"]

    write(tmp_path / "manifest.json", "{}")
    with pytest.raises(oddfleet.Error, match="belongs to something else"):
        other.save(tmp_path, overwrite=True)


def test_pruning_leaves_notes_exports_copies_and_other_series(tmp_path):
    trainer = saved(tmp_path, 3)
    write(tmp_path / "step-1/notes.md")
    trainer.export(tmp_path / "step-2")
    shutil.copytree(tmp_path / "step-1", tmp_path / "step-01")
    shutil.copytree(tmp_path / "step-1", tmp_path / "step-1-good")
    trainer.save(tmp_path / "best")
    trainer.save(tmp_path / "step-4")
    trainer.prune(tmp_path, keep=1)
    assert names(tmp_path) == ["best", "step-01", "step-1", "step-1-good", "step-2", "step-4"]
    assert names(tmp_path / "step-1") == ["notes.md"]
    assert names(tmp_path / "step-2") == ["model.safetensors", "oddfleet-export.json"]
    for name in ("best", "step-01", "step-1-good"):
        toy.trainer(half_frozen()).load(tmp_path / name)


@pytest.mark.parametrize("name", ["best", "step-2 (1)", "step-20"])
def test_a_run_goes_on_from_its_own_checkpoint_and_not_from_a_copy_made_by_hand(tmp_path, name):
    saved(tmp_path, 2)
    shutil.copytree(tmp_path / "step-2", tmp_path / name)
    assert toy.trainer().checkpoints(tmp_path) == [tmp_path / "step-1", tmp_path / name, tmp_path / "step-2"]


def test_pruning_leaves_both_names_of_a_save_from_before_manifests_had_theirs(tmp_path):
    for name in ("step-3", "step-03"):
        shutil.copytree(RELEASED / "1/exact", tmp_path / name)
    trainer = toy.trainer(toy.model(torch.nn.BatchNorm1d(8)), optimizer=lambda net: torch.optim.Adam(net.parameters()))
    trainer.load(tmp_path / "step-3")
    trainer.save(tmp_path / "step-4")
    trainer.prune(tmp_path, keep=1)
    assert names(tmp_path) == ["step-03", "step-3", "step-4"]
    shutil.rmtree(tmp_path / "step-03")
    trainer.prune(tmp_path, keep=1)
    assert names(tmp_path) == ["step-4"]


def test_pruning_leaves_a_save_that_another_run_has_under_way(tmp_path, monkeypatch):
    trainer, commit = saved(tmp_path, 1), Draft.commit

    def prune_first(draft, manifest):
        trainer.prune(tmp_path, keep=1)
        commit(draft, manifest)

    monkeypatch.setattr(Draft, "commit", prune_first)
    toy.trainer().save(tmp_path / "step-7")
    toy.trainer().load(tmp_path / "step-7")


@distributed(2)
def test_no_second_copy_goes_over_another_run(tmp_path):
    move_to(tmp_path, "bb")
    toy.trainer().save("last")
    before = contents(tmp_path / "b")
    move_to(tmp_path, "ab")
    said = warnings_of(lambda: toy.trainer().save("last"))
    assert ("holds a checkpoint of another run" in said) == (rank() == 0)
    assert contents(tmp_path / "b") == before


@distributed(2)
def test_a_newcomer_brings_no_other_run_into_a_restarted_one(tmp_path):
    for machine in "ab":
        move_to(tmp_path, machine * 2)
        toy.trainer().save("saves/last", machine)
    move_to(tmp_path)
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    trainer = toy.trainer()
    assert trainer.load(trainer.checkpoints("saves")[-1]) == "a"


# ---- Damage ----------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", KINDS_OF_DAMAGE)
def test_the_only_checkpoint_is_neither_passed_over_nor_saved_over_when_damaged(tmp_path, name):
    saved(tmp_path, 1)
    damage, message = DAMAGE[name]
    damage(tmp_path / "step-1")
    before, trainer = contents(tmp_path), toy.trainer(half_frozen())
    for folder in (tmp_path, tmp_path / "step-1"):
        with pytest.raises(oddfleet.Error, match=f"no whole checkpoint.*{message}"):
            trainer.checkpoints(folder)
    with pytest.raises(oddfleet.Error, match="overwrite=True"):
        trainer.save(tmp_path / "step-1")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", KINDS_OF_DAMAGE)
def test_a_damaged_checkpoint_is_named_and_kept_while_the_run_goes_on_from_an_older_one(tmp_path, name):
    saved(tmp_path, 2)
    damage, message = DAMAGE[name]
    damage(tmp_path / "step-2")
    damaged, trainer = sorted(contents(tmp_path / "step-2").values()), toy.trainer(half_frozen())
    with pytest.warns(UserWarning, match=f"step-2 is kept, but passed over.*{message}"):
        (found,) = trainer.checkpoints(tmp_path)
    trainer.load(found)
    trainer.prune(tmp_path, keep=1)
    assert names(tmp_path) == ["step-1", "step-2"]

    trainer.step(toy.batch(2))
    with pytest.warns(UserWarning, match="is now in .*step-2.damaged"):
        trainer.save(tmp_path / "step-2")
    trainer.prune(tmp_path, keep=1)
    assert names(tmp_path) == ["step-2", "step-2.damaged"]
    assert sorted(contents(tmp_path / "step-2.damaged").values()) == damaged


def test_an_older_run_is_no_stand_in_for_a_damaged_one(tmp_path):
    toy.trainer().save(tmp_path / "earlier")
    saved(tmp_path, 1)
    DAMAGE["truncated"][0](tmp_path / "step-1")
    with pytest.raises(oddfleet.Error, match="no whole checkpoint"):
        toy.trainer().checkpoints(tmp_path)


@distributed(2)
def test_a_copy_with_a_cut_manifest_is_named_when_the_other_machines_is_loaded(tmp_path):
    move_to(tmp_path)
    toy.trainer().save("last")
    if rank() == 0:
        Path("last/manifest.json").write_text("")
    trainer = toy.trainer()
    assert ("is cut short" in warnings_of(lambda: trainer.load("last"))) == (rank() == 0)
    trainer.save("last")
    assert names(".") == [["last", "last.damaged"], ["last"]][rank()]


# ---- Exporting -------------------------------------------------------------------------------------------------------


def refused_export(trainer, folder, message, **options):
    """Where the weights went."""
    before = contents(folder)
    with pytest.raises(oddfleet.Error, match=message) as refusal:
        trainer.export(folder, **options)
    assert contents(folder) == before
    return Path(re.search(r"the weights are in (.*)\.$", str(refusal.value))[1])


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_export_goes_beside_a_model_that_no_export_wrote(tmp_path, overwrite):
    hf.llama().save_pretrained(tmp_path / "base")
    beside = refused_export(
        toy.trainer(net := toy.model()), tmp_path / "base", "model.safetensors", overwrite=overwrite
    )
    assert beside.parent == tmp_path
    toy.assert_close(load_file(beside / "model.safetensors"), net.state_dict(), 0)
    # An adapter shares no name with that model's files, but would be applied to it.
    refused_export(toy.trainer(hf.lora(hf.llama())), tmp_path / "base", "model.safetensors", overwrite=overwrite)


def test_an_export_replaces_its_own_runs_and_another_runs_only_when_asked(tmp_path):
    first, out = saved(tmp_path, 1), tmp_path / "out"
    write(out / "config.json")
    first.export(out)
    refused_export(other := toy.trainer(half_frozen()), out, "out is another run's.*overwrite=True")
    other.load(tmp_path / "step-1")
    other.step(toy.batch())
    other.export(out)
    toy.trainer(net := toy.model()).export(out, overwrite=True)
    toy.assert_close(load_file(out / "model.safetensors"), net.state_dict(), 0)
    assert (out / "config.json").read_text() == "mine"


def test_a_file_that_the_user_has_changed_is_the_users(tmp_path):
    (trainer := toy.trainer(hf.llama())).export(tmp_path / "out")
    write(tmp_path / "out/config.json", "{}")
    refused_export(trainer, tmp_path / "out", "config.json", overwrite=True)


def test_an_export_goes_beside_a_folder_that_is_read_only(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path / "out")  # Modes don't bind root.
    assert (refused_export(toy.trainer(), tmp_path / "out", "may not write") / "model.safetensors").exists()


def test_a_hidden_folder_of_the_users_is_no_leftover(tmp_path):
    write(tmp_path / ".export-settings/notes")
    toy.trainer().export(tmp_path)
    assert (tmp_path / ".export-settings/notes").read_text() == "mine"


def test_a_record_gives_no_right_to_files_outside_its_folder(tmp_path):
    toy.trainer().export(tmp_path / "theirs")
    (trainer := toy.trainer()).export(tmp_path / "out")
    record = json.loads((path := tmp_path / "out/oddfleet-export.json").read_text())
    record["files"]["../theirs/model.safetensors"] = record["files"]["model.safetensors"]
    path.write_text(json.dumps(record))
    trainer.export(tmp_path / "out")
    assert (tmp_path / "theirs/model.safetensors").exists()


# ---- Run folders -----------------------------------------------------------------------------------------------------


def test_a_runs_model_from_before_exports_had_records_is_that_runs(tmp_path):
    with saved(tmp_path, 1, run_dir=tmp_path) as trainer:
        trainer.export(tmp_path / "model")
        (tmp_path / "model/oddfleet-export.json").unlink()
        identity = json.loads((tmp_path / "run.json").read_text())
        write(tmp_path / "run.json", json.dumps({key: identity[key] for key in ("format", "version", "id")}))
        refused_export(toy.trainer(), tmp_path / "model", "another run's")
        trainer.export(tmp_path / "model")
    with pytest.raises(oddfleet.Error, match="folder of another run"):
        toy.trainer().save(tmp_path / "checkpoints/step-00000005")


def test_a_model_of_the_users_in_a_scripts_run_folder_is_not_the_runs(tmp_path):
    hf.llama().save_pretrained(tmp_path / "model")
    with saved(tmp_path, 1, run_dir=tmp_path) as trainer:
        refused_export(trainer, tmp_path / "model", "model.safetensors", overwrite=True)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("TORCHELASTIC_RUN_ID", "{job}"), ("TORCHELASTIC_ERROR_FILE", "logs/none_{job}/attempt_{restart}/0/error.json")],
)
def test_a_restart_before_the_first_checkpoint_begins_again_in_its_folder(tmp_path, monkeypatch, variable, value):
    def attempt(job, restart, steps):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        monkeypatch.setenv(variable, value.format(job=job, restart=restart))
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restart))
        with toy.trainer(run_dir=tmp_path) as trainer:
            for step in range(steps):
                trainer.step(toy.batch(step))
            if restart:
                trainer.save(tmp_path / "checkpoints/step-00000002")

    def assert_refused(job, restart):
        before = contents(tmp_path)
        with pytest.raises(oddfleet.Error, match="holds another run"):
            attempt(job, restart, 1)
        assert contents(tmp_path) == before

    attempt("a", 0, 3)
    assert_refused("a", 0)  # A second trainer of the same process.
    assert_refused("b", 1)
    attempt("a", 1, 2)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
    assert_refused("a", 2)  # Now there is a checkpoint to go on from.


@pytest.mark.parametrize(
    "name", ["plan.json", "fleet.json", "timings.json", "report.html", "metrics.jsonl", "run.json"]
)
def test_a_run_folder_is_refused_for_any_file_that_the_run_would_write(tmp_path, name):
    write(tmp_path / name)
    with pytest.raises(oddfleet.Error, match=name), toy.trainer(run_dir=tmp_path) as trainer:
        trainer.step(toy.batch())
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@distributed(2)
def test_only_the_weights_start_a_new_run_under_any_optimizer_layout_and_dtype(tmp_path):
    first = toy.trainer(source := toy.model(torch.nn.BatchNorm1d(8)))
    first.step(toy.batch())
    first.save(tmp_path, {"scale": torch.ones(2)})
    for layout, dtype in (("data", torch.float32), ("sharded", torch.float64)):
        net = toy.model(torch.nn.BatchNorm1d(8), seed=1).to(dtype)
        with toy.trainer(net, optimizer=lambda net: torch.optim.Adam(net.parameters()), layout=layout) as trainer:
            assert trainer.load(tmp_path, only="weights")["scale"].tolist() == [1, 1]
            assert trainer.steps == 0
            with pytest.raises(oddfleet.Error, match="another run"):
                trainer.save(tmp_path)
        toy.assert_close(net.double().state_dict(), source.state_dict(), 1e-6)
    with pytest.raises(oddfleet.Error, match="another model"):
        toy.trainer().load(tmp_path, only="weights")

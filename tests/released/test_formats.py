"""What a release stored must open in every later one. `store` and `record.py` wrote these files."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from oddfleet.config.fleet_file import read_fleet
from oddfleet.config.plan import plan_to_json
from oddfleet.config.plan_file import read_plan
from tests import toy
from tests.ranks import distributed, on_ranks
from tests.recipes.job.running import job, losses
from tests.released import record
from tests.report.folders import page

RELEASED = Path(__file__).parent
SYNCS = ("exact", "topk", "diloco")


def trainer(sync, **options):
    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    sync = {"diloco": "diloco:every=2"}.get(sync, sync)
    return toy.trainer(toy.model(torch.nn.BatchNorm1d(8)), optimizer=adam, sync=sync, shares=(2, 1), ema=0.5, **options)


def go_on(trainer):
    losses = [trainer.step(toy.batch(step)).loss for step in range(3, 6)]
    return [*losses, trainer.evaluate([toy.batch()], weights="ema").loss]


def store(folder):
    """On two ranks, before a format changes. The checkpoint's `extra` is what the run went on to get."""
    for sync in SYNCS:
        with trainer(sync) as ahead, trainer(sync, run_dir=folder / "exact-run" if sync == "exact" else None) as saved:
            for step in range(3):
                ahead.step(toy.batch(step)), saved.step(toy.batch(step))
            saved.save(folder / sync, go_on(ahead))


def resume(folder):
    for sync in SYNCS:
        with trainer(sync, run_dir=folder / "exact-run" if sync == "exact" else None) as resumed:
            expected, got = resumed.load(folder / sync), go_on(resumed)
            if resumed.is_main:  # Under DiLoCo each rank has losses of its own.
                toy.assert_close(got, expected)


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASED.glob("[0-9]*")))
def test_its_checkpoints_and_run_folder_resume(release, tmp_path):
    on_ranks(2, resume, shutil.copytree(RELEASED / release, tmp_path / release))
    assert len((tmp_path / release / "exact-run" / "metrics.jsonl").read_text().splitlines()) == 6


@distributed(2)
def test_its_checkpoint_loads_under_a_layout_that_came_later():
    with trainer("exact", layout="sharded") as resumed:
        expected = resumed.load(RELEASED / "1" / "exact")
        toy.assert_close(go_on(resumed), expected)


def resume_layouts(folder):
    for name in record.RUNS:
        with record.trainer(name, run_dir=folder / name / "run") as resumed:
            expected, got = resumed.load(folder / name / "checkpoint"), record.losses(resumed, 3)
            if resumed.is_main:
                toy.assert_close(got, expected[3:])
                assert [step for step, *_ in losses(folder / name / "run")] == [1, 2, 3, 4, 5, 6]


def test_its_runs_resume_under_every_layout_with_their_decisions_and_their_syncs_state(tmp_path):
    on_ranks(2, resume_layouts, shutil.copytree(RELEASED / "1" / "layouts", tmp_path / "layouts"))


@distributed(2)
def test_its_plans_train_as_they_did(tmp_path):
    for name in record.RUNS:
        folder, edited = RELEASED / "1" / "layouts" / name, tmp_path / f"{name}.json"
        with record.trainer(name) as saved:
            expected = saved.load(folder / "checkpoint")
            if saved.is_main:  # This machine's devices are others.
                edited.write_text(json.dumps(json.loads((folder / "plan.json").read_text()) | {"hardware": []}))
        with record.trainer(name, edited) as repeated:
            got = record.losses(repeated, 6)
            assert repeated.plan.shares == pytest.approx(read_plan(folder / "plan.json").shares)
            if repeated.is_main:
                toy.assert_close(got, expected)


@pytest.mark.parametrize("name", record.RUNS)
def test_its_plan_fleet_and_run_folder_open_whole(name):
    folder = RELEASED / "1" / "layouts" / name / "run"
    assert json.loads(plan_to_json(read_plan(folder / "plan.json"))) == json.loads((folder / "plan.json").read_text())
    assert_holds(
        json.loads(read_fleet(folder / "fleet.json").to_json()), json.loads((folder / "fleet.json").read_text())
    )
    assert not any(flaw in page(folder).text for flaw in ("damaged", "left out"))


def assert_holds(now, before):
    """A later release may write more keys."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert_holds(now[key], value)
    elif isinstance(before, list):
        for pair in zip(now, before, strict=True):
            assert_holds(*pair)
    else:
        assert now == before


def test_a_run_of_its_train_command_resumes_with_its_stored_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "1" / "job", tmp_path / "job"))
    settings = Path("run/config.toml")
    settings.write_text(settings.read_text().replace("FOLDER", str(Path.cwd())))
    expected = losses(Path("run"))
    job(Path("run"), resume=True)
    assert losses(Path("run")) == [pytest.approx(line, abs=1e-4) for line in expected]
    assert Path("run/model/model.safetensors").exists()

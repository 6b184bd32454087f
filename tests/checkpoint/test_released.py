"""What a release stored must open in every later one. `released/` holds what `store` wrote with earlier formats."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import toy
from tests.ranks import distributed, on_ranks

RELEASED = Path(__file__).parent / "released"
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


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASED.glob("*")))
def test_its_checkpoints_and_run_folder_resume(release, tmp_path):
    on_ranks(2, resume, shutil.copytree(RELEASED / release, tmp_path / release))
    assert len((tmp_path / release / "exact-run" / "metrics.jsonl").read_text().splitlines()) == 6


@distributed(2)
def test_its_checkpoint_loads_under_a_layout_that_came_later():
    with trainer("exact", layout="sharded") as resumed:
        expected = resumed.load(RELEASED / "1" / "exact")
        toy.assert_close(go_on(resumed), expected)

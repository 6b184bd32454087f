import shutil

import pytest

from oddfleet.zoo.job.checkpoints import checkpoint_at, prune, saved_steps


@pytest.fixture
def folder(tmp_path):
    """Four whole checkpoints, one that was cut off, and a copy of the user's."""
    for step in range(1, 6):
        checkpoint_at(tmp_path, step).mkdir(parents=True)
        (checkpoint_at(tmp_path, step) / ("manifest.json" if step < 5 else "state")).touch()
    shutil.copytree(checkpoint_at(tmp_path, 1), tmp_path / "checkpoints" / "step-1-best")
    return tmp_path


def test_the_latest_whole_checkpoints_stay_with_the_spared_ones_and_the_users_own(folder):
    prune(folder, keep=2, spared=[1])
    left = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert left == ["step-00000001", "step-00000003", "step-00000004", "step-1-best"]


def test_a_removal_that_is_cut_off_leaves_nothing_that_passes_for_whole(folder, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", lambda path: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        prune(folder, keep=1, spared=[])
    assert saved_steps(folder) == [2, 3, 4]

import os
from unittest import mock

import pytest
import torch

from oddfleet import Plan
from oddfleet.comm.connect import connect
from oddfleet.config.plan_file import fetch_plan
from oddfleet.profiler.profiler import Cache
from tests.ranks import on_ranks, rank


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDFLEET_CACHE", str(tmp_path))
    monkeypatch.delenv("ODDFLEET_PLAN_CACHE", raising=False)
    with connect() as group, group.call("test"):
        yield group


def entries(folder):
    return sorted(folder.glob("*/*"))


def test_an_entry_is_found_by_its_kind_and_key(group):
    cache = Cache(group)
    cache.put("plan", {"rows": 8, "model": "a"}, [1, 2])
    assert cache.get("plan", {"model": "a", "rows": 8}) == [1, 2]
    assert cache.get("plan", {"model": "a", "rows": 9}) is None
    assert cache.get("fleet", {"model": "a", "rows": 8}) is None


def test_an_old_entry_is_missing_and_is_swept_away(group, tmp_path):
    cache = Cache(group)
    cache.put("fleet", None, 1)
    (old,) = entries(tmp_path)
    os.utime(old, (0, 0))
    assert cache.get("fleet") is None
    cache.put("plan", None, 2)
    assert len(entries(tmp_path)) == 1
    assert not old.exists()


def test_a_damaged_unwritable_or_disabled_cache_is_merely_empty(group, tmp_path):
    cache = Cache(group)
    cache.put("fleet", None, {"a": 1})
    (entry,) = entries(tmp_path)
    for env in ({"ODDFLEET_PLAN_CACHE": "off"}, {"ODDFLEET_CACHE": str(entry)}):
        with mock.patch.dict(os.environ, env):
            cache.put("fleet", None, 2)
            assert cache.get("fleet") is None
    assert cache.get("fleet") == {"a": 1}
    entry.write_text('{"a"')
    assert cache.get("fleet") is None


def _with_disks_of_their_own(folder):
    (own := folder / str(rank())).mkdir()
    os.chdir(own)
    os.environ.update(ODDFLEET_CACHE=str(own / "cache"), ODDFLEET_PLAN_CACHE="on")
    if rank() == 0:
        Plan(layout="data", shares=(0.75, 0.25)).save("plan.json")
    with connect() as group, group.call("test"):
        cache = Cache(group)
        cache.put("fleet", None, f"rank {rank()}'s")
        found = cache.get("fleet")
        torch.set_num_threads(1 + rank())
        return found, Cache(group).get("fleet"), fetch_plan("plan.json", group.rank, group.exchange).shares


def test_the_main_ranks_disk_serves_all_and_a_change_on_any_rank_makes_another_fleet(tmp_path):
    assert on_ranks(2, _with_disks_of_their_own, tmp_path) == [("rank 0's", None, (0.75, 0.25))] * 2
    assert list((tmp_path / "1").iterdir()) == []

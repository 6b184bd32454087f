"""What oddfleet keeps is for its owner only, and `oddfleet cache` removes that and nothing else."""

import json
import os
import py_compile

import pytest

from oddfleet.comm.connect import connect
from oddfleet.launch.cluster.node import Parcel, unpack
from oddfleet.profiler.profiler import Cache
from oddfleet.recipes.readers.cache import cached


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for variable in ("ODDFLEET_CACHE", "XDG_CACHE_HOME", "ODDFLEET_PLAN_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    previous = os.umask(0)
    yield tmp_path
    os.umask(previous)


def fill(folder):
    (folder / "tokens.bin").write_bytes(bytes(5000))


def keep_one_of_each(home):
    """Returns the folder of the code."""
    cached("tokens", "a corpus", fill)
    with connect() as group, group.call("test"):
        Cache(group).put("plan", None, "a plan")
    code = {"main.py": b"pass", "nets/net.py": b"pass", "notes.py": b"pass"}
    absent = str(home / "project")
    return unpack(Parcel(["main.py"], absent, absent, code, {}), home)[2]


def open_to_others(*folders):
    return [path for folder in folders for path in [folder, *folder.rglob("*")] if path.stat().st_mode & 0o077]


def test_caches_and_sent_code_are_for_their_owner_only(home):
    keep_one_of_each(home)
    assert open_to_others(home / ".cache/oddfleet", home / ".oddfleet") == []


def test_what_an_earlier_release_left_open_is_closed_but_not_the_users_own_folder(home, monkeypatch):
    monkeypatch.setenv("ODDFLEET_CACHE", str(home))
    keep_one_of_each(home)
    folders = [home, home / "v1", home / "planning-v1", home / ".oddfleet"]
    for folder in folders:
        folder.chmod(0o755)
    keep_one_of_each(home)
    assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o755, 0o700, 0o700, 0o700]


def test_the_command_lists_and_clears_only_what_oddfleet_wrote(oddfleet, home, monkeypatch):
    monkeypatch.setenv("ODDFLEET_CACHE", str(home))
    assert "nothing to clear" in oddfleet("cache").out
    code = keep_one_of_each(home)
    py_compile.compile(code / "nets/net.py")
    foreign = [home / "thesis.txt", home / "v1/notes.txt", home / "planning-v1/mine.json"]
    foreign += [code / "notes.py", code / "weights.safetensors"]
    for path in foreign:
        path.write_text("mine")
        os.utime(path, (0, 0))
    with connect() as group, group.call("test"):
        Cache(group).put("plan", None, "This sweeps away old plans.")

    listed = {row["kind"]: row for row in json.loads(oddfleet("cache", "--json").out)}
    assert {kind: row["entries"] for kind, row in listed.items()} == {"tokens": 1, "plan": 1, "code": 1}
    assert 5000 < listed["tokens"]["bytes"] < 5200
    assert str(code) in oddfleet("cache").out
    assert "Removed" in oddfleet("cache", "--clear").out
    assert sorted(path for path in home.rglob("*") if path.is_file()) == sorted(foreign)
    assert not (code / "nets").exists()


def test_an_entry_that_is_being_written_stays(oddfleet):
    def fill_and_clear(folder):
        fill(folder)
        assert "which a run is writing" in oddfleet("cache", "--clear").err

    entry, _ = cached("tokens", "a corpus", fill_and_clear)
    assert (entry / "tokens.bin").stat().st_size == 5000

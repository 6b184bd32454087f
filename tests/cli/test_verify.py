import json
import os
import textwrap
import time
from pathlib import Path

import pytest

from oddfleet.tools.verify import rank
from tests.ranks import outcomes

SCRIPT = """
import sys, torch, oddfleet
from pathlib import Path

print("the script's own output")
torch.manual_seed(0) if sys.argv[1] == "seeded" else torch.seed()
model = torch.nn.Linear(4, 2)
torch.manual_seed(0)
loss = lambda model, x: model(x).square().sum()
with open("log.txt", "a") as log:
    log.write(", new")
assert Path("log.txt").read_text().startswith("old, new")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
shares = None if sys.argv[1] == "seeded" else (1, 1)  # A difference ends the checks before any with fixed shares.
with oddfleet.Trainer(model, optimizer, loss, shares=shares, run_dir="run") as trainer:
    try:
        while True:
            trainer.step(torch.randn(10, 4))
            trainer.save("run/checkpoint")
            trainer.load("run/checkpoint")
            trainer.export("run/model")
            trainer.prune("run", 1)
            torch.save({}, "own.pt")
    finally:
        Path("finally.txt").write_text("")
"""


def files():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def old_files(script):
    for name, text in {"train.py": script, "log.txt": "old", "own.pt": "old", "run/metrics.jsonl": "old"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
        os.utime(name, (1, 1))
    return files()


@pytest.mark.thorough
@pytest.mark.parametrize(("start", "expected"), [("seeded", 0), ("random", 1)])
def test_a_script_is_stopped_judged_and_kept_from_its_files(oddfleet, start, expected):
    before = old_files(SCRIPT)
    status, out, err = oddfleet("verify", "--devices", "cpu,cpu", "--steps", "3", "--json", "train.py", start)
    assert (status, "the script's own output" in err) == (expected, True), err
    last = json.loads(out)["checks"][-1]
    assert [cause["name"] for cause in last["causes"]] == ["unseeded_model"] * expected
    assert all(last["steps"][0]["shares"])
    assert files() == before


def as_watched_rank(folder, scratch, *program):
    os.chdir(folder)
    rank.main(scratch, json.dumps({"role": "alone", "ranks": 1, "steps": 2}), list(program))


@pytest.mark.thorough
def test_a_watched_rank_changes_no_old_file_and_stops_without_a_finally(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, scratch = old_files(SCRIPT), tmp_path_factory.mktemp("scratch")
    outcomes(1, as_watched_rank, tmp_path, scratch, "train.py", "seeded")
    assert len(json.loads((scratch / "rank-0.json").read_text())[0]["steps"]) == 2
    assert files() == before


@pytest.mark.thorough
def test_removing_or_replacing_an_old_file_is_refused(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = old_files(
        """
        import os, shutil, oddfleet
        from pathlib import Path

        Path("new").write_text("new")
        for harm in [
            lambda: shutil.rmtree("run", ignore_errors=True),
            lambda: os.rename("run", "moved"),
            lambda: os.replace("new", "own.pt"),
            lambda: Path("own.pt").unlink(),
            lambda: os.open("log.txt", os.O_WRONLY | os.O_TRUNC),
        ]:
            try:
                harm()
            except oddfleet.Error:
                Path("new").write_text(Path("new").read_text() + "!")
        os.rename("new", "refusals")
        """
    )
    outcomes(1, as_watched_rank, tmp_path, tmp_path_factory.mktemp("scratch"), "train.py")
    assert files() == before | {"refusals": "new!!!!!"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "There is no file missing.py"),
        (["--devices", "cpu", __file__], "Give it two or more"),
        (["--steps", "0", __file__], "--steps must be a number above 0"),
        (["--sync", "exakt", __file__], "Unknown sync"),
        (["--layout", "date", __file__], "Unknown layout"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(oddfleet, arguments, message):
    status, _, err = oddfleet("verify", *arguments)
    assert (status, message in err) == (2, True), err


def test_the_files_of_a_run_that_is_going_on_are_kept_too(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = old_files(
        """
        import os, shutil, tempfile, torch, oddfleet
        from pathlib import Path

        Path("log.txt").write_text("verify's")
        torch.save({}, "own.pt")
        for target in ("new", "new", "own.pt"):
            Path("draft").write_text(target)
            try:
                os.replace("draft", target)
            except oddfleet.Error:
                os.replace("draft", "refused")
        for harm in (lambda: os.remove("own.pt"), lambda: shutil.rmtree("run")):
            try:
                harm()
            except oddfleet.Error:
                pass
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            os.system(f"echo native > {scratch}/file")
            os.rename(scratch, "rotated")
            os.mkdir(scratch)
        shutil.rmtree("rotated")
        """
    )
    for name in before:
        os.utime(name, (time.time() + 3600,) * 2)
    outcomes(1, as_watched_rank, tmp_path, tmp_path_factory.mktemp("scratch"), "train.py")
    assert files() == before | {"new": "new", "refused": "own.pt"}

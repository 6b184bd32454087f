"""Calls and commands that are killed at any moment, among files that are not theirs."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

import pytest
from safetensors.torch import load_file

import oddfleet
from oddfleet.checkpoint.export import export_checkpoint
from oddfleet.cli.files import export as export_command
from tests import hf_models as hf
from tests import inside, toy
from tests.checkpoint.machines import half_frozen
from tests.checkpoint.test_copies import names
from tests.checkpoint.test_damage import DAMAGE
from tests.ranks import distributed
from tests.recipes.job.running import contents, job

DONE, REFUSED, KILLED = 0, 2, -signal.SIGKILL


def in_a_process(action, kill_at=None):
    """It is killed just before its `kill_at`-th change to the working folder."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (DONE, REFUSED, KILLED)
        return status
    changes, here = itertools.count(1), str(Path.cwd())

    def count(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link"):
            path = str(arguments[0])
            if (path.startswith(here) or not path.startswith("/")) and next(changes) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count)
        warnings.simplefilter("ignore")
        action()
        os._exit(DONE)
    except oddfleet.Error:
        os._exit(REFUSED)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def at_every_moment(root, prepare, action):
    """Yields in a new working folder, after a kill at each moment in turn."""
    (root / "start").mkdir(parents=True)
    os.chdir(root / "start")
    prepare()
    for moment in itertools.count(1):
        os.chdir(shutil.copytree(root / "start", root / str(moment)))
        if (status := in_a_process(action, moment)) != KILLED:
            assert (status, moment > 5) == (DONE, True)
            return
        yield


@distributed(1)
def test_what_a_killed_export_left_blocks_no_restart_and_is_cleared(tmp_path):
    whole, adapter, plain = toy.trainer(hf.llama()), toy.trainer(hf.lora(hf.llama())), toy.trainer()
    for _ in at_every_moment(tmp_path / "first", lambda: None, lambda: whole.export("out")):
        finished = Path("out/oddfleet-export.json").exists()
        plain.export("out", overwrite=finished)
        assert (names("."), names("out")) == (["out"], ["model.safetensors", "oddfleet-export.json"])
    for _ in at_every_moment(
        tmp_path / "over", lambda: adapter.export("out"), lambda: whole.export("out", overwrite=True)
    ):
        if Path("out/adapter_model.safetensors").exists():
            with pytest.raises(oddfleet.Error, match="another run's"):
                plain.export("out")
        plain.export("out", overwrite=True)
        assert names("out") == ["model.safetensors", "oddfleet-export.json"]


@distributed(1)
def test_what_a_killed_first_save_or_prune_left_blocks_no_restart_and_is_cleared(tmp_path):
    def script():
        with toy.trainer(half_frozen()) as trainer:
            if found := trainer.checkpoints("saves"):
                trainer.load(found[-1])
            for _ in range(2):
                trainer.step(toy.batch())
                trainer.save(f"saves/step-{trainer.steps}")
                trainer.prune("saves", keep=1)

    warnings.simplefilter("error", UserWarning)
    for _ in at_every_moment(tmp_path, lambda: None, script):
        script()
        assert len(contents(Path())) == 3


@pytest.mark.thorough
@distributed(1)
def test_a_job_that_is_killed_at_any_moment_goes_on_to_the_same_weights(tmp_path):
    text = Path(shutil.copy(random.__file__, tmp_path / "text.txt"))

    def train():
        job(Path("run"), text, resume=Path("run/config.toml").exists(), steps=2, save_every=1, keep=1, samples=0)

    job(tmp_path / "whole", text, steps=2, samples=0)
    for _ in at_every_moment(tmp_path, lambda: None, train):
        train()
        toy.assert_close(
            load_file("run/model/model.safetensors"), load_file(tmp_path / "whole/model/model.safetensors")
        )
        assert [path.name for path in Path("run").rglob(".*")] == [".lock"]
        assert len(list(Path("run/checkpoints").rglob("*.safetensors"))) <= 2


# ---- Random histories ------------------------------------------------------------------------------------------------

PLACES = ["saves", "saves/best", *(f"saves/step-{step}" for step in range(1, 7)), "out", "run/model"]
FOREIGN = ["notes.md", "notes.md", "figures.json", "manifest.json", "model.safetensors", "config.json", "a/b.txt"]
USER, NOBODY, JOB = "the user", "nobody", "the job"


def whole_checkpoints():
    """By folder: the run and its steps, of each that loads."""
    found = {}
    for manifest in Path("saves").glob("**/manifest.json"):
        with contextlib.suppress(oddfleet.Error), toy.trainer(net := half_frozen()) as trainer:
            toy.assert_close(trainer.load(manifest.parent), net.state_dict(), 0)
            found[manifest.parent] = (json.loads(manifest.read_text())["run"], trainer.steps)
    return found


class History:
    """Knows who wrote each file, without asking oddfleet."""

    def __init__(self, seed, root):
        self.chance, self.root, self.owners, self.damaged = random.Random(seed), root, {}, set()
        self.statuses, self.whole = [], {}

    def user_writes(self):
        folder = self.chance.choice([*PLACES, "run", "run/checkpoints/step-00000001"])
        path = Path(folder, self.chance.choice(FOREIGN if folder in PLACES[:-1] else FOREIGN[:1]))
        if not path.exists() and (Path("run/config.toml").exists() or not folder.startswith("run/")):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.chance.randbytes(9))
            self.owners[path] = USER

    def user_copies(self):
        target = Path(f"saves/step-{self.chance.randrange(100, 10**6)}")
        if sources := sorted(self.whole.keys() - {Path("saves")}):
            shutil.copytree(self.chance.choice(sources), target)
            self.owners |= dict.fromkeys(contents(target), USER)

    def disk_damages(self):
        if not self.whole:
            return
        folder, before = self.chance.choice(sorted(self.whole)), contents(Path())
        kind = self.chance.choice(["truncated", "half a manifest", "no manifest", "a newer format", "a huge header"])
        if list(folder.glob(".manifest*")) or len(list(folder.glob("state-*"))) > 1:  # A killed save is still there.
            return
        DAMAGE[kind][0](folder)
        if kind != "a huge header":  # Only reading all of an old checkpoint would show that one.
            self.damaged |= {data for path, data in contents(Path()).items() if data != before[path]}
            self.damaged.add(next(folder.glob("state-*")).read_bytes())
        self.whole = whole_checkpoints()

    def script_runs(self):
        chance = self.chance
        resumes, keep, background = chance.random() < 0.8, chance.randint(1, 2), chance.random() < 0.3
        other, out = chance.choice(["saves/best", None, None]), chance.choice(["out", "out", *PLACES])

        def script():
            with toy.trainer(net := half_frozen()) as trainer:
                if resumes and (found := trainer.checkpoints("saves", "step-?")):
                    trainer.load(found[-1])
                (self.root / "identity").write_text(inside.state(trainer).progress.run)
                for _ in range(2):
                    trainer.step(toy.batch())
                    for folder in filter(None, (other, f"saves/step-{trainer.steps}")):
                        trainer.save(folder, toy.snapshot(net), background=background)
                    trainer.prune("saves", keep)
                trainer.export(out)

        self.perform(script, 30)

    def command_exports(self):
        if self.whole:
            folder, out = self.chance.choice(sorted(self.whole)), Path(self.chance.choice(PLACES))
            self.perform(lambda: export_checkpoint(folder, out), 8, self.whole[folder][0])

    def command_trains(self):
        steps = self.chance.randint(1, 3)

        def train():
            resume = Path("run/config.toml").exists()
            job(Path("run"), self.root / "text.txt", resume=resume, steps=steps, save_every=1, keep=1, samples=0)
            export_command(Path("run"), Path("out"))

        self.perform(train, 60, JOB)

    def perform(self, action, changes, run=""):
        before, whole = contents(Path()), self.whole
        (self.root / "identity").write_text(run)
        status = in_a_process(action, self.chance.randint(1, 2 * changes))
        self.statuses.append(status)
        run, after = (self.root / "identity").read_text(), contents(Path())
        self.whole = whole_checkpoints()

        moved = {data for path, data in after.items() if ".damaged" in str(path)}
        for path, data in before.items():
            if after.get(path) != data:
                assert self.owners[path] in (run, NOBODY) or data in moved, f"{path} was {self.owners[path]}'s"
        assert self.damaged <= set(after.values())
        for each, steps in whole.values():
            newest = max(later for same, later in self.whole.values() if same == each)
            assert newest >= min(steps, self.resumable_steps(whole, each))
        written = {path for path, data in after.items() if before.get(path) != data}
        self.owners |= dict.fromkeys(written, run)
        for path in after if status == KILLED else ():
            is_committed = path.name.encode() in after.get(path.with_name("manifest.json"), b"") or path.match("manif*")
            is_left_over = path in written or path.match("*-*.safetensors")
            if self.owners[path] == run and is_left_over and not is_committed:
                self.owners[path] = NOBODY

    @staticmethod
    def resumable_steps(whole, run):
        """A script that goes back to the newest of these may save over `best`."""
        return max((steps for path, (same, steps) in whole.items() if same == run and path.match("step-?")), default=0)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 24), marks=pytest.mark.thorough)])
@distributed(1)
def test_no_history_changes_a_foreign_byte_or_loses_the_newest_whole_checkpoint(tmp_path, seeds):
    shutil.copy(random.__file__, tmp_path / "text.txt")
    statuses = set()
    for seed in seeds:
        (tmp_path / str(seed)).mkdir()
        os.chdir(tmp_path / str(seed))
        history = History(seed, tmp_path)
        events = {history.script_runs: 8, history.command_exports: 2, history.command_trains: 1}
        events |= {history.user_writes: 3, history.user_copies: 1, history.disk_damages: 2}
        for event in history.chance.choices(list(events), list(events.values()), k=20):
            event()
        statuses.update(history.statuses)
    assert statuses == {DONE, REFUSED, KILLED}

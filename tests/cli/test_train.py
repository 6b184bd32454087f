import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from oddfleet.config.errors import Error
from oddfleet.launch.cluster import driver
from oddfleet.launch.endpoint import LoopbackStore
from oddfleet.recipes.job.folder import saved_steps
from tests.recipes.job.running import lines, losses
from tests.recipes.tasks.conftest import text_file  # noqa: F401

# ruff: noqa: F811  Imported fixtures are named again as arguments.

TRAIN = [sys.executable, "-m", "oddfleet", "train"]
OWN_REDUCER = """
import oddfleet

class Plain(oddfleet.Reducer):
    async def reduce(self, matrices, step):
        sums = await step.sum([matrix.clone() for matrix in matrices.values()])
        return {name: (total / step.ranks, matrices[name]) for name, total in zip(matrices, sums)}
"""


@pytest.fixture
def small(text_file):
    return ["--data", str(text_file), "--length", "8"]


@pytest.fixture
def start():
    """Starts the command as a process, and ends it with the test."""
    started = []

    def start(*arguments, cwd, **env):
        env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **env}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*TRAIN, *map(str, arguments)], cwd=cwd, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for_steps(process, folder, count):
    metrics = folder / "metrics.jsonl"
    while not metrics.exists() or metrics.read_text().count("\n") < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def test_a_run_shows_the_model_the_plan_its_progress_and_the_result(oddfleet, small, tmp_path):
    status, out, err = oddfleet("train", "--devices", "cpu", "--steps", 9, *small)
    (folder,) = (tmp_path / "runs").iterdir()
    held_out = f"Held-out loss {losses(folder)[-1][2]:.4f}"
    assert status == 0
    assert all(part in out for part in (" parameters", "Layout data", held_out, "perplexity", "Sample:", folder.name))
    assert all(part in err for part in ("Step 9/9  loss", "tokens/s", "±", "Epoch 1"))
    assert "\x1b" not in out + err
    assert {"config.toml", "fleet.json", "plan.json", "model"} <= {path.name for path in folder.iterdir()}


def test_a_mixture_of_experts_shows_its_speed_in_words_its_memory_and_its_routing(oddfleet, small):
    flags = ["--model", "moe", "--experts", 3, "--capacity", 0.5, "--steps", 2, "--out", "a", "--json"]
    status, out, err = oddfleet("train", "--devices", "cpu", *small, *flags)
    summary = json.loads(out)
    loads = [f"{summary['eval'][f'load/blocks.1.moe/{expert}']:.1%}" for expert in range(3)]
    assert status == 0
    assert ["blocks.1.moe", *loads] in [line.split() for line in err.splitlines()]
    assert summary["train"]["dropped"] >= 0.49
    assert f"Dropped in the latest epoch: {summary['train']['dropped']:.1%}" in err
    assert summary["peak_memory_bytes"][0] > 16 * summary["parameters"]
    assert all(part in err for part in ("words/s", "perplexity", "Peak memory by rank: "))
    assert "load/" not in err


def test_json_is_all_that_is_printed_and_flags_override_the_file(oddfleet, small, tmp_path):
    (tmp_path / "run.toml").write_text("steps = 100\ntensorboard = true\nbatch_size = 4")
    flags = ["--steps", 2, "--no-tensorboard", "--override", "*.bias:lr=0", "--override", "tokens.*:lr=0.1"]
    status, out, _ = oddfleet(
        "train", "--devices", "cpu", "--config", "run.toml", "--out", "a", "--json", *small, *flags
    )
    summary = json.loads(out)
    assert (status, summary["steps"], summary["eval"]["loss"]) == (0, 2, losses(tmp_path / "a")[-1][2])
    assert summary["trained_parameters"] < summary["parameters"]
    assert lines(tmp_path / "a" / "metrics.jsonl")[0]["rows"] == [4]
    assert not (tmp_path / "a" / "tensorboard").exists()


def test_a_comparison_prints_one_table_and_each_warning_once(oddfleet, small, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "own_reducers", raising=False)
    (tmp_path / "own_reducers.py").write_text(OWN_REDUCER)
    (tmp_path / "run.toml").write_text('sync = ["exact", "own_reducers.Plain"]\nsteps = 2')
    status, out, err = oddfleet("train", "--devices", "cpu", "--config", "run.toml", "--out", "a", *small)
    header, exact, own = (line.split() for line in out.splitlines()[:3])
    assert (status, header[:4]) == (0, ["sync", "held-out", "loss", "accuracy"])
    assert exact[:2] == ["exact", f"{losses(tmp_path / 'a' / 'exact')[-1][2]:.4f}"]
    assert own[:2] == ["own_reducers.Plain", exact[1]]
    (warning,) = (line for line in err.splitlines() if "Warning" in line)
    assert warning.startswith("Warning: The sync own_reducers.Plain has no replicas")

    status, out, _ = oddfleet("train", "--devices", "cpu", "--resume", "--out", "a", "--json")
    assert json.loads(out) == json.loads((tmp_path / "a" / "comparison.json").read_text())
    assert [f"{run['eval']['loss']:.4f}" for run in json.loads(out)["runs"]] == [exact[1]] * 2


def test_the_help_shows_switches_whole(oddfleet):
    out = oddfleet("train", "--help", COLUMNS="80").out
    assert "--gradient-checkpointing " in out
    assert "…" not in out
    assert "<bool>" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.txt"], "no file or folder missing.txt"),
        (["--steps", "0"], "--steps is 0"),
        (["--steps", "1", "--epochs", "1"], "Keep one"),
        (["--shares", "1,2,3"], "3 entries for 2 ranks"),
        (["--memory", "1GB,2GB,3GB"], "3 entries for 2 ranks"),
        (["--trace-warmup", "0"], "needs a file for the trace"),
        (["--layout", "fancy"], "The known ones: auto, data"),
        (["--sync", "exact", "--sync", "powersgd:rnak=2"], "Unknown option 'rnak'"),
        (["--sync", "exact", "--sync", "gossip:topology=2x2"], "doesn't fit 2 ranks"),
        (["--sync", "half", "--sync", "half:dtype=bf16"], "half is given twice"),
        (["--decay-epochs", "3"], "--schedule step"),
        (["--config", "missing.toml"], "no file missing.toml"),
        (["--resume"], "--out"),
        (["--resume", "--out", "missing"], "no run to resume"),
        (["--out", __file__], "no folder that you may write to"),
        (["--timeout", "0"], "timeout"),
    ],
)
def test_a_mistake_is_found_before_any_rank_starts(oddfleet, tmp_path, arguments, message):
    status, out, err = oddfleet("train", "--ranks", 2, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("Error: ")
    assert message in err
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_two_ranks_save_at_ctrl_c_and_one_goes_on_as_if_it_had_been_alone(oddfleet, start, small, tmp_path):
    flags = [*small, "--schedule", "constant", "--optimizer", "sgd", "--lr", 0.01, "--save-every", 0, "--warmup", 0]
    flags += ["--layout", "data"]
    launcher = start(
        "--ranks", 2, "--shares", "3,1", "--workers", 1, "--steps", 10**6, "--out", "a", *flags, cwd=tmp_path
    )
    wait_for_steps(launcher, tmp_path / "a", 3)
    assert "still going on" in oddfleet("train", "--devices", "cpu", "--resume", "--out", "a").err
    processes = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(signal.SIGINT)
    _, err = launcher.communicate()
    assert (launcher.returncode, err.count("oddfleet train --resume --out a")) == (130, 1)
    assert "Error" not in err
    assert not psutil.wait_procs(processes, 10)[1]

    (step,) = saved_steps(tmp_path / "a")
    assert oddfleet("train", "--devices", "cpu", "--resume", "--out", "a", "--steps", step + 3).status == 0
    assert oddfleet("train", "--devices", "cpu", "--out", "alone", "--steps", step + 3, *flags).status == 0
    resumed, alone = ([loss for _, loss, _ in losses(tmp_path / name)] for name in ("a", "alone"))
    assert resumed == pytest.approx(alone, rel=1e-4)


@pytest.mark.thorough
def test_ranks_with_no_shared_disk_stop_for_a_signal_to_one_and_resume_exactly(start, small, tmp_path):
    hosts = [tmp_path / "main", tmp_path / "other"]
    for host in hosts:
        host.mkdir()

    def train(*arguments, meanwhile=lambda ranks: None):
        with LoopbackStore() as store:
            env = {**store.variables(), "WORLD_SIZE": "2"}
            ranks = [start(*arguments, cwd=host, RANK=str(rank), **env) for rank, host in enumerate(hosts)]
            store.serve()
            meanwhile(ranks)
            errors = [rank.communicate()[1] for rank in ranks]
        assert "Error" not in "".join(errors)
        return [rank.returncode for rank in ranks]

    def terminate_the_other(ranks):
        wait_for_steps(ranks[0], hosts[0] / "a", 2)
        ranks[1].terminate()

    flags = [*small, "--model", "lstm", "--batch-size", 3, "--shares", "2,1", "--schedule", "constant", "--warmup", 0]
    assert train(*flags, "--out", "a", "--steps", 10**6, meanwhile=terminate_the_other) == [143, 143]
    steps = saved_steps(hosts[0] / "a")[-1] + 3
    assert train("--resume", "--out", "a", "--steps", steps) == [0, 0]
    assert train(*flags, "--steps", steps) == [0, 0]
    assert losses(hosts[0] / "a") == losses(next((hosts[0] / "runs").iterdir()))
    kept = [path.relative_to(hosts[1]) for path in hosts[1].rglob("*") if path.is_file()]
    assert kept
    assert all("checkpoints" in path.parts for path in kept)  # Copies, and no records.


def test_a_dry_run_prints_the_data_and_the_plan_and_leaves_no_folder(oddfleet, text_file):
    status, out, _ = oddfleet("train", "--ranks", 1, "--data", text_file, "--dry-run", "--out", "run")
    assert status == 0
    assert "[[line 0 of the text" in out
    assert "Layout data" in out
    assert not (text_file.parent / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [
        (["doctor"], []),
        (["train", "--sync", "topk:fraction=0.1"], []),
        (["train", "--sync", "mine.Plain"], ["mine.py"]),
        (["train", "--config", "old/config.toml"], ["mine.py", "old/config.toml"]),
        (["train", "--out", "old"], ["mine.py"]),
    ],
)
def test_ray_gets_the_working_folders_code_only_for_a_reducer_of_ones_own(oddfleet, monkeypatch, arguments, sent):
    def run_on_cluster(parcel, *_):
        raise Error(f"It would send {sorted(parcel.code)}.")

    monkeypatch.setattr(driver, "run_on_cluster", run_on_cluster)
    Path("mine.py").write_text(OWN_REDUCER)
    Path("old").mkdir()
    Path("old/config.toml").write_text('sync = "mine.Plain"')
    assert f"It would send {sent}." in oddfleet(*arguments, "--ray", "auto")[2]

"""`train --join` on loopback, with a folder for each machine, where one machine's files don't match the run's."""

import shutil
import socket
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.launch.scripts import wait_until
from tests.recipes.job.running import contents, job, lines

pytestmark = pytest.mark.thorough
TINY = {"length": 8, "batch_size": 6, "optimizer": "sgd", "lr": 0.01, "schedule": "constant", "warmup": 0}
TEXT = Path(shutil.__file__).read_bytes()


@pytest.fixture
def join(start, tmp_path, monkeypatch):
    """Starts the machine with that folder. All share a home, in which the first makes the secret."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("ODDFLEET_SILENCE_SECONDS", "5")
    monkeypatch.delenv("ODDFLEET_SECRET", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "text.txt").write_bytes(TEXT)

    def join(name, nodes, steps):
        settings = [f"--{key.replace('_', '-')}={value}" for key, value in (TINY | {"steps": steps}).items()]
        fleet = ["--join", f"127.0.0.1:{port}", "--nodes", nodes, "--devices", "cpu", "--layout", "data"]
        with (tmp_path / f"{name}.log").open("w") as log:
            arguments = ["train", "--data", "text.txt", "--out", "run", *settings, *fleet]
            process = start(*arguments, cwd=tmp_path / name, stdout=log, stderr=log)
        process.said = (tmp_path / f"{name}.log").read_text
        await_words(process, "Waiting at")
        return process

    return join


def await_words(process, words):
    wait_until(lambda: words in process.said() or process.poll() is not None)
    assert words in process.said()


def make_stale(path):
    path.write_bytes(TEXT[:20_001] + b"\x01" + TEXT[20_002:])


def test_a_machine_with_a_stale_data_file_is_turned_away_and_the_run_ends_as_it_would_alone(join, tmp_path):
    make_stale(tmp_path / "second/text.txt")
    first = join("first", "1:2", 10**6)
    await_words(first, "Step 1/")
    second = join("second", "1:2", 10**6)
    assert second.wait() == 2, second.said()
    assert "data" in second.said().rpartition("Error")[2]
    wait_until(lambda: "Resuming" in first.said().partition("Turned away")[2] or first.poll() is not None)
    first.terminate()
    assert first.wait() == 143, first.said()

    steps = len(lines(tmp_path / "first/run/metrics.jsonl")) + 2
    assert join("first", "1:2", steps).wait() == 0
    job(tmp_path / "alone", tmp_path / "first/text.txt", steps=steps, **TINY)
    weights, expected = (load_file(tmp_path / run / "model/model.safetensors") for run in ("first/run", "alone"))
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)
    assert not contents(tmp_path / "second/run")


def test_two_machines_whose_data_differ_in_one_byte_do_not_begin(join, tmp_path):
    make_stale(tmp_path / "second/text.txt")
    for machine in [join(name, "2", 3) for name in ("first", "second")]:
        assert machine.wait() == 2, machine.said()
        assert "data" in machine.said().rpartition("Error")[2]
    assert not list(tmp_path.glob("*/run/checkpoints/*"))


def test_two_machines_that_each_hold_a_finished_run_keep_them(join, tmp_path):
    runs = [tmp_path / name / "run" for name in ("first", "second")]
    for run in runs:
        job(run, run.with_name("text.txt"), steps=2, **TINY)
    before = list(map(contents, runs))
    for machine in [join(name, "2", 4) for name in ("first", "second")]:
        assert machine.wait() == 2, machine.said()
        assert "another run" in machine.said()
    assert list(map(contents, runs)) == before

import dataclasses
import json
import math
import multiprocessing
import os
import shutil
import signal
import statistics

import pytest
from safetensors.torch import load_file

from oddfleet.config.errors import Error
from oddfleet.recipes.job import loop, run
from oddfleet.recipes.job.folder import checkpoint_at, saved_steps
from oddfleet.recipes.job.request import JobRequest
from oddfleet.recipes.job.start import run_job
from oddfleet.recipes.tasks.load import load_task
from tests import inside
from tests.recipes.job.running import contents, crash, job, lines, losses, terminate
from tests.recipes.tasks.running import batch_of, load, mean_loss

EPOCH = 8  # Batches of the text file for the GPT; the last has 13 rows.


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def around_the_loss(monkeypatch, wrapper):
    def patched(options):
        task = load_task(options)
        return dataclasses.replace(task, loss=lambda model, batch: wrapper(model, task.loss(model, batch)))

    monkeypatch.setattr(run, "load_task", patched)


def test_a_run_records_its_epochs_and_keeps_the_checkpoints_asked_for(out, text_file):
    summary = job(out, text_file, epochs=3, save_every=5, save_epochs="1", keep=2, eval_every=10, eval_epochs="2")
    steps = lines(out / "metrics.jsonl")
    assert [line["step"] for line in steps if "eval_loss" in line] == [8, 10, 16, 20, 24]
    assert saved_steps(out) == [8, 20, 24]
    for number, epoch in enumerate(lines(out / "epochs.jsonl"), start=1):
        own = steps[(number - 1) * EPOCH : number * EPOCH]
        mean = statistics.fmean([line["loss"] for line in own], [sum(line["rows"]) for line in own])
        assert (epoch["epoch"], epoch["step"], epoch["loss"]) == (number, number * EPOCH, pytest.approx(mean))
    assert summary.train["loss"] == epoch["loss"] < steps[0]["loss"] / 2
    figures = json.loads((checkpoint_at(out, 20) / "figures.json").read_text())
    assert figures["eval"]["loss"] == steps[19]["eval_loss"]
    assert figures["eval"]["perplexity"] == pytest.approx(math.exp(steps[19]["eval_loss"]))


def test_exported_weights_give_the_held_out_loss_in_plain_torch(out, image_folder):
    summary = job(out, image_folder, model="resnet20", steps=3, optimizer="nesterov", ema="0.5", microbatch_size=36)
    task = load("resnet20", image_folder)
    task.model.eval().load_state_dict(load_file(out / "model" / "model.safetensors"))
    assert mean_loss(task, batch_of(task, task.held_out)).item() == pytest.approx(summary.eval["loss"], rel=1e-5)
    assert summary.eval_ema["loss"] != summary.eval["loss"]
    assert json.loads((out / "model" / "images.json").read_text())["classes"] == ["dark", "light"]


@pytest.mark.parametrize("model", ["gpt", "lstm"])
def test_a_run_that_is_stopped_and_crashes_equals_an_uninterrupted_one(tmp_path, out, text_file, model):
    flags = {"model": model, "epochs": 2, "save_every": 6, "eval_every": 3, "ema": "0.9"}
    whole = job(tmp_path / "whole", text_file, **flags)
    stopped = job(out, text_file, at={3: terminate}, **flags)
    assert (stopped.stopped_by, stopped.weights, saved_steps(out)) == ("SIGTERM", None, [3])
    with pytest.raises(MemoryError):
        job(out, resume=True, at={10: crash})
    resumed = job(out, resume=True)
    assert losses(out) == losses(whole.folder)
    assert lines(out / "epochs.jsonl") == lines(whole.folder / "epochs.jsonl")
    assert (resumed.eval, resumed.eval_ema, resumed.sample) == (whole.eval, whole.eval_ema, whole.sample)


def test_a_signal_cuts_an_evaluation_short(out, text_file, monkeypatch):
    evaluated = []

    def interrupt(model, loss):
        if not model.training and not inside.is_a_trial() and (out / "metrics.jsonl").stat().st_size:
            evaluated.append(signal.raise_signal(signal.SIGINT))
        return loss

    around_the_loss(monkeypatch, interrupt)
    summary = job(out, text_file, eval_data=str(text_file), steps=9, eval_every=2)
    assert (summary.stopped_by, len(evaluated), saved_steps(out)) == ("SIGINT", 1, [2])


def test_workers_outlive_a_signal_to_all_processes_but_not_the_job(out, text_file):
    def terminate_all():
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGTERM)

    others = set(multiprocessing.active_children())
    summary = job(out, text_file, steps=20, workers=1, at={2: terminate_all, 9: terminate})
    assert (summary.stopped_by, saved_steps(out)) == ("SIGTERM", [9])
    assert set(multiprocessing.active_children()) == others


def test_a_run_that_ended_before_its_first_checkpoint_starts_over(out, text_file):
    with pytest.raises(MemoryError):
        job(out, text_file, steps=10, at={9: crash})
    before = losses(out)
    job(out, resume=True)
    assert losses(out)[:9] == before
    assert len(lines(out / "epochs.jsonl")) == 1


def test_flags_extend_a_finished_run_and_change_its_rate(out, text_file):
    first = job(out, text_file, steps=2)
    assert job(out, resume=True).eval == first.eval
    longer = job(out, resume=True, steps=4, lr=1e-12)
    assert (longer.steps, longer.eval["loss"]) == (4, pytest.approx(first.eval["loss"]))
    assert "steps = 4" in (out / "config.toml").read_text()


def test_a_short_run_is_traced_and_resuming_it_spares_the_trace(tmp_path, out, text_file):
    trace = tmp_path / "trace.json"
    job(out, text_file, steps=3, trace=str(trace), trace_steps=2)
    written = trace.read_text()
    assert [f'"step {number}"' in written for number in (1, 2, 3)] == [False, True, True]
    job(out, resume=True, steps=4)
    assert trace.read_text() == written


def test_the_stored_config_repeats_the_run(tmp_path, out, text_file):
    job(out, text_file, steps=2, seed=5, precision="bf16", override=["tokens.*:lr=0"])
    again = run_job(JobRequest(config_file=out / "config.toml", out=tmp_path / "again"))
    assert losses(again.folder) == losses(out)
    assert again.trained_parameters < again.parameters


def test_what_is_refused_leaves_the_run_as_it_was(tmp_path, out, text_file):
    job(out, text_file, steps=2, save_every=1)
    before = contents(out)
    with pytest.raises(Error, match="already holds"):
        job(out, text_file, steps=1)
    (tmp_path / "other.txt").write_text(text_file.read_text().upper())
    with pytest.raises(Error, match="other data"):
        job(out, tmp_path / "other.txt", resume=True, steps=3)
    assert contents(out) == before

    next(checkpoint_at(out, 2).glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(Error, match=r"(?s)step-00000002.*To resume from step 1"):
        job(out, resume=True)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(Error, match="has finished"):
        job(out, resume=True)
    assert (out / "metrics.jsonl").read_bytes() == before[out / "metrics.jsonl"]


def test_bad_data_leaves_no_folder_in_the_way(out, text_file):
    text_file.write_text("short")
    with pytest.raises(Error, match="too short"):
        job(out, text_file)
    assert not out.exists()


def spoiling(monkeypatch, out, is_spoilt):
    def spoil(model, loss):
        batch = len(lines(out / "metrics.jsonl")) + 1
        return loss._replace(mean=loss.mean * math.nan) if model.training and is_spoilt(batch) else loss

    around_the_loss(monkeypatch, spoil)


def test_a_skipped_step_counts_in_no_mean(out, text_file, monkeypatch):
    spoiling(monkeypatch, out, lambda batch: batch == 3)
    summary = job(out, text_file, model="lstm", epochs=1, batch_size=32)
    kept = [line["loss"] for line in lines(out / "metrics.jsonl") if not line["skipped"]]
    assert (summary.steps, summary.epochs) == (len(kept), 1) == (6, 1)
    assert summary.train["loss"] == pytest.approx(statistics.fmean(kept))


def test_endless_skipping_is_an_error(out, text_file, monkeypatch):
    spoiling(monkeypatch, out, lambda batch: batch > 2)
    monkeypatch.setattr(loop, "MOST_SKIPS", 4)
    with pytest.raises(Error, match="After step 2, 4 batches in a row"):
        job(out, text_file, steps=5)


def test_tensorboard_shows_each_step_once_across_a_crash(out, text_file):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with pytest.raises(MemoryError):
        job(out, text_file, steps=5, save_every=2, tensorboard=True, schedule="linear", lr=0.005, at={4: crash})
    summary = job(out, resume=True)
    board = accumulator.EventAccumulator(str(out / "tensorboard")).Reload()
    rates = [(event.step, event.value) for event in board.Scalars("train/lr")]
    assert rates == [(step, pytest.approx(0.001 * (6 - step))) for step in range(1, 6)]
    assert board.Scalars("eval/loss")[-1].value == pytest.approx(summary.eval["loss"])

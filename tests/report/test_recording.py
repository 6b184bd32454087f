"""Real runs: what they record of all ranks, and the report that they leave."""

import dataclasses
import gc
import json
import shutil
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import oddfleet
from oddfleet.data.stats import StepStats
from oddfleet.engine import telemetry
from oddfleet.report.page.document import draw_report
from oddfleet.report.run import read_run
from tests import toy
from tests.ranks import on_ranks
from tests.report.folders import Page, page

STEPS = 14
RUNS = {
    "data": {"layout": "data"},
    "sharded": {"layout": "sharded"},
    "pipeline": {"layout": "pipeline:microbatches=2"},
    "experts": {"layout": "experts"},
    "spmd": {"layout": "spmd:gflops=1,mbit=1000"},
    "idle": {"layout": "data:ranks=1", "shares": (0, 1)},
    "gossip": {"layout": "data", "sync": "gossip"},
    "diloco": {"layout": "data", "sync": "diloco:every=4,fragments=1,delay=0"},
}


def routed(model, batch):
    with oddfleet.nn.Routing(model) as routing:
        return oddfleet.Loss(toy.loss(model, batch), metrics=routing.metrics)


def train(name, folder, steps=STEPS):
    torch.manual_seed(0)
    mixture = [oddfleet.nn.MoE([nn.Linear(8, 8) for _ in range(4)], 8, k=2)] * (name == "experts")
    loss = routed if mixture else toy.loss
    with toy.trainer(toy.model(*mixture), loss, run_dir=folder, **{"shares": (2, 1)} | RUNS[name]) as trainer:
        results = [trainer.step(toy.batch(step)) for step in range(steps)]
        trainer.evaluate([toy.batch()])
    return [{"seconds": result.seconds, "bytes_sent": result.bytes_sent, **result.diagnostics} for result in results]


def train_all(folder):
    recorded = {name: train(name, folder / name) for name in RUNS}
    return recorded, {name: train(name, None) for name in ("data", "gossip", "diloco")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return folder, on_ranks(2, train_all, folder)


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", RUNS)
def test_the_main_rank_records_what_each_rank_measured(runs, name):
    folder, results = runs
    entries = [line["ranks"] for line in lines(folder / name) if "ranks" in line]
    steps = sum(entry["steps"] for entry in entries)
    assert steps == STEPS - 1 or ("sync" in RUNS[name] and steps > 0)
    for rank, (recorded, _) in enumerate(results):
        for figure in ("seconds", "sync_seconds", "wait_seconds", "bytes_sent", "messages_sent"):
            own = sum(step[figure] for step in recorded[name][:steps])
            assert sum(entry[figure][rank] for entry in entries) == pytest.approx(own, abs=1e-4)


def test_recording_adds_no_message_to_a_step(runs):
    for recorded, plain in runs[1]:
        for name, steps in plain.items():
            assert [step["messages_sent"] for step in steps] == [step["messages_sent"] for step in recorded[name]]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("data", ["the whole model", "66.7%"]),
        ("sharded", ["stores a slice", "of 0.weight"]),
        ("pipeline", ["stage 1: 2", "The pipeline's timeline", "microbatch 1, forward"]),
        ("experts", ["layer 0, expert 3", "Expert load"]),
        ("spmd", ["one program", "0.weight"]),
        ("idle", ["idle", "100.0%"]),
        ("gossip", ["Consensus distance"]),
        ("diloco", ["Consensus distance", "diloco:every=4"]),
    ],
)
def test_closing_leaves_the_report_that_the_command_would_write(runs, name, words):
    written = Page((runs[0] / name / "report.html").read_text())
    assert written.html == page(runs[0] / name).html
    text = " ".join([written.text, *written.titles])
    assert [word for word in [*words, "rank 1", "Shares of the work", "held-out"] if word not in text] == []
    assert "on record" not in text


def test_stages_are_drawn_on_the_ranks_that_work(runs):
    run = read_run(runs[0] / "pipeline")
    plan = dataclasses.replace(run.plan, options="ranks=0/2", shares=(0.5, 0, 0.5))
    shown = Page(draw_report([dataclasses.replace(run, plan=plan)]))
    assert [title for title in shown.titles if ", stage" in title] == ["rank 0, stage 0", "rank 2, stage 1"]
    assert "rank 1cpu" in shown.text.partition("The plan")[2].partition("idle")[0]


def test_a_long_run_has_few_entries_that_still_cover_its_steps():
    book, entries = telemetry.Ledger(2), []
    for step in range(1, 3001):
        waits = [(step + 1) // 2, step // 2]  # By turns.
        book.observe(
            [StepStats(totals=telemetry.Totals(step, step, waiting=wait, bytes_sent=5 * step)) for wait in waits]
        )
        entries += filter(None, [book.entry()])
    steps = sum(entry["steps"] for entry in entries)
    assert len(entries) < 600
    assert steps >= 2970
    assert sum(entry["bytes_sent"][1] for entry in entries) == 5 * steps
    assert not any(entry["common_wait_seconds"] for entry in entries)


def test_a_resumed_run_is_one_report_that_an_older_trainer_does_not_spoil(tmp_path):
    old = toy.trainer(run_dir=tmp_path)
    for step in range(4):
        old.step(toy.batch(step))
        if step == 1:
            old.save(tmp_path / "saved")
    with toy.trainer(run_dir=tmp_path) as new:
        new.load(tmp_path / "saved")
        for step in range(2, 7):
            new.step(toy.batch(step))
    written = (tmp_path / "report.html").read_text()
    old.close()
    assert written == (tmp_path / "report.html").read_text() == page(tmp_path).html
    history = read_run(tmp_path).history
    assert ([at.step for at in history.restarts], len(history.buckets)) == ([2], 7)


def end_without_closing(folder):
    dropped, kept = (toy.trainer(run_dir=folder / name) for name in ("dropped", "kept"))
    dropped.step(toy.batch()), kept.step(toy.batch())
    del dropped
    gc.collect()
    found = [[path.parent.name for path in folder.glob("*/report.html")]]
    weakref.finalize._exitfunc()  # As at the end of the process.
    return [*found, sorted(path.parent.name for path in folder.glob("*/report.html"))]


def test_a_trainer_that_is_never_closed_still_leaves_a_report(tmp_path):
    assert on_ranks(1, end_without_closing, tmp_path) == [[["dropped"], ["dropped", "kept"]]]


def test_a_report_that_cannot_be_written_fails_no_run(tmp_path, capsys):
    with mock.patch("oddfleet.report.page.document.draw_report", side_effect=OSError("The disk is full")):
        with toy.trainer(run_dir=tmp_path / "full") as trainer:
            trainer.step(toy.batch())
        assert "The disk is full" in capsys.readouterr().err
    with toy.trainer(run_dir=tmp_path / "gone") as trainer:
        trainer.step(toy.batch())
        shutil.rmtree(tmp_path / "gone")
    assert (capsys.readouterr().err, (tmp_path / "gone").exists()) == ("", False)

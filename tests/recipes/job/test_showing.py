"""What a run shows and sends while it goes on."""

import logging
import sys
import threading
import types

import pytest

from oddfleet.cli import display
from oddfleet.recipes.job.events import Evaluated, Prepared, Started, Stepped
from oddfleet.recipes.job.request import JobRequest
from oddfleet.recipes.job.start import run_job
from tests.recipes.job.running import job, lines


def events_of(out, **flags):
    events = []
    run_job(JobRequest(flags={"steps": 2, **flags}, out=out), events.append)
    return events


def test_the_data_is_shown_before_training_and_samples_at_each_evaluation(tmp_path, text_file):
    events = events_of(tmp_path / "run", data=str(text_file), tokens="words", length=16, eval_every=1, samples=2)
    assert [type(event) for event in events[:3]] == [Prepared, Started, Stepped]
    assert f"36 rows of up to 16 words, from {text_file}" in events[0].overview
    samples = [event.sample for event in events if isinstance(event, Evaluated)]
    assert [sample.count("· · ·") for sample in samples] == [1, 1]
    assert events[-1].sample == samples[-1]


def test_each_steps_line_has_its_learning_rate(tmp_path, text_file):
    job(tmp_path / "run", text_file, steps=4, lr=0.004, schedule="linear")
    rates = [line["lr"] for line in lines(tmp_path / "run" / "metrics.jsonl")]
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001])


def test_a_dry_run_shows_the_classes_and_the_plan_and_writes_nothing(tmp_path, image_folder):
    flags = {"model": "mlp", "data": str(image_folder), "sync": ["exact", "diloco"]}
    result = run_job(JobRequest(flags=flags, out=tmp_path / "run", dry_run=True))
    assert "dark (18), light (18)" in result.overview
    assert "Held out: 4 images" in result.overview
    assert result.plan.layout == "data"
    assert not (tmp_path / "run").exists()


def test_a_silent_job_says_what_it_is_doing(monkeypatch):
    said, has_spoken = [], threading.Event()

    def say(self, text):
        said.append(text)
        has_spoken.set()

    monkeypatch.setattr(display.Display, "_print", say)
    monkeypatch.setattr(display, "_LINE_SECONDS", 0.01)
    monkeypatch.setattr(display, "_SILENT_SECONDS", 1e9)
    with display.Display(as_json=False):
        logging.getLogger("oddfleet.recipes.readers").info("Tokenising %s", "a.txt")
        monkeypatch.setattr(display, "_SILENT_SECONDS", 0)
        has_spoken.wait()
    assert said[0].startswith("Tokenising a.txt (")


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in, since the library starts a service of its own."""
    fake = types.SimpleNamespace(logged=[], starts=[], Error=OSError, Settings=dict, Table=dict, __spec__=True)
    fake.log = fake.logged.append

    def init(**options):
        fake.starts.append(options)
        (options["dir"] / "wandb" / f"run-20300101_00000{len(fake.starts)}-abc123").mkdir(parents=True)
        return types.SimpleNamespace(log=lambda line: fake.log(line), define_metric=lambda *_, **__: 0, finish=list)

    fake.init = init
    monkeypatch.setitem(sys.modules, "wandb", fake)
    return fake


def test_wandb_gets_the_figures_and_goes_on_in_the_same_run(tmp_path, text_file, wandb):
    job(tmp_path / "run", text_file, steps=2, wandb=True)
    summary = job(tmp_path / "run", resume=True, steps=3)
    assert [start["id"] for start in wandb.starts] == [None, "abc123"]
    assert [line["steps"] for line in wandb.logged if "train/lr" in line] == [1, 2, 3]
    assert (wandb.logged[-1]["eval/loss"], wandb.logged[-1]["sample"]["data"]) == (
        summary.eval["loss"],
        [[summary.sample]],
    )


def test_a_tracker_that_fails_costs_one_warning_and_no_step(tmp_path, text_file, wandb):
    def fail(line):
        raise OSError("No space left on device")

    wandb.log = fail
    with pytest.warns(UserWarning, match="wandb gets no more figures") as warned:
        assert job(tmp_path / "run", text_file, steps=3, wandb=True).steps == 3
    assert len(warned) == 1

"""The loop under gossip and DiLoCo, where a step's figures are each rank's own."""

import dataclasses
import math
import signal
import statistics

import pytest

from oddfleet.comm.connect import connect
from oddfleet.recipes.job import loop, run
from oddfleet.recipes.job.folder import saved_steps
from oddfleet.recipes.job.loop import Signals, Stop
from oddfleet.recipes.tasks.load import load_task
from oddfleet.recipes.tasks.task import no_sample
from tests.launch.scripts import wait_until
from tests.ranks import distributed, on_ranks, rank
from tests.recipes.job.running import job, lines, losses, terminate


def watch_steps(step, after):
    """Calls `after(trainer, result, batch)` on this rank."""

    def watched(trainer, batch):
        result = step(trainer, batch)
        after(trainer, result, batch[0] if isinstance(batch, tuple) else batch)
        return result

    run.Trainer.step = watched


def stop_and_resume(folder, text_file, model, sync):
    """Rank 1 alone skips step 4, at which a save and an evaluation are due, and it alone gets the signal."""
    seen, step, steps = [], run.Trainer.step, [0]

    def spoilt(options):
        task = load_task(options)

        def loss(model, batch):
            result = task.loss(model, batch)
            is_spoilt = rank() == 1 and model.training and steps[0] == 3
            return result._replace(mean=result.mean * math.nan) if is_spoilt else result

        return dataclasses.replace(task, loss=loss, sample=no_sample)

    def note(trainer, result, batch):
        steps[0] = trainer.steps
        seen.append((result.loss, 0 if result.skipped else batch.split[rank()]))

    def note_and_signal(trainer, result, batch):
        steps[0] = trainer.steps
        if rank() == 1 and trainer.steps == 1:
            terminate()

    run.load_task, loop._VOTE_SECONDS = spoilt, (0, 0)
    flags = {"model": model, "sync": sync, "shares": "3,1", "epochs": 1, "save_every": 4, "eval_every": 4}
    flags |= {"batch_size": 32, "layout": "data"}
    watch_steps(step, note)
    whole = job(folder / "whole", text_file, **flags)
    watch_steps(step, note_and_signal)
    stopped = job(folder / "cut", text_file, **flags)
    return whole, stopped, job(folder / "cut", resume=True), seen


@pytest.mark.parametrize(("model", "sync"), [("gpt", "diloco:every=2,fragments=1,delay=1"), ("lstm", "powergossip")])
def test_ranks_decide_alike_report_all_rows_and_resume_exactly(tmp_path, text_file, model, sync):
    (whole, stopped, resumed, seen), other = on_ranks(2, stop_and_resume, tmp_path, text_file, model, sync)
    assert (stopped.stopped_by, stopped.steps, other[1].steps) == ("SIGTERM", 2, 2)
    assert [rows > 0 for _, rows in other[3]] == [step != 3 for step in range(whole.steps)]
    assert saved_steps(whole.folder) == [4, whole.steps]
    kept = [pair for pair in seen + other[3] if pair[1]]
    assert whole.train["loss"] == pytest.approx(statistics.fmean(*zip(*kept, strict=True)))

    last = lines(whole.folder / "metrics.jsonl")[-1]
    assert last["eval_local_loss"] == whole.eval_local[0]["loss"] != whole.eval_local[1]["loss"]
    assert whole.consensus_distance > 0
    assert losses(resumed.folder) == losses(whole.folder)
    assert lines(resumed.folder / "epochs.jsonl") == lines(whole.folder / "epochs.jsonl") != []
    assert (resumed.eval, resumed.eval_local, resumed.train) == (whole.eval, whole.eval_local, whole.train)
    assert resumed.bytes_sent == pytest.approx(whole.bytes_sent, rel=0.01)


@distributed(2)
def test_a_vote_waits_for_no_rank_that_is_a_step_behind(tmp_path):
    with connect() as group, group.call("train"), Signals() as signals:
        votes = Stop(group, signals)
        if rank() == 1:
            wait_until((tmp_path / "voted").exists)
            terminate()
        assert not votes.poll()
        (tmp_path / "voted").touch()
        assert (votes.poll(), votes.signal) == (True, signal.SIGTERM)
        group.exchange("the end")

"""Runs small jobs in this process, and reads what they leave."""

import json
import signal
from unittest import mock

from oddfleet.config.fleet import Fleet
from oddfleet.profiler import profiler
from oddfleet.recipes.job.events import Stepped
from oddfleet.recipes.job.request import JobRequest
from oddfleet.recipes.job.start import run_job
from oddfleet.recipes.tasks import text


def job(out, data=None, *, resume=False, at=None, **flags):
    """`at` maps steps to what happens after them."""

    def watch(event):
        if isinstance(event, Stepped) and event.step in (at or {}):
            at[event.step]()

    if data:
        flags = {"data": str(data), **({"length": 8} if data.is_file() else {}), **flags}
    # Timing the fleet for its file, and a sample of full length, would take longer than all the rest.
    with (
        mock.patch.object(profiler, "probe_fleet", lambda group, is_quick: Fleet(group.backend, (), (), ())),
        mock.patch.dict(text.LENGTHS, bytes=8, words=3, tokens=3),
    ):
        return run_job(JobRequest(flags=flags, out=out, resume=resume), watch)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def crash():
    raise MemoryError


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(folder):
    return [(line["step"], line["loss"], line.get("eval_loss")) for line in lines(folder / "metrics.jsonl")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

"""Runs small jobs in this process, and reads what they leave."""

import json
import signal

from oddfleet.zoo.job.events import Stepped
from oddfleet.zoo.job.request import Request
from oddfleet.zoo.job.start import run_job


def job(out, data=None, *, resume=False, at=None, **flags):
    """`at` maps steps to what happens after them."""

    def watch(event):
        if isinstance(event, Stepped) and event.step in (at or {}):
            at[event.step]()

    if data:
        flags = {"data": str(data), **({"length": 8} if data.is_file() else {}), **flags}
    return run_job(Request(flags=flags, out=out, resume=resume), watch)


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

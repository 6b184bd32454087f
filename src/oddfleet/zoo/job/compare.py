"""A run for each of several syncs, one after another, with the same seed, layout and shares.

The comparison's folder holds its settings and a run folder for each sync. It keeps no state of its own: resuming it
resumes each run.
"""

import contextlib
import dataclasses
import gc
import itertools
import math
import signal
from pathlib import Path

from oddfleet.comm.group import Group
from oddfleet.zoo.job import folder as files
from oddfleet.zoo.job.comparison import Comparison, Entry
from oddfleet.zoo.job.config import Config
from oddfleet.zoo.job.config_file import to_toml
from oddfleet.zoo.job.events import Compared, Prepared, Turn, Watch, as_json
from oddfleet.zoo.job.loop import Diverged, training_batches
from oddfleet.zoo.job.progress import MEASURING_STEPS
from oddfleet.zoo.job.records import copy_records
from oddfleet.zoo.job.request import Request
from oddfleet.zoo.job.run import Run, claim_folder, make_trainer, prepare, train
from oddfleet.zoo.job.stop import Signals, Stop, sheltered
from oddfleet.zoo.tasks.task import no_sample


def compare(group: Group, request: Request, config: Config, watch: Watch) -> Comparison:
    config = _rehearse(group, config, request.timeout_seconds, watch)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(Signals())
        folder = claim_folder(group, request, config, stack)
        if group.rank == 0:
            files.replace_text(folder / files.CONFIG, to_toml(config))
        if request.elastic:
            copy_records(group, folder)
        runs = [Entry(sync=sync, folder=files.folder_of(folder, sync), status="unfinished") for sync in config.sync]
        stopped_by: signal.Signals | None = None
        for index, entry in enumerate(runs):
            if stopped_by := Stop(group, signals).settle():
                break
            watch(Turn(entry.sync, index + 1, len(runs)))
            runs[index] = _take_turn(group, request, config, entry, signals, watch)
            watch(Compared(runs[index]))
        if any(run.status == "unfinished" for run in runs):
            stopped_by = Stop(group, signals).settle()
        comparison = Comparison(
            folder=folder, shares=config.shares, runs=runs, stopped_by=stopped_by.name if stopped_by else None
        )
        if group.rank == 0:
            files.replace_text(folder / files.COMPARISON, as_json(comparison, indent=1) + "\n")
        watch(comparison)
    return comparison


def _rehearse(group: Group, config: Config, timeout: float, watch: Watch) -> Config:
    """Let each sync refuse the model or the ranks before any has trained, and fix the shares."""
    run = prepare(group, config)
    watch(Prepared(run.task.overview))
    for sync in config.sync:
        with make_trainer(run, sync, None, timeout):
            pass
        group.exchange("the check of a sync")
        if config.on_meta:  # Only one trainer can fill such a model.
            run = prepare(group, config)
    return dataclasses.replace(run.config, shares=config.shares or _measure_shares(group, run, timeout))


def _measure_shares(group: Group, run: Run, timeout: float) -> tuple[float, ...]:
    if group.size == 1:
        return ()
    run.optimization.set_rates(0)
    with (
        make_trainer(run, "exact", None, timeout) as trainer,
        sheltered(training_batches(trainer, run.task, run.config)) as stream,
    ):
        for batch in itertools.islice(stream, MEASURING_STEPS):
            trainer.step((batch, None) if run.task.carries_state else batch)
        return tuple(round(share, 4) for share in group.exchange("the shares", trainer.plan.shares)[0])


def _take_turn(group: Group, request: Request, config: Config, entry: Entry, signals: Signals, watch: Watch) -> Entry:
    gc.collect()  # The last run's model, before the next is built.
    resume = request.resume and any(group.exchange("the runs so far", (entry.folder / files.CONFIG).exists()))
    trace = config.trace and str(entry.folder / Path(config.trace).name)
    run = prepare(group, dataclasses.replace(config, sync=(entry.sync,), trace=trace))
    run = dataclasses.replace(run, task=dataclasses.replace(run.task, sample=no_sample))
    try:
        summary = train(group, dataclasses.replace(request, out=entry.folder, resume=resume), run, signals, watch)
    except Diverged:
        return dataclasses.replace(entry, status="diverged")
    if summary.stopped_by or summary.eval is None:
        return entry
    if not math.isfinite(summary.eval["loss"]):
        return dataclasses.replace(entry, status="diverged")
    return dataclasses.replace(
        entry,
        status="finished",
        eval=summary.eval,
        bytes_sent=summary.bytes_sent,
        training_seconds=summary.training_seconds,
    )

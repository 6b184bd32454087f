"""Where a rank enters a job: it joins the others, agrees on the settings, and makes one run or a comparison.

The ranks may share no disk, so whatever depends on the run folder is decided where the folder is, and told to the rest
through a group of the job's own.
"""

import contextlib
import dataclasses
import gc
import itertools
import math
import signal
from pathlib import Path
from typing import Any

from oddfleet.comm.collectives import require_same
from oddfleet.comm.connect import connect
from oddfleet.comm.group import Group
from oddfleet.config.options import Auto
from oddfleet.config.plan import layout_text
from oddfleet.config.plan_file import names_plan_file
from oddfleet.config.settings import check_timeout, parse_layout
from oddfleet.recipes.job import events
from oddfleet.recipes.job import folder as files
from oddfleet.recipes.job.config import Config, to_toml
from oddfleet.recipes.job.folder import check_unused
from oddfleet.recipes.job.loop import Diverged, Signals, Stop, sheltered, training_batches
from oddfleet.recipes.job.request import JobRequest, check_folder, check_same_run, settle, stored_settings
from oddfleet.recipes.job.resume import copy_records, require_one_run
from oddfleet.recipes.job.run import JobRun, claim_folder, dry_run, make_trainer, prepare, train
from oddfleet.recipes.job.sharing import with_shared_data
from oddfleet.recipes.tasks.task import no_sample

# A run for each of several syncs, one after another, with the same seed, layout and shares.
#
# The comparison's folder holds its settings and a run folder for each sync. It keeps no state of its own: resuming it
# resumes each run.


def compare(group: Group, request: JobRequest, config: Config, watch: events.EventHandler) -> events.SyncComparison:
    config = _dry_run(group, config, request.timeout_seconds, watch)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(Signals())
        folder = claim_folder(group, request, config, stack)
        if group.rank == 0:
            files.replace_text(folder / files.CONFIG, to_toml(config))
        if request.elastic:
            copy_records(group, folder)
        runs = [
            events.SyncResult(sync=sync, folder=files.folder_of(folder, sync), status="unfinished")
            for sync in config.sync
        ]
        stopped_by: signal.Signals | None = None
        for index, entry in enumerate(runs):
            stopped_by = Stop(group, signals).settle()
            if stopped_by:
                break
            watch(events.ComparedTurn(entry.sync, index + 1, len(runs)))
            runs[index] = _take_turn(group, request, config, entry, signals, watch)
            watch(events.Compared(runs[index]))
        if any(run.status == "unfinished" for run in runs):
            stopped_by = Stop(group, signals).settle()
        comparison = events.SyncComparison(
            folder=folder, shares=config.shares, runs=runs, stopped_by=stopped_by.name if stopped_by else None
        )
        if group.rank == 0:
            files.replace_text(folder / files.COMPARISON, events.as_json(comparison, indent=1) + "\n")
        watch(comparison)
    return comparison


def _dry_run(group: Group, config: Config, timeout: float, watch: events.EventHandler) -> Config:
    """Let each sync refuse the model or the ranks before any has trained, and fix the shares."""
    run = prepare(group, config)
    watch(events.Prepared(run.task.overview))
    # The runs have fixed shares, with which `auto` weighs nothing. Its own choice might leave a rank idle, so the
    # shares are measured under the layout that the runs will get.
    is_auto = not names_plan_file(config.layout) and isinstance(parse_layout(config.layout), Auto)
    trial_shares = config.shares or ((1,) * group.size if is_auto else ())
    layout = config.layout
    for sync in config.sync:
        with make_trainer(_with(run, shares=trial_shares), sync, None, timeout) as trainer:
            layout = layout_text(trainer.plan) if is_auto else layout
        group.exchange("the check of a sync")
        if config.on_meta or run.task.weights:  # Only one trainer can fill such a model.
            run = prepare(group, config)
    shares = config.shares or _measure_shares(group, _with(run, layout=layout), timeout)
    return dataclasses.replace(run.config, shares=shares)


def _with(run: JobRun, **settings: Any) -> JobRun:
    return dataclasses.replace(run, config=dataclasses.replace(run.config, **settings))


def _measure_shares(group: Group, run: JobRun, timeout: float) -> tuple[float, ...]:
    if group.size == 1:
        return ()
    run.optimization.set_rates(0)
    with (
        make_trainer(run, "exact", None, timeout) as trainer,
        sheltered(training_batches(trainer, run.task, run.config)) as stream,
    ):
        for batch in itertools.islice(stream, events.MEASURING_STEPS):
            trainer.step((batch, None) if run.task.carries_state else batch)
        return tuple(round(share, 4) for share in group.exchange("the shares", trainer.plan.shares)[0])


def _take_turn(
    group: Group,
    request: JobRequest,
    config: Config,
    entry: events.SyncResult,
    signals: Signals,
    watch: events.EventHandler,
) -> events.SyncResult:
    gc.collect()  # The last run's model, before the next is built.
    resume = request.resume and any(group.exchange("the runs so far", (entry.folder / files.CONFIG).exists()))
    trace = config.trace and str(entry.folder / Path(config.trace).name)
    run = prepare(group, dataclasses.replace(config, sync=(entry.sync,), trace=trace), is_resumed=resume)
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


def _ignore(event: events.Event) -> None:
    return


def run_job(
    request: JobRequest, watch: events.EventHandler = _ignore
) -> events.Summary | events.SyncComparison | events.DryRunEnded:
    """Call it on every rank. `watch` is called on the main rank."""
    result: events.Summary | events.SyncComparison | events.DryRunEnded
    with connect(check_timeout(request.timeout_seconds)) as group, group.call("train"):
        request = _take_up(group, request) if request.elastic else request
        config = _agree(group, request)
        watch = watch if group.rank == 0 else _ignore
        if len(config.sync) > 1 and not request.dry_run:
            result = compare(group, request, config, watch)
        else:
            run = prepare(group, config, is_resumed=request.resume)
            watch(events.Prepared(run.task.overview, request.dry_run))
            if request.dry_run:
                result = dry_run(run, request.timeout_seconds)
                watch(result)
            else:
                with Signals() as signals:
                    result = train(group, request, run, signals, watch)
        group.exchange("the end")  # Once one rank exits with a signal's status, a launcher ends the rest.
    return result


def _take_up(group: Group, request: JobRequest) -> JobRequest:
    """An elastic run resumes if any machine has begun it. All machines write to its folder, so each checks its own."""
    assert request.out is not None
    has_begun = stored_settings(dataclasses.replace(request, resume=True)) is not None
    resume = any(group.exchange("the runs so far", has_begun)) or request.resume
    if not has_begun:
        check_unused(request.out, but_for_checkpoints=resume)
    return dataclasses.replace(request, resume=resume)


def _agree(group: Group, request: JobRequest) -> Config:
    if request.resume and request.out:
        require_one_run(group, request.out)
    own = stored_settings(request)
    stored = next(filter(None, group.exchange("the stored settings", own)), None)
    if group.rank == 0:
        check_folder(request, stored)
    config = settle(request, stored or {}, group.size, is_main=group.rank == 0)
    if request.elastic and own:
        check_same_run(Config(**own), config, same_paths=False)
    require_same(group, "their settings", {"sync": str(config.sync)}, "Give every rank the same ones.")
    return with_shared_data(group, config) if request.shares_data else config

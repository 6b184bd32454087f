"""Where a rank enters a job: it joins the others, agrees on the settings, and makes one run or a comparison.

The ranks may share no disk, so whatever depends on the run folder is decided where the folder is, and told to the rest
through a group of the job's own.
"""

import dataclasses

from oddfleet.comm.collectives import require_same
from oddfleet.comm.connect import connect
from oddfleet.comm.group import Group
from oddfleet.spec.settings import check_timeout
from oddfleet.zoo.job.compare import compare
from oddfleet.zoo.job.comparison import Comparison
from oddfleet.zoo.job.config import Config
from oddfleet.zoo.job.events import Event, Prepared, Rehearsed, Summary, Watch
from oddfleet.zoo.job.folder import check_unused
from oddfleet.zoo.job.identity import require_one_run
from oddfleet.zoo.job.request import Request, check_folder, check_same_run, settle, stored_settings
from oddfleet.zoo.job.run import dry_run, prepare, train
from oddfleet.zoo.job.stop import Signals


def _ignore(event: Event) -> None:
    return


def run_job(request: Request, watch: Watch = _ignore) -> Summary | Comparison | Rehearsed:
    """Call it on every rank. `watch` is called on the main rank."""
    result: Summary | Comparison | Rehearsed
    with connect(check_timeout(request.timeout_seconds)) as group, group.call("train"):
        request = _take_up(group, request) if request.elastic else request
        config, watch = _agree(group, request), watch if group.rank == 0 else _ignore
        if len(config.sync) > 1 and not request.dry_run:
            result = compare(group, request, config, watch)
        else:
            run = prepare(group, config)
            watch(Prepared(run.task.overview, request.dry_run))
            if request.dry_run:
                result = dry_run(run, request.timeout_seconds)
                watch(result)
            else:
                with Signals() as signals:
                    result = train(group, request, run, signals, watch)
        group.exchange("the end")  # Once one rank exits with a signal's status, a launcher ends the rest.
    return result


def _take_up(group: Group, request: Request) -> Request:
    """An elastic run resumes if any machine has begun it. All machines write to its folder, so each checks its own."""
    assert request.out is not None
    has_begun = stored_settings(dataclasses.replace(request, resume=True)) is not None
    resume = any(group.exchange("the runs so far", has_begun)) or request.resume
    if not has_begun:
        check_unused(request.out, but_for_checkpoints=resume)
    return dataclasses.replace(request, resume=resume)


def _agree(group: Group, request: Request) -> Config:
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
    return config

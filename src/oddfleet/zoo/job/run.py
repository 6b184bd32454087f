"""One rank's part of a job, from the request to exported weights.

The ranks may share no disk, so whatever depends on the run folder is decided where the folder is, and told to the rest
through a group of the job's own.
"""

import contextlib
import dataclasses
import time
import zlib
from pathlib import Path

import torch

from oddfleet.comm.collectives import require_same
from oddfleet.comm.connect import connect
from oddfleet.comm.group import Group
from oddfleet.rows.generators import private_generators
from oddfleet.spec.errors import Error, PeerError
from oddfleet.spec.settings import check_timeout
from oddfleet.trainer import Trainer
from oddfleet.zoo.job import folder as files
from oddfleet.zoo.job.checkpoints import checkpoint_at, saved_steps
from oddfleet.zoo.job.config import Config
from oddfleet.zoo.job.config_file import to_toml
from oddfleet.zoo.job.events import Event, Started, Summary, Watch
from oddfleet.zoo.job.loop import Loop, epoch_batches
from oddfleet.zoo.job.optimizers import Optimization, make_optimization, with_optimizer_defaults
from oddfleet.zoo.job.progress import Progress
from oddfleet.zoo.job.request import PATHS, Request, check_folder, settle, stored_settings
from oddfleet.zoo.job.schedule import total_steps, with_schedule_defaults
from oddfleet.zoo.job.stop import Stop
from oddfleet.zoo.job.tensorboard import tensorboard_watch
from oddfleet.zoo.tasks.load import load_task
from oddfleet.zoo.tasks.task import Task

_OF_THE_MACHINE = (*PATHS, "workers", "microbatch_size", "gradient_checkpointing", "tensorboard")
_FINGERPRINT_ROWS = 16


def run_job(request: Request, watch: Watch = lambda event: None) -> Summary:
    """Call it on every rank. `watch` is called on the main rank."""
    start = time.monotonic()
    with connect(check_timeout(request.timeout_seconds)) as group, group.call("train"), contextlib.ExitStack() as stack:
        config, task = _prepare(group, request)
        optimization = make_optimization(task.model, config)
        progress = Progress(_fingerprint(task))
        facts = {name: str(value) for name, value in vars(config).items() if name not in _OF_THE_MACHINE}
        require_same(group, "their settings", facts | {"the data": progress.data}, "Give every rank the same ones.")

        stop = stack.enter_context(Stop(group))
        folder, saved = _open_folder(group, request, config, stack)
        trainer = stack.enter_context(_make_trainer(config, task, optimization, folder, request.timeout_seconds))
        if saved:
            progress = _resume(trainer, folder, saved, progress.data)
        watches = [watch] if trainer.is_main else []
        if trainer.is_main:
            _write_start(folder, config, task, progress)
            if config.tensorboard:
                watches.append(stack.enter_context(tensorboard_watch(folder / files.TENSORBOARD, trainer.steps)))

        def tell(event: Event) -> None:
            for each in watches:
                each(event)

        started = _started(config, task, folder, trainer.steps)
        tell(started)
        loop = Loop(
            config=config,
            task=task,
            trainer=trainer,
            optimization=optimization,
            progress=progress,
            folder=folder,
            stop=stop,
            watch=tell,
        )
        summary = _finish(loop, loop.run(), started, start)
        tell(summary)
        stack.close()
        group.exchange("the end")  # Once one rank exits with a signal's status, a launcher ends the rest.
    return summary


def _prepare(group: Group, request: Request) -> tuple[Config, Task]:
    """The config has its defaults filled in, so that a run resumes with the values that it began with."""
    stored = next(filter(None, group.exchange("the stored settings", stored_settings(request))), None)
    if group.rank == 0:
        check_folder(request, stored)
    config = settle(request, stored or {}, group.size, is_main=group.rank == 0)
    group.exchange("the check of the settings")
    torch.manual_seed(config.seed)
    task = load_task(config)
    config = with_optimizer_defaults(dataclasses.replace(config, batch_size=task.batch_size), task)
    return with_schedule_defaults(config, epoch_batches(task)), task


def _fingerprint(task: Task) -> str:
    """Of tokens and labels only, since machines may decode an image differently in the last place."""
    rows = len(task.train)
    with private_generators(0, torch.device("cpu")):
        sample = [task.train[index * rows // _FINGERPRINT_ROWS] for index in range(_FINGERPRINT_ROWS)]
    parts = [torch.as_tensor(part) for row in sample for part in row]
    whole_numbers = [part.tolist() for part in parts if not part.is_floating_point()]
    return f"{rows} rows with checksum {zlib.crc32(str(whole_numbers).encode()):08x}"


def _open_folder(group: Group, request: Request, config: Config, stack: contextlib.ExitStack) -> tuple[Path, list[int]]:
    """The run folder, and the steps at which some rank has a checkpoint in it."""
    folder = request.out
    if group.rank == 0:
        folder = folder or files.make_fresh(config.model)
        stack.enter_context(files.claimed(folder))
        if not request.resume:
            files.check_unused(folder)  # Again, since another run may have begun while the data loaded.
    name = group.exchange("the run folder", str(folder))[0]
    folder = folder or Path(name)
    found = group.exchange("the checkpoints", saved_steps(folder) if request.resume else [])
    saved = sorted({step for steps in found for step in steps})
    if group.rank == 0 and request.resume and not saved:
        files.start_over(folder)
    group.exchange("the start")
    return folder, saved


def _make_trainer(config: Config, task: Task, optimization: Optimization, folder: Path, timeout: float) -> Trainer:
    return Trainer(
        task.model,
        optimization.optimizer,
        task.loss,
        layout=config.layout,
        sync=config.sync,
        shares=config.shares or None,
        clip_norm=config.clip_norm or None,
        clip_value=config.clip_value or None,
        precision=None if config.precision == "none" else config.precision,
        microbatch_size=config.microbatch_size,
        ema=config.ema,
        timeout=timeout,
        run_dir=folder,
    )


def _resume(trainer: Trainer, folder: Path, saved: list[int], data: str) -> Progress:
    checkpoint = checkpoint_at(folder, saved[-1])
    try:
        extra = trainer.load(checkpoint)
    except Error as error:
        if isinstance(error, PeerError) or len(saved) == 1:
            raise
        raise Error(f"{error}\nTo resume from step {saved[-2]}, move {checkpoint} away.") from error
    if not isinstance(extra, dict) or extra.get("version") != Progress.version:
        raise Error(f"{checkpoint} was not saved by this version of `oddfleet train`. Resume with what saved it.")
    if extra["data"] != data:
        raise Error(
            f"The run in {folder} was trained on other data: {extra['data']}, where now there are {data}. Give --data "
            "the same data, or start a new run in another folder."
        )
    return Progress(**extra)


def _write_start(folder: Path, config: Config, task: Task, progress: Progress) -> None:
    files.replace_text(folder / files.CONFIG, to_toml(config))
    files.keep_epochs(folder, progress.batches // epoch_batches(task))
    with files.writing(folder):
        (folder / files.ASSETS).mkdir(exist_ok=True)
        task.save_assets(folder / files.ASSETS)


def _started(config: Config, task: Task, folder: Path, step: int) -> Started:
    return Started(
        model=config.model,
        folder=folder,
        parameters=sum(parameter.numel() for parameter in task.model.parameters()),
        trained_parameters=sum(parameter.numel() for parameter in task.model.parameters() if parameter.requires_grad),
        batch_size=task.batch_size,
        step=step,
        total_steps=total_steps(config, epoch_batches(task)),
        epoch_batches=epoch_batches(task),
    )


def _finish(loop: Loop, is_complete: bool, started: Started, start: float) -> Summary:
    trainer, weights = loop.trainer, loop.folder / files.MODEL
    if is_complete:
        trainer.export(weights)
        if trainer.is_main:
            files.copy_assets(loop.folder, weights)
    return Summary(
        folder=loop.folder,
        steps=trainer.steps,
        epochs=loop.epochs,
        parameters=started.parameters,
        trained_parameters=started.trained_parameters,
        plan=trainer.plan,
        seconds=time.monotonic() - start,
        bytes_sent=loop.bytes_sent,
        speed=loop.speed,
        train=loop.train_figures(),
        eval=loop.evaluation.figures if loop.evaluation else None,
        eval_ema=loop.evaluation.ema_figures if loop.evaluation else None,
        sample=loop.task.sample(trainer.predict) if is_complete else None,
        checkpoint=checkpoint_at(loop.folder, trainer.steps),
        weights=weights if is_complete else None,
        stopped_by=loop.stop.signal.name if loop.stop.signal else None,
    )

"""One rank's part of one run, from its settings to exported weights."""

import contextlib
import dataclasses
import logging
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch

from oddfleet.accelerator import has_native_bf16, peak_bytes
from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.data.modes import private_generators
from oddfleet.engine.trainer import Trainer
from oddfleet.recipes.job import events, optimizers
from oddfleet.recipes.job import folder as files
from oddfleet.recipes.job.config import Config, to_toml
from oddfleet.recipes.job.events import tensorboard_watch, wandb_watch
from oddfleet.recipes.job.folder import checkpoint_at
from oddfleet.recipes.job.loop import Loop, Signals, Stop, epoch_batches, sheltered, training_batches
from oddfleet.recipes.job.request import PATHS, JobRequest
from oddfleet.recipes.job.resume import (
    copy_records,
    describe_data,
    files_checksum,
    find_saved_steps,
    restore_second_copy,
    resume,
)
from oddfleet.recipes.tasks.load import default_experts, find_preset, load_task, stored_format
from oddfleet.recipes.tasks.task import Task
from oddfleet.state.quantized import is_part, shape_of

_OF_THE_MACHINE = (*PATHS, "workers", "microbatch_size", "gradient_checkpointing", "tensorboard", "wandb", "trace")
_FINGERPRINT_ROWS = 16
_TRACED_STEPS = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobRun:
    config: Config
    """With its defaults filled in, so that a run resumes with the values that it began with."""
    task: Task
    optimization: optimizers.Optimization
    data: str
    """The training data's fingerprint."""
    started_at: float


def prepare(group: Group, config: Config, *, is_resumed: bool = False) -> JobRun:
    """Load the data, and build the model and its optimizer. Nothing is written."""
    start = time.monotonic()
    config = dataclasses.replace(config, experts=config.experts or default_experts(config.model, group.size))
    config = dataclasses.replace(config, quantize=config.quantize or stored_format(config.model))
    config = config if is_resumed and not config.quantize else _with_fastest_dtype(group, config)
    torch.manual_seed(config.seed)
    task = load_task(config)
    config = dataclasses.replace(config, batch_size=task.batch_size, length=task.length)
    config = optimizers.with_optimizer_defaults(config, task)
    config = optimizers.with_schedule_defaults(config, epoch_batches(task))
    optimizers.check_syncs(config)
    data = describe_data(_fingerprint(task), config.data)
    run = JobRun(config, task, optimizers.make_optimization(task.model, config), data, start)
    facts = {name: str(value) for name, value in vars(config).items() if name not in _OF_THE_MACHINE}
    facts |= {"the data": run.data, "the checksum of --eval-data": files_checksum(config.eval_data)}
    require_same(group, "their settings", facts, "Give every rank the same ones.")
    return run


def _with_fastest_dtype(group: Group, config: Config) -> Config:
    """For a frozen base. A CPU that emulates bfloat16 takes many times as long in it."""
    if config.dtype or not (config.quantize or config.lora) or find_preset(config.model):
        return config
    is_native = all(group.exchange("bfloat16", has_native_bf16(group.device)))
    if not config.quantize:  # A GPU has no memory to spare for weights that are wider than they were saved.
        widens = not is_native and all(member.device == "cpu" for member in group.members)
        return dataclasses.replace(config, dtype="float32") if widens else config
    if is_native:
        return dataclasses.replace(config, dtype="bfloat16")
    if config.precision != "bf16" and all(member.device != "cpu" for member in group.members):
        return dataclasses.replace(config, dtype="float16", precision="fp16")  # For its loss scale.
    return dataclasses.replace(config, dtype="float32")


def dry_run(run: JobRun, timeout: float) -> events.DryRunEnded:
    """Makes the plan, which takes a step, and writes nothing."""
    task = run.task
    with (
        make_trainer(run, run.config.sync[0], None, timeout) as trainer,
        sheltered(training_batches(trainer, task, run.config)) as stream,
    ):
        batch = next(stream)
        trainer.step((batch, None) if task.carries_state else batch)
        parameters, trained = _count_parameters(task)
        return events.DryRunEnded(
            overview=task.overview,
            parameters=parameters,
            trained_parameters=trained,
            batch_size=task.batch_size,
            total_steps=optimizers.total_steps(run.config, epoch_batches(task)),
            plan=trainer.plan,
        )


def train(
    group: Group, request: JobRequest, run: JobRun, signals: Signals, watch: events.EventHandler
) -> events.Summary:
    config = run.config
    with contextlib.ExitStack() as stack:
        folder = claim_folder(group, request, config, stack)
        trainer = stack.enter_context(make_trainer(run, config.sync[0], folder, request.timeout_seconds))
        saved = find_saved_steps(group, trainer, folder, request.elastic) if request.resume else []
        progress = events.JobProgress(run.data, [events.Account() for _ in range(group.size)])
        if saved:
            # Runs from before the templates' marks were read have their conversations split.
            extra = resume(
                trainer, folder, saved, run.data, relabelled=run.task.has_template and config.overflow == "split"
            )
            progress = events.JobProgress.from_extra(extra, group.size)
        _ask_for_trace(group, trainer, run)
        watches = [watch]
        if trainer.is_main:
            _write_start(folder, config, run.task, progress)
            if config.tensorboard:
                watches.append(stack.enter_context(tensorboard_watch(folder / files.TENSORBOARD, trainer.steps)))
            if config.wandb:
                watches.append(stack.enter_context(wandb_watch(folder, config)))
        if request.elastic:
            copy_records(group, folder)
            if saved:
                restore_second_copy(group, trainer, folder, progress)

        def tell(event: events.Event) -> None:
            for each in watches:
                each(event)

        loop = Loop(
            group=group,
            config=config,
            task=run.task,
            trainer=trainer,
            optimization=run.optimization,
            progress=progress,
            folder=folder,
            stop=Stop(group, signals),
            watch=tell,
            elastic=request.elastic,
        )
        started = _started(loop)
        tell(started)
        summary = _finish(loop, loop.run(), started, run.started_at)
        tell(summary)
    return summary


def _fingerprint(task: Task) -> str:
    """Of tokens and labels only, since machines may decode an image differently in the last place."""
    rows = len(task.train)
    with private_generators(0, torch.device("cpu")):
        sample = [task.train[index * rows // _FINGERPRINT_ROWS] for index in range(_FINGERPRINT_ROWS)]
    parts = [torch.as_tensor(part) for row in sample for part in row]
    whole_numbers = [part.tolist() for part in parts if not part.is_floating_point()]
    return f"{rows} rows with checksum {zlib.crc32(str(whole_numbers).encode()):08x}"


def claim_folder(group: Group, request: JobRequest, config: Config, stack: contextlib.ExitStack) -> Path:
    folder = request.out
    if group.rank == 0:
        folder = folder or files.make_fresh(config.model)
        stack.enter_context(files.claimed(folder))
        if not request.resume:
            files.check_unused(folder)  # Again, since another run may have begun while the data loaded.
    name = group.exchange("the run folder", str(folder))[0]
    return folder or Path(name)


def make_trainer(run: JobRun, sync: str, folder: Path | None, timeout: float) -> Trainer:
    config = run.config
    _log.info("Measuring the fleet and placing the model")
    trainer = Trainer(
        run.task.model,
        run.optimization.optimizer,
        run.task.loss,
        layout=config.layout,
        sync=sync,
        shares=config.shares or None,
        clip_norm=config.clip_norm or None,
        clip_value=config.clip_value or None,
        precision=None if config.precision == "none" else config.precision,
        microbatch_size=config.microbatch_size,
        ema=config.ema,
        memory=config.memory,
        weights=run.task.weights,
        timeout=timeout,
        run_dir=folder,
    )
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(trainer)
        run.task.check(trainer.predict)
        on_failure.pop_all()
    return trainer


def _ask_for_trace(group: Group, trainer: Trainer, run: JobRun) -> None:
    config = run.config
    if file := group.exchange("the trace", config.trace)[0]:
        steps = config.trace_steps or _TRACED_STEPS
        spare = max(optimizers.total_steps(config, epoch_batches(run.task)) - trainer.steps - steps, 0)
        warmup = min(events.MEASURING_STEPS + 1, spare) if config.trace_warmup is None else config.trace_warmup
        trainer.trace(file, steps=steps, warmup=warmup, operators=config.trace_operators)


def _write_start(folder: Path, config: Config, task: Task, progress: events.JobProgress) -> None:
    files.replace_text(folder / files.CONFIG, to_toml(config))
    files.keep_epochs(folder, progress.batches // epoch_batches(task))
    with files.writing(folder):
        (folder / files.ASSETS).mkdir(exist_ok=True)
        task.save_assets(folder / files.ASSETS)


def _count_parameters(task: Task) -> tuple[int, int]:
    """All, and those that train."""
    parameters = [each for name, each in task.model.named_parameters() if not is_part(name)]
    sizes = [(shape_of(each).numel(), each.requires_grad) for each in parameters]
    return sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)


def _started(loop: Loop) -> events.Started:
    task = loop.task
    parameters, trained = _count_parameters(task)
    return events.Started(
        model=loop.config.model,
        folder=loop.folder,
        parameters=parameters,
        trained_parameters=trained,
        batch_size=task.batch_size,
        step=loop.trainer.steps,
        total_steps=optimizers.total_steps(loop.config, epoch_batches(task)),
        epoch_batches=epoch_batches(task),
        steps_apart=loop.steps_apart,
    )


def _finish(loop: Loop, is_complete: bool, started: events.Started, start: float) -> events.Summary:
    trainer = loop.trainer
    weights = loop.folder / files.MODEL
    last = loop.evaluation
    if is_complete:
        _log.info("Exporting the weights")
        trainer.export(weights, assets=loop.folder / files.ASSETS)
    return events.Summary(
        folder=loop.folder,
        steps=trainer.steps,
        epochs=loop.epochs,
        parameters=started.parameters,
        trained_parameters=started.trained_parameters,
        plan=trainer.plan,
        seconds=time.monotonic() - start,
        training_seconds=events.merged(loop.progress.accounts).seconds,
        bytes_sent=round(last.diagnostics["total_bytes_sent"]) if last else None,
        speed=loop.speed,
        peak_memory_bytes=loop.group.exchange("the peak memory", peak_bytes(loop.group.device)),
        train=loop.train_figures(),
        eval=last.figures if last else None,
        eval_ema=last.ema_figures if last else None,
        eval_local=last.local_figures if last else None,
        consensus_distance=last.diagnostics.get("consensus_distance") if last else None,
        sample=last.sample if last and is_complete else None,
        checkpoint=checkpoint_at(loop.folder, trainer.steps),
        weights=weights if is_complete else None,
        stopped_by=loop.stop.signal.name if loop.stop.signal else None,
    )

"""`Trainer`: the public interface. Each method is one call that all ranks make, and hands its work to the engine."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from oddfleet.checkpoint.checkpoints import Checkpoints
from oddfleet.checkpoint.export import export_model
from oddfleet.checkpoint.state import CheckpointState
from oddfleet.comm.connect import connect
from oddfleet.config.errors import Error, PeerError
from oddfleet.config.options import Options
from oddfleet.config.plan import Plan
from oddfleet.config.plan_file import fetch_plan
from oddfleet.config.results import BackwardResult, Evaluation, StepResult
from oddfleet.config.settings import check_timeout, read_settings
from oddfleet.config.syncs import Exact
from oddfleet.data.batches import Batches, batch_sampler_of
from oddfleet.data.loading import BatchSource, collate_samples
from oddfleet.data.loss import LossFunction
from oddfleet.engine.engine import Engine
from oddfleet.engine.handover import Handover
from oddfleet.engine.inference import Inference, WeightsName
from oddfleet.engine.planning import Planner
from oddfleet.engine.state import make_state
from oddfleet.engine.telemetry import Recorder
from oddfleet.engine.tracing import StepTracer
from oddfleet.profiler.survey import Identity
from oddfleet.state import quantized
from oddfleet.state.memory import free_host_bytes
from oddfleet.state.start import check_model
from oddfleet.sync.reducers.base import Reducer

Folder = str | os.PathLike[str]
Optimizers = Optimizer | Sequence[Optimizer]


class Trainer:
    """Trains `model` on all ranks, with the result that one process gets. Make every call on every rank.

    Args:
        model: Any module. The trainer moves it to this rank's device, and owns it until `close`.
        optimizer: An optimizer whose `step` takes no argument, or a list of them.
        loss: `loss(model, batch)` returns `mean`, `(mean, count)` or a `Loss`. Default: `model(**batch).loss`.
        layout: Where parameters and work go: `"auto"`, `"data"`, `"sharded"`, `"pipeline"`, `"experts"`, `"spmd"`,
            a `Plan` or a plan's file. `"auto"` chooses the fastest exact plan that fits.
        sync: How replicas agree: `"exact"`, a lossy method such as `"powersgd:rank=4"`, or a `Reducer`.
        split: `"safe"` splits a batch only as far as the result stays exact. `"always"` splits its samples
            regardless, as DDP does, for negatives or BatchNorm statistics of each rank's own.
        shares: Each rank's fixed part of the work, such as `(3, 1, 0)`. Default: measured, and followed.
        scheduler: A scheduler, or a list of them, stepped after every update and saved in checkpoints.
            `ReduceLROnPlateau` is stepped by the first `evaluate` after an update.
        clip_norm: The most that the gradient's 2-norm may be.
        clip_value: The most that any element of the gradient may be, after `clip_norm`.
        precision: `"bf16"` or `"fp16"` for autocast, the latter with loss scaling. Default: the model's own.
        microbatch_size: The most samples in one pass. Default: what fits each device.
        ema: Keeps an average of the weights: a decay such as 0.999, or `"mean:restart=100"`.
        memory: The bytes that a rank may use, such as `"8GB"`, or a list with an entry a rank. Default: what is free.
        weights: Safetensors for a model on the meta device: a file, a folder or a hub name.
        init: Or a function that initialises one module of such a model.
        timeout: Seconds to wait for a rank that doesn't answer.
        run_dir: A folder for the fleet, the plan and each step's figures.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        loss: LossFunction | None = None,
        *,
        layout: str | os.PathLike[str] | Options | Plan = "auto",
        sync: str | Options | Reducer = "exact",
        split: Literal["safe", "always"] = "safe",
        shares: Sequence[float] | None = None,
        scheduler: Any = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        precision: Literal["bf16", "fp16"] | None = None,
        microbatch_size: int | None = None,
        ema: float | str | Options | None = None,
        memory: float | str | Sequence[float | str] | None = None,
        weights: Folder | None = None,
        init: Callable[[nn.Module], object] | None = None,
        timeout: float = 600,
        run_dir: Folder | None = None,
    ) -> None:
        first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        group = self._group = connect(check_timeout(timeout), None if first is None else first.device)
        with contextlib.ExitStack() as undo:
            undo.callback(group.close)
            with group.call("Trainer"):
                layout = fetch_plan(layout, group.rank, group.exchange)
                check_model(model)
                quantized.expose(model)
                identity = Identity(group, model)
                given = layout if isinstance(layout, Plan) else None
                if given:
                    identity.check(given)
                settings = read_settings(
                    group.size, layout, sync, shares, clip_norm, clip_value, microbatch_size, ema, split
                )
                state = self._state = make_state(
                    group,
                    undo,
                    settings,
                    model,
                    loss=loss,
                    optimizer=optimizer,
                    scheduler=scheduler,
                    precision=precision,
                    memory=memory,
                    weights=weights,
                    init=init,
                )
                planner = Planner(state, identity, given if shares is None else None)
                self._recorder = Recorder(group, run_dir, state.profiler.fleet, str(settings.sync))
                undo.callback(self._recorder.close)
                self._tracer = StepTracer(group)
                self._engine = Engine(state, planner, self._recorder, self._tracer)
                self._inference = Inference(self._engine)
                self._checkpoints = Checkpoints(group)
                undo.callback(self._checkpoints.close)
                group.exchange("the end")  # So that no rank goes on if another has refused.
            self._undo = undo.pop_all()
            self._may_talk = True
            self._handover = Handover(self._engine)

    @property
    def plan(self) -> Plan:
        """The plan in force. Before the first batch, nothing in it is measured."""
        return self._engine.plan()

    @property
    def steps(self) -> int:
        """The number of updates so far. Skipped steps don't count, except under a local sync."""
        return self._state.progress.steps

    @property
    def is_main(self) -> bool:
        return self._group.rank == 0

    @property
    def device(self) -> torch.device:
        """This rank's device, for a teacher or class weights that the loss closes over."""
        return self._group.device

    def step(self, batch: Any, *, loss: LossFunction | None = None, optimizer: Optimizers | None = None) -> StepResult:
        """One update from a global batch, which is the same on every rank, or from one of `batches`.

        It is `backward(batch, loss=loss, last=True)` and then `update(optimizer)`.
        """
        with self._handover.call(self._name_of_call("step", optimizer)):
            self._engine.backward(batch, loss, last=True, keep=False)
            return self._engine.update(optimizer)

    def backward(self, batch: Any, *, loss: LossFunction | None = None, last: bool = False) -> BackwardResult:
        """The first half of a step: add a global batch's gradients to those since the last update.

        Calls with the same loss function accumulate as one batch, and different losses add up. `last` says that
        `update` comes next, so that the sync can overlap this call.
        """
        with self._handover.call(self._name_of_backward()):
            self._engine.backward(batch, loss, last=last, keep=True)
            return self._engine.latest_result()

    def update(self, optimizer: Optimizers | None = None) -> StepResult:
        """The second half: sync, clip, and step all optimizers or only these. The gradients stay readable."""
        with self._handover.call(self._name_of_call("update", optimizer)):
            if len(self._state.update.optimizers) > 1:  # The call's name shows a rank that has chosen others.
                self._engine.parallelism.sync.peers.exchange("the choice of optimizers")
            return self._engine.update(optimizer)

    def batches(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        epochs: int | None = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        workers: int = 0,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
    ) -> Batches:
        """Global batches of which each rank loads only its samples. They resume from a checkpoint.

        Their order and any augmentation depend on `seed` alone. With `epochs=None` they don't end. A `sampler` or a
        `batch_sampler` sets the order as it does for a `DataLoader`, in place of `shuffle`.
        """
        with self._handover.call("batches"):
            order = batch_sampler_of(sampler, batch_sampler, batch_size, drop_last)
            size = 1 if batch_sampler is not None else batch_size or 0
            source = BatchSource(dataset, size, shuffle and order is None, drop_last, seed, collate or collate_samples)
            return Batches(self._group, source, epochs, workers, self._state.positions, self._inference.portion, order)

    def evaluate(self, batches: Iterable[Any], *, weights: WeightsName = None) -> Evaluation:
        """The loss and metrics over every sample exactly once, in eval mode."""
        with self._handover.call("evaluate"):
            self._recorder.begin(self._state.progress.run, self.steps)
            result = self._inference.evaluate(batches, weights)
            self._recorder.evaluation(self.steps, result, weights)
            if weights != "local":  # Each replica has another loss then.
                self._state.update.step_plateau_schedulers(result.loss)
        return result

    def predict(self, batch: Any, call: Callable[[Any, Any], Any] | None = None, *, weights: WeightsName = None) -> Any:
        """`call(model, batch)` for all samples in order, in eval mode, on every rank. Default: the model's output."""
        with self._handover.call("predict"):
            return self._inference.predict(batch, call, weights)

    def state_dict(self, *, weights: WeightsName = None) -> dict[str, Any]:
        """A copy of the whole model under its own keys, on the main rank's CPU. Other ranks get an empty dict.

        Under a local sync it is the replicas' average, and with `weights="local"` each rank gets its own.
        """
        with self._handover.call("state_dict"), self._inference.using(weights):
            if weights == "local":
                return self._state.weights.own_state_dict()
            return self._state.weights.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Set the model's weights and buffers from the main rank's `state`."""
        with self._handover.call("load_state_dict"):
            self._engine.discard_step()
            self._engine.require_whole()
            self._state.sharded_state.park()
            self._state.weights.load_state_dict(state)
            self._engine.parallelism.sync.load_state_dict({})

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """`with` this, on every rank, the model and the optimizers are whole and ordinary under any plan, if they fit.

        The main rank's changes to the weights are kept.
        """
        return self._handover.gathered()

    def save(self, folder: Folder, extra: Any = None, *, background: bool = False, overwrite: bool = False) -> None:
        """Write a checkpoint, on two machines if they share no disk. The main rank's `extra` holds tensors and JSON.

        With `background`, training goes on. `save`, `load`, `checkpoints`, `close` and the process's exit wait for it.
        With `overwrite`, it may replace another run's checkpoint.
        """
        with self._handover.call("save"):
            if self._engine.pending:
                raise Error("save was called between backward and update, where a run can't resume. Save after update.")
            self._inference.settle()
            self._checkpoints.save(
                self._checkpoint_state(), Path(folder), extra, background=background, overwrite=overwrite
            )

    def load(self, folder: Folder, *, only: Literal["weights"] | None = None) -> Any:
        """Resume from a checkpoint that any rank can read, whatever fleet wrote it. Returns its `extra`.

        With `only="weights"` it takes just the model, and this trainer stays a run of its own.
        """
        with self._handover.call("load"):
            self._engine.discard_step()
            if only is not None:
                self._engine.require_whole()
            extra = self._checkpoints.load(self._checkpoint_state(), Path(folder), only)
            if only is None:
                self._engine.is_torn = False
                self._recorder.rewind()
            return extra

    def checkpoints(self, folder: Folder, pattern: str = "*") -> list[Path]:
        """The whole checkpoints inside `folder` on any machine, oldest first, of the run that saved last."""
        with self._handover.call("checkpoints"):
            self._inference.settle(reads_model=False)
            return self._checkpoints.find(Path(folder), pattern)

    def prune(self, folder: Folder, keep: int, *, pattern: str = "*", spare: Iterable[Folder] = ()) -> None:
        """Remove this run's checkpoints inside `folder` on every machine, but for the newest `keep` and `spare`.

        It removes only those whose names differ from the latest one's in their numbers alone.
        """
        with self._handover.call("prune"):
            self._inference.settle(reads_model=False)
            self._checkpoints.prune(self._state.progress.run, Path(folder), keep, pattern, spare)

    def export(
        self, folder: Folder, *, weights: WeightsName = None, overwrite: bool = False, assets: Folder | None = None
    ) -> None:
        """Write weights that load without oddfleet: `save_pretrained`'s files, or else `model.safetensors`.

        With `overwrite`, it may replace another run's export. The files in the folder `assets` go beside the weights.
        """
        beside = None if assets is None else Path(assets)
        with self._handover.call("export"), self._inference.using(weights):
            export_model(
                self._group,
                self._state.weights,
                self._state.progress.run,
                Path(folder),
                overwrite=overwrite,
                assets=beside,
            )

    def log(self, figures: Mapping[str, Any]) -> None:
        """Add figures of your own to the latest step's line in the run folder. Only the main rank's count."""
        self._recorder.log(self.steps, figures)

    def trace(self, file: Folder, *, steps: int = 3, warmup: int = 1, operators: bool = False) -> None:
        """After `warmup` more steps, record `steps` of all ranks as one Chrome trace, on the main rank's disk.

        With `operators` it holds `torch.profiler`'s too. TensorBoard finds a file named `*.pt.trace.json`.
        """
        with self._handover.call("trace"):
            self._tracer.request(file, steps=steps, warmup=warmup, operators=operators)

    def close(self) -> None:
        """Release the connections, and the model, which keeps its trained weights.

        A split model is first made whole again, on the CPU, unless it was built on the meta device or doesn't fit.
        """
        with self._undo:
            may_talk = self._may_talk
            self._may_talk = False
            with contextlib.suppress(PeerError):
                self._handover.take_back(may_talk=may_talk)
            self._undo.callback(self._handover.close)
            self._engine.discard_step()
            self._tracer.close()
            if self._state.sharded_state.is_split and may_talk:
                with contextlib.suppress(PeerError), self._group.call("close"):
                    self._engine.parallelism.catch_up_spares()
                    self._state.sharded_state.hand_back(free_host_bytes(self._group))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._may_talk &= error is None
        if isinstance(error, Exception):
            self._group.fail(error)
        self.close()

    def _name_of_backward(self) -> str:
        pending = self._engine.pending
        return f"backward {len(pending.calls) + 1 if pending else 1} of step {self.steps + 1}"

    def _name_of_call(self, kind: str, optimizer: Optimizers | None) -> str:
        """Every message carries it, so ranks that are at other steps, or step other optimizers, find out."""
        name = f"{kind} {self.steps + 1}"
        listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        places = [str(place) for place, own in enumerate(self._state.update.optimizers) if own in listed]
        return f"{name} of optimizer {' and '.join(places)}" if places else name

    def _checkpoint_state(self) -> CheckpointState:
        state = self._state
        engine = self._engine
        parallelism = engine.parallelism

        def follow(topology_name: str) -> CheckpointState:
            engine.reconfigure(engine.planner.follow(topology_name, parallelism.topology))
            return self._checkpoint_state()

        return CheckpointState(
            weights=state.weights,
            optimizers=state.update.optimizers,
            schedulers=state.update.schedulers,
            average=state.average,
            progress=state.progress,
            shared={"positions": state.positions},
            own={"gradient_scale": state.scale, "traffic": state.traffic},
            sync_name=state.settings.sync.method(),
            sync=parallelism.sync,
            placement_name=parallelism.topology.name,
            layout=parallelism.layout,
            repeats_plan=parallelism.topology.shares is not None or parallelism.is_lossy,
            follow=follow if engine.planner.is_open and not isinstance(state.settings.sync, Exact) else None,
        )

    def _continue_run(self, run: str) -> None:
        """For `oddfleet train`, whose folder says which run this is, whether or not that has a checkpoint yet."""
        self._state.progress.run = run
        self._checkpoints.consider_only(run)

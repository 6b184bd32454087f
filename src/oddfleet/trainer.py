"""The trainer. A step is: layout (forward, backward) → sync → clip → optimizer, whatever the layout and the sync."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from oddfleet.checkpoint.checkpoints import Checkpoints
from oddfleet.checkpoint.export import export_model
from oddfleet.checkpoint.state import Progress, Traffic, TrainingState
from oddfleet.checkpoint.weights import Weights
from oddfleet.comm.connect import connect
from oddfleet.comm.raw import checksum
from oddfleet.comm.timeline import Stopwatch
from oddfleet.data.batches import Batches, Positions
from oddfleet.data.collate import collate_rows
from oddfleet.data.loading import Source
from oddfleet.inference import Inference, WeightsName
from oddfleet.layouts.protocol import Layout
from oddfleet.pieces.piece import Piece
from oddfleet.pieces.scale import GradientScale
from oddfleet.pieces.start import check_model
from oddfleet.planner.arrangement import Arrangement
from oddfleet.planner.identity import Identity
from oddfleet.planner.pilot import Pilot, Rearranged
from oddfleet.planner.planner import Planner
from oddfleet.planner.setup import make_means
from oddfleet.probe.memory import free_host_bytes
from oddfleet.reducers.protocol import Reducer
from oddfleet.report.meter import Meter
from oddfleet.report.recorder import Recorder
from oddfleet.report.trace import Tracer
from oddfleet.rows.batch import Batch, read_batch
from oddfleet.rows.fingerprint import fingerprint, require_same_batch
from oddfleet.rows.generators import derive_seed
from oddfleet.rows.loss import LossFunction
from oddfleet.spec.disk import new_run
from oddfleet.spec.errors import PeerError
from oddfleet.spec.options import Options
from oddfleet.spec.plan import Plan
from oddfleet.spec.plan_file import fetch_plan
from oddfleet.spec.results import Evaluation, StepResult
from oddfleet.spec.settings import check_timeout, placed_by, read_settings
from oddfleet.spec.shares import Split
from oddfleet.spec.syncs import Exact
from oddfleet.spec.tally import Tally, mean_loss, mean_metrics, total_count
from oddfleet.sync.protocol import Sync

Folder = str | os.PathLike[str]


class Trainer:
    """Trains `model` on all ranks, with the result that one process gets. Make every call on every rank.

    Args:
        model: Any module. The trainer moves it to this rank's device, and owns it until `close`.
        optimizer: An optimizer whose `step` takes no argument, or a list of them.
        loss: `loss(model, batch)` returns `mean`, `(mean, count)` or a `Loss`. Default: `model(**batch).loss`.
        layout: Where parameters and work go: `"auto"`, `"data"`, `"sharded"`, `"pipeline"`, `"experts"`, `"spmd"`,
            a `Plan` or a plan's file. `"auto"` chooses the fastest exact plan that fits.
        sync: How replicas agree: `"exact"`, a lossy method such as `"powersgd:rank=4"`, or a `Reducer`.
        shares: Each rank's fixed part of the work, such as `(3, 1, 0)`. Default: measured, and followed.
        scheduler: A scheduler, or a list of them, stepped after every update and saved in checkpoints.
        clip_norm: The most that the gradient's 2-norm may be.
        clip_value: The most that any element of the gradient may be, after `clip_norm`.
        precision: `"bf16"` or `"fp16"` for autocast, the latter with loss scaling. Default: the model's own.
        microbatch_size: The most rows in one pass. Default: what fits each device.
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
        optimizer: Optimizer | Sequence[Optimizer],
        loss: LossFunction | None = None,
        *,
        layout: str | os.PathLike[str] | Options | Plan = "auto",
        sync: str | Options | Reducer = "exact",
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
                check_model(model, group.size)
                identity, given = Identity(group, model), layout if isinstance(layout, Plan) else None
                if given:
                    identity.check(given)
                settings = read_settings(group.size, layout, sync, shares, clip_norm, clip_value, microbatch_size, ema)
                means = self._means = make_means(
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
                self._model, self._holdings, self._update = model, means.holdings, means.update
                self._pilot = Pilot(means, identity, given if shares is None else None)
                undo.callback(self._pilot.close)
                self._scale = GradientScale(dynamic=precision == "fp16")
                self._positions, self._traffic = Positions(group), Traffic()
                self._recorder = Recorder(group, run_dir, means.instruments.fleet, str(settings.sync))
                undo.callback(self._recorder.close)
                self._tracer, self._weights = Tracer(group), Weights(group, model, means.holdings)
                seed = derive_seed(checksum(torch.get_rng_state()), list(means.holdings.parameters))
                self._progress = Progress(*group.exchange("the end", [new_run(), seed])[0])
                self._lead: Stopwatch | None = None
                """Runs from one step's gradients to the next one's first pass."""
                self._inference = Inference(means, self._pilot, self._weights, self._progress, self._traffic)
                self._checkpoints = Checkpoints(group)
                undo.callback(self._checkpoints.close)
            self._undo, self._may_talk = undo.pop_all(), True

    @property
    def plan(self) -> Plan:
        """The plan in force. Before the first batch, nothing in it is measured."""
        return self._pilot.plan()

    @property
    def steps(self) -> int:
        """The number of updates so far. Skipped steps don't count, except under gossip and DiLoCo."""
        return self._progress.steps

    @property
    def is_main(self) -> bool:
        return self._group.rank == 0

    @property
    def device(self) -> torch.device:
        """This rank's device, for a teacher or class weights that the loss closes over."""
        return self._group.device

    def step(self, batch: Any) -> StepResult:
        """One update from a global batch, which is the same on every rank, or from one of `batches`."""
        group, progress = self._group, self._progress
        with group.call(f"step {progress.steps + 1}"), self._tracer.step(progress.steps + 1), torch.enable_grad():
            rows = read_batch(batch)
            self._positions.check(rows)
            self._recorder.begin(progress.run, progress.steps)
            result = None
            while result is None:
                if self._planner.profile is None:
                    with self._inference.private("rehearsal"):
                        self._pilot.prepare(rows, functools.partial(self._rehearse, rows))
                split = self._inference.split_of(rows, training=True)
                with contextlib.suppress(Rearranged):
                    result = self._step(rows, split, self._holdings.trained())
            self._positions.passed(rows)
            self._weights.note_trained(self._holdings.trained_names())
            self._traffic.add(result.bytes_sent, result.diagnostics["messages_sent"])
            self._recorder.step(progress.steps, result, split, self._pilot.plan)
        return result

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        *,
        epochs: int | None = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        workers: int = 0,
    ) -> Batches:
        """Global batches of which each rank loads only its rows. They resume from a checkpoint.

        Their order and any augmentation depend on `seed` alone. With `epochs=None` they don't end.
        """
        with self._group.call("batches"):
            source = Source(dataset, batch_size, shuffle, drop_last, seed, collate or collate_rows)
            return Batches(self._group, source, epochs, workers, self._positions, self._inference.portion)

    def evaluate(self, batches: Iterable[Any], *, weights: WeightsName = None) -> Evaluation:
        """The loss and metrics over every row exactly once, in eval mode."""
        with self._group.call("evaluate"):
            self._recorder.begin(self._progress.run, self.steps)
            result = self._inference.evaluate(batches, weights)
            self._recorder.evaluation(self.steps, result, weights)
        return result

    def predict(self, batch: Any, call: Callable[[Any, Any], Any] | None = None, *, weights: WeightsName = None) -> Any:
        """`call(model, batch)` for all rows in order, in eval mode, on every rank. Default: the model's output."""
        with self._group.call("predict"):
            return self._inference.predict(batch, call, weights)

    def state_dict(self, *, weights: WeightsName = None) -> dict[str, Any]:
        """A copy of the whole model under its own keys, on the main rank's CPU. Other ranks get an empty dict.

        Under gossip and DiLoCo it is the replicas' average, and with `weights="local"` each rank gets its own.
        """
        with self._group.call("state_dict"), self._inference.using(weights):
            if weights == "local":
                return self._weights.own_state_dict()
            return self._weights.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Set the model's weights and buffers from the main rank's `state`."""
        with self._group.call("load_state_dict"):
            self._holdings.park()
            self._weights.load_state_dict(state)
            self._sync.load_state_dict({})

    def save(self, folder: Folder, extra: Any = None, *, background: bool = False, overwrite: bool = False) -> None:
        """Write a checkpoint, on two machines if they share no disk. The main rank's `extra` holds tensors and JSON.

        With `background`, training goes on. `save`, `load`, `checkpoints`, `close` and the process's exit wait for it.
        With `overwrite`, it may replace another run's checkpoint.
        """
        with self._group.call("save"):
            self._inference.settle()
            self._checkpoints.save(self._state, Path(folder), extra, background=background, overwrite=overwrite)

    def load(self, folder: Folder, *, only: Literal["weights"] | None = None) -> Any:
        """Resume from a checkpoint that any rank can read, whatever fleet wrote it. Returns its `extra`.

        With `only="weights"` it takes just the model, and this trainer stays a run of its own.
        """
        with self._group.call("load"):
            extra = self._checkpoints.load(self._state, Path(folder), only)
            if only is None:
                self._recorder.rewind()
            return extra

    def checkpoints(self, folder: Folder, pattern: str = "*") -> list[Path]:
        """The whole checkpoints inside `folder` on any machine, oldest first, of the run that saved last."""
        with self._group.call("checkpoints"):
            self._inference.settle()
            return self._checkpoints.find(Path(folder), pattern)

    def prune(self, folder: Folder, keep: int, *, pattern: str = "*", spare: Iterable[Folder] = ()) -> None:
        """Remove this run's checkpoints inside `folder` on every machine, but for the newest `keep` and `spare`.

        It removes only those whose names differ from the latest one's in their numbers alone.
        """
        with self._group.call("prune"):
            self._inference.settle()
            self._checkpoints.prune(self._progress.run, Path(folder), keep, pattern, spare)

    def export(
        self, folder: Folder, *, weights: WeightsName = None, overwrite: bool = False, assets: Folder | None = None
    ) -> None:
        """Write weights that load without oddfleet: `save_pretrained`'s files, or else `model.safetensors`.

        With `overwrite`, it may replace another run's export. The files in the folder `assets` go beside the weights.
        """
        beside = None if assets is None else Path(assets)
        with self._group.call("export"), self._inference.using(weights):
            export_model(
                self._group, self._weights, self._progress.run, Path(folder), overwrite=overwrite, assets=beside
            )

    def log(self, figures: Mapping[str, Any]) -> None:
        """Add figures of your own to the latest step's line in the run folder. Only the main rank's count."""
        self._recorder.log(self.steps, figures)

    def trace(self, file: Folder, *, steps: int = 3, warmup: int = 1, operators: bool = False) -> None:
        """After `warmup` more steps, record `steps` of all ranks as one Chrome trace, on the main rank's disk.

        With `operators` it holds `torch.profiler`'s too. TensorBoard finds a file named `*.pt.trace.json`.
        """
        with self._group.call("trace"):
            self._tracer.request(file, steps=steps, warmup=warmup, operators=operators)

    def close(self) -> None:
        """Release the connections, and the model, which keeps its trained weights.

        A split model is first made whole again, on the CPU, unless it was built on the meta device or doesn't fit.
        """
        with self._undo:
            self._tracer.close()
            may_talk, self._may_talk = self._may_talk, False
            if self._holdings.is_split and may_talk:
                with contextlib.suppress(PeerError), self._group.call("close"):
                    self._arrangement.sidelines.catch_up(self._model, None, self._layout)
                    self._holdings.hand_back(free_host_bytes(self._group))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._may_talk &= error is None
        if isinstance(error, Exception):
            self._group.fail(error)
        self.close()

    @property
    def _arrangement(self) -> Arrangement:
        return self._pilot.arrangement

    @property
    def _layout(self) -> Layout:
        return self._arrangement.layout

    @property
    def _sync(self) -> Sync:
        return self._arrangement.sync

    @property
    def _planner(self) -> Planner:
        return self._arrangement.planner

    @property
    def _state(self) -> TrainingState:
        settings, arrangement = self._means.settings, self._arrangement

        def follow(placement_name: str) -> TrainingState:
            self._pilot.settle_on(placed_by(placement_name))
            return self._state

        return TrainingState(
            self._weights,
            self._update.optimizers,
            self._update.schedulers,
            self._means.average,
            self._progress,
            {"positions": self._positions},
            {"gradient_scale": self._scale, "traffic": self._traffic},
            settings.sync.method(),
            arrangement.sync,
            settings.placement_name(arrangement.options),
            arrangement.layout,
            arrangement.repeats_plan,
            follow if self._pilot.is_open and not isinstance(settings.sync, Exact) else None,
        )

    def _continue_run(self, run: str) -> None:
        """For `oddfleet train`, whose folder says which run this is, whether or not that has a checkpoint yet."""
        self._progress.run = run
        self._checkpoints.consider_only(run)

    def _rehearse(self, rows: Batch) -> None:
        profile, link = self._planner.measure(rows, self._inference.split_of(rows, training=True))
        self._sync.prepare(profile, link)
        self._scale.expect(profile.terms_per_row)

    def _step(self, rows: Batch, split: Split, trained: Sequence[Piece]) -> StepResult:
        arrangement, layout, sync, progress = self._arrangement, self._layout, self._sync, self._progress
        meter, factor = Meter(self._group), self._scale.factor(rows.rows)
        try:
            attempt = functools.partial(self._gradients, rows, split, trained, factor, meter)
            own, tallies = self._pilot.retrying(attempt)
            carry = layout.carry(tallies)
            weight = sync.gradient_weight(sum(tally.rows for tally in tallies) / rows.rows)
            with meter.phase("optimizer"), self._group.span("optimizer"):
                applied = self._update.apply(trained, factor * total_count(tallies), mean_loss(tallies), weight)
            detailed = arrangement.inspection.is_due(progress.batches + 1)
            figures = arrangement.inspection.figures(trained, applied.grad_norms) if detailed else {}
            if applied.updated:
                layout.commit(tallies)
        finally:
            layout.roll_back()

        state = self._weights.pieces()
        with meter.phase("sync"):
            known = sync.conclude(tallies, applied.updated, state)
        if arrangement.sidelines.exist:
            tallies, applied, carry = arrangement.tell_idle_ranks(own, applied, carry, progress.steps + 1)
            known = [tallies]
        for fleet_tallies in known:
            self._pilot.observe(meter.seconds(), fleet_tallies)
            self._recorder.observe(fleet_tallies)
        progress.batches += 1
        diagnostics = self._scale.diagnostics() | sync.diagnostics(detailed) | layout.diagnostics() | figures
        if total_count(tallies):
            self._scale.record(finite=applied.updated)
        if applied.updated or sync.local:  # Replicas that step apart must still count alike.
            progress.steps += 1
            self._update.step_schedulers()
            if self._means.average:
                self._means.average.update(state)
        return StepResult(
            loss=mean_loss(tallies),
            grad_norm=applied.grad_norm,
            skipped=not applied.updated,
            seconds=meter.seconds(),
            bytes_sent=meter.bytes_sent(),
            metrics=mean_metrics(tallies),
            diagnostics=meter.diagnostics() | diagnostics,
            carry=carry,
        )

    def _gradients(
        self, rows: Batch, split: Split, trained: Sequence[Piece], factor: float, meter: Meter
    ) -> tuple[Tally, list[Tally]]:
        """Returns this rank's tally, and those of its peers."""
        group, sync, progress = self._group, self._sync, self._progress
        marks = fingerprint(group, rows)
        sync.begin(trained, factor, progress.seed)
        lead, start = self._lead, group.working_seconds()
        if lead:
            lead.stop()
        with self._inference.private("step", progress.batches):
            tally = self._layout.backward(rows, split, trained, factor, sync)
        tally.fingerprint, tally.lead_seconds = marks, lead.read() if lead else None
        tally.totals, self._lead = self._recorder.totals, group.stopwatch().start()
        meter.add(forward=tally.forward_seconds, backward=group.working_seconds() - start - tally.forward_seconds)
        with meter.phase("sync"):
            tallies = sync.finish(tally)
        require_same_batch(sync.peers, [tally.fingerprint for tally in tallies], f"at step {progress.steps + 1}")
        return tally, tallies

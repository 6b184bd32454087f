"""The trainer. A step is: layout (forward, backward) → sync → clip → optimizer, whatever the layout and the sync."""

import contextlib
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from oddfleet.checkpoint.checkpoints import Checkpoints
from oddfleet.checkpoint.export import export_model
from oddfleet.checkpoint.recipe import make_recipe
from oddfleet.checkpoint.state import Progress, Traffic, TrainingState
from oddfleet.checkpoint.weights import Weights
from oddfleet.comm.collectives import require_same
from oddfleet.comm.connect import connect
from oddfleet.comm.raw import checksum
from oddfleet.data.batches import Batches, Positions, for_evaluation
from oddfleet.data.collate import collate_rows
from oddfleet.data.loading import Source
from oddfleet.layouts.choose import make_layout
from oddfleet.layouts.protocol import Context
from oddfleet.pieces.average import Average
from oddfleet.pieces.fill.filler import Filler
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.piece import Piece
from oddfleet.pieces.scale import GradientScale, autocast_dtype
from oddfleet.pieces.start import Claim, check_model, start_alike
from oddfleet.pieces.update import Update
from oddfleet.planner.planner import Planner
from oddfleet.probe.instruments import Instruments
from oddfleet.probe.memory import free_host_bytes, measure_budgets
from oddfleet.reducers.protocol import Reducer
from oddfleet.report.inspection import Inspection
from oddfleet.report.meter import Meter
from oddfleet.report.recorder import Recorder
from oddfleet.report.trace import Tracer
from oddfleet.rows.batch import Batch, read_batch
from oddfleet.rows.default_loss import DefaultLoss
from oddfleet.rows.fingerprint import fingerprint, require_same_batch
from oddfleet.rows.generators import derive_seed, private_generators
from oddfleet.rows.join import padding_of
from oddfleet.rows.loss import LossFunction, Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.rows.modes import eval_mode
from oddfleet.spec.errors import Error, PeerError
from oddfleet.spec.manifest import Recipe
from oddfleet.spec.options import Options
from oddfleet.spec.plan import Plan
from oddfleet.spec.results import Evaluation, StepResult
from oddfleet.spec.settings import check_timeout, read_settings
from oddfleet.spec.shares import Split
from oddfleet.spec.syncs import Exact
from oddfleet.spec.tally import Tally, mean_loss, mean_metrics, total_count
from oddfleet.sync.choose import make_sync

Folder = str | os.PathLike[str]
WeightsName = Literal["ema", "local"] | None


class Trainer:
    """Trains `model` on all ranks, with the result that one process gets. Make every call on every rank.

    Args:
        model: Any module. The trainer moves it to this rank's device, and owns it until `close`.
        optimizer: An optimizer whose `step` takes no argument, or a list of them.
        loss: `loss(model, batch)` returns `mean`, `(mean, count)` or a `Loss`. Default: `model(**batch).loss`.
        layout: Where parameters and work go: `"auto"`, `"data"`, `"sharded"`, `"pipeline"`, `"experts"`, `"spmd"`,
            or a `Plan`.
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
        layout: str | Options | Plan = "auto",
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
                settings = read_settings(group.size, layout, sync, shares, clip_norm, clip_value, microbatch_size, ema)
                check_model(model, group.size)
                if not callable(loss) and loss is not None:
                    raise Error(f"loss must be a function of the model and a batch, not a {type(loss).__name__}.")
                facts = settings.common() | {"precision": str(precision)}
                require_same(group, "their arguments", facts, "Give the trainer the same ones on every rank.")
                size = settings.layout.replica_size(group.size)
                first_rank = group.rank - group.rank % size
                replica = self._replica = group.among(range(first_rank, first_rank + size))
                objective = Objective(model, loss or DefaultLoss(), group.device, autocast_dtype(precision))
                self._update = Update(group, replica, optimizer, scheduler, settings.clip_norm, settings.clip_value)
                optimizers, average = self._update.optimizers, Average(settings.ema) if settings.ema else None

                filler = Filler(group, model, weights, init)
                undo.callback(Claim(model).release)
                holdings = self._holdings = Holdings(group, replica, model, optimizers, average, filler)
                undo.callback(holdings.release)
                start_alike(group, model, optimizers, filler.names)

                limit, budgets = RowLimit(settings.microbatch_size), measure_budgets(group, memory, model.parameters())
                probe = Instruments(group, objective, holdings, limit, budgets[group.rank], memory is not None)
                stateless = isinstance(settings.sync, Exact)
                may_move = stateless or replica is group
                context = Context(group, replica, objective, limit, holdings, probe, settings.shares, budgets, may_move)
                self._model, self._layout = model, make_layout(settings.layout, context)
                undo.callback(self._layout.close)
                self._sync = make_sync(settings.sync, group, replica, self._layout)

                self._planner = Planner(context, settings.layout, self._layout, self._sync.sends_gradients)
                self._scale = GradientScale(dynamic=precision == "fp16")
                self._positions = Positions()
                self._traffic = Traffic()
                self._inspection = Inspection(group, replica, settings.sync, holdings, self._update)
                self._recorder = Recorder(group, run_dir, probe.fleet, str(settings.sync))
                undo.callback(self._recorder.close)
                self._tracer = Tracer(group)
                seed = derive_seed(checksum(torch.get_rng_state()), list(holdings.parameters))
                self._state = TrainingState(
                    Weights(group, model, holdings),
                    optimizers,
                    self._update.schedulers,
                    average,
                    Progress(*group.exchange("the end", [secrets.token_hex(8), seed])[0]),
                    {"positions": self._positions},
                    {"gradient_scale": self._scale, "traffic": self._traffic},
                    settings.sync.method(),
                    self._sync,
                    settings.placement_name(),
                    self._layout,
                    repeats_plan=settings.shares is not None or not stateless,
                )
                self._synced_at: float | None = None
                self._evaluators = group
                self._checkpoints = Checkpoints(group)
                undo.callback(self._checkpoints.close)
            self._undo, self._failed = undo.pop_all(), False

    @property
    def plan(self) -> Plan:
        """The plan in force. Before the first batch, nothing in it is measured."""
        return self._planner.plan()

    @property
    def steps(self) -> int:
        """The number of updates so far. Skipped steps don't count, except under gossip and DiLoCo."""
        return self._state.progress.steps

    @property
    def is_main(self) -> bool:
        return self._group.rank == 0

    def step(self, batch: Any) -> StepResult:
        """One update from a global batch, which is the same on every rank, or from one of `batches`."""
        group, progress = self._group, self._state.progress
        with group.call(f"step {progress.steps + 1}"), self._tracer.step(progress.steps + 1), torch.enable_grad():
            rows = read_batch(batch)
            self._recorder.begin(progress.run, progress.steps)
            if self._planner.profile is None:
                self._prepare(rows)
            split = self._split_of(rows, training=True)
            result = self._step(rows, split, self._holdings.trained())
            self._positions.passed(rows)
            self._traffic.add(result.bytes_sent, result.diagnostics["messages_sent"])
            self._recorder.step(progress.steps, result, split, self._planner.plan)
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
            source = Source(dataset, batch_size, shuffle, drop_last, seed, collate or collate_rows, self._planner.taker)
            return Batches(self._group, source, epochs, workers, self._positions, self._split)

    def evaluate(self, batches: Iterable[Any], *, weights: WeightsName = None) -> Evaluation:
        """The loss and metrics over every row exactly once, in eval mode."""
        group, progress = self._group, self._state.progress

        def attempt(rows: Batch) -> list[Tally]:
            tally = self._layout.evaluate(rows, self._split_of(rows, training=False), self._evaluators)
            tally.fingerprint = fingerprint(self._evaluators, rows)
            return [Tally(**fields) for fields in self._evaluators.exchange("the end of a batch", vars(tally))]

        with group.call("evaluate"), self._inferring(), contextlib.ExitStack() as stack:
            if self._planner.profile is None and self._layout.rows_by_replica:
                # The layout may plan on its first batch, and pieces must not move while other weights stand in them.
                first = list(itertools.islice(rest := for_evaluation(batches), 1))
                batches = batches if isinstance(batches, Batches) else itertools.chain(first, rest)
                self._settle()
                for batch in first:
                    with self._private("rehearsal"):
                        group.retrying(functools.partial(attempt, read_batch(batch)), self._layout.recover)
            distances = stack.enter_context(self._using(weights))
            self._recorder.begin(progress.run, progress.steps)
            tallies: list[Tally] = []
            for index, batch in enumerate(for_evaluation(batches)):
                with self._private("evaluation", index):
                    rows = read_batch(batch)
                    latest = self._evaluators.retrying(functools.partial(attempt, rows), self._layout.recover)
                marks = [tally.fingerprint for tally in latest]
                require_same_batch(self._evaluators, marks, f"as batch {index + 1} to evaluate")
                tallies += latest
            group.exchange("the end of the batches")
            if not tallies:
                raise Error("evaluate was given no batches. If they come from a generator, it may be used up.")
            diagnostics = self._traffic.state_dict() | distances
            result = Evaluation(loss=mean_loss(tallies), metrics=mean_metrics(tallies), diagnostics=diagnostics)
            self._recorder.evaluation(progress.steps, result, weights)
        return result

    def predict(self, batch: Any, call: Callable[[Any, Any], Any] | None = None, *, weights: WeightsName = None) -> Any:
        """`call(model, batch)` for all rows in order, in eval mode, on every rank. Default: the model's output."""
        group, progress = self._group, self._state.progress
        with group.call("predict"), self._using(weights), self._inferring():
            rows = read_batch(batch)
            marks, sizes = zip(*group.exchange("the batch", [fingerprint(group, rows), rows.row_sizes]), strict=True)
            require_same_batch(group, marks, "to predict")
            padding = padding_of(self._model) if all(each == sizes[0] for each in sizes) else None
            split, peers = self._split_of(rows, training=False), self._evaluators
            progress.predictions += 1
            with self._private("prediction", progress.predictions):
                attempt = functools.partial(self._layout.predict, rows, split, peers, call or _output, padding)
                return peers.retrying(attempt, self._layout.recover)

    def state_dict(self, *, weights: WeightsName = None) -> dict[str, Any]:
        """A copy of the whole model under its own keys, on the main rank's CPU. Other ranks get an empty dict.

        Under gossip and DiLoCo it is the replicas' average, and with `weights="local"` each rank gets its own.
        """
        with self._group.call("state_dict"), self._using(weights):
            if weights == "local":
                return self._state.weights.own_state_dict(self._replica)
            return self._state.weights.state_dict(copy=True)

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Set the model's weights and buffers from the main rank's `state`."""
        with self._group.call("load_state_dict"):
            self._holdings.park()
            self._state.weights.load_state_dict(state)
            self._sync.load_state_dict({})

    def save(self, folder: Folder, extra: Any = None, *, background: bool = False) -> None:
        """Write a checkpoint, on two machines if they share no disk. The main rank's `extra` holds tensors and JSON.

        With `background`, training goes on. `save`, `load`, `checkpoints`, `close` and the process's exit wait for it.
        """
        with self._group.call("save"):
            self._settle()
            self._checkpoints.save(self._state, Path(folder), extra, self._recipe, background=background)

    def load(self, folder: Folder) -> Any:
        """Resume from a checkpoint that any rank can read, whatever fleet wrote it. Returns its `extra`."""
        with self._group.call("load"):
            extra = self._checkpoints.load(self._state, Path(folder))
            self._recorder.rewind()
            return extra

    def checkpoints(self, folder: Folder, pattern: str = "*") -> list[Path]:
        """The complete checkpoints inside `folder` on any machine, oldest first, of the run that saved last."""
        with self._group.call("checkpoints"):
            self._settle()
            return self._checkpoints.find(Path(folder), pattern)

    def prune(self, folder: Folder, keep: int, *, pattern: str = "*", spare: Iterable[Folder] = ()) -> None:
        """Remove this run's checkpoints inside `folder` on every machine, but for the newest `keep` and `spare`."""
        with self._group.call("prune"):
            self._settle()
            self._checkpoints.prune(self._state.progress.run, Path(folder), keep, pattern, spare)

    def export(self, folder: Folder, *, weights: WeightsName = None) -> None:
        """Write weights that load without oddfleet: `save_pretrained`'s files, or else `model.safetensors`."""
        with self._group.call("export"), self._using(weights):
            export_model(self._group, self._state.weights, Path(folder))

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
            if self._holdings.is_split and not self._failed:
                self._failed = True  # A second close has no connections.
                with contextlib.suppress(PeerError), self._group.call("close"):
                    self._holdings.hand_back(free_host_bytes(self._group))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._failed |= error is not None
        if isinstance(error, Exception):
            self._group.fail(error)
        self.close()

    def _prepare(self, rows: Batch) -> None:
        with self._private("rehearsal"):
            profile, link = self._planner.measure(rows, self._split_of(rows, training=True))
        self._sync.prepare(profile, link)
        self._scale.expect(profile.terms_per_row)

    def _step(self, rows: Batch, split: Split, trained: Sequence[Piece]) -> StepResult:
        group, layout, sync, progress = self._group, self._layout, self._sync, self._state.progress
        meter, factor = Meter(group), self._scale.factor(rows.rows)
        try:
            tallies = sync.peers.retrying(lambda: self._gradients(rows, split, trained, factor, meter), layout.recover)
            carry = layout.carry(tallies)
            loss, count = mean_loss(tallies), total_count(tallies)
            weight = sync.gradient_weight(sum(tally.rows for tally in tallies) / rows.rows)
            with meter.phase("optimizer"), group.span("optimizer"):
                applied = self._update.apply(trained, factor * count, loss, weight)
            detailed = self._inspection.is_due(progress.batches + 1)
            figures = self._inspection.figures(trained, applied.grad_norms) if detailed else {}
            if applied.updated:
                layout.commit(tallies)
        finally:
            layout.roll_back()

        state = self._state.weights.pieces()
        with meter.phase("sync"):
            for fleet_tallies in sync.conclude(tallies, applied.updated, state):
                self._planner.observe(fleet_tallies)
                self._recorder.observe(fleet_tallies)
        progress.batches += 1
        diagnostics = self._scale.diagnostics() | sync.diagnostics(detailed) | layout.diagnostics() | figures
        if count:
            self._scale.record(finite=applied.updated)
        if applied.updated or sync.local:  # Replicas that step apart must still count alike.
            progress.steps += 1
            self._update.step_schedulers()
            if self._state.average:
                self._state.average.update(state)
        return StepResult(
            loss=loss,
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
    ) -> list[Tally]:
        group, sync, progress = self._group, self._sync, self._state.progress
        marks = fingerprint(group, rows)
        sync.begin(trained, factor, progress.seed)
        start = group.working_seconds()
        with self._private("step", progress.batches):
            tally = self._layout.backward(rows, split, trained, factor, sync)
        tally.fingerprint, tally.lead_seconds = marks, self._synced_at and start - self._synced_at
        tally.totals, self._synced_at = self._recorder.totals, group.working_seconds()
        meter.add(forward=tally.forward_seconds, backward=self._synced_at - start - tally.forward_seconds)
        with meter.phase("sync"):
            tallies = sync.finish(tally)
        require_same_batch(sync.peers, [tally.fingerprint for tally in tallies], f"at step {progress.steps + 1}")
        return tallies

    def _settle(self) -> None:
        """What steps have left under way counts as their traffic."""
        self._group.exchange("the call")
        self._holdings.park()
        meter = Meter(self._group)
        self._sync.settle()
        self._traffic.add(meter.bytes_sent(), meter.diagnostics()["messages_sent"])

    def _split(self, rows: int, training: bool) -> Split:
        if self._evaluators is self._group:
            return self._planner.balance.split(rows, training)
        return self._planner.own_split(rows, self._evaluators)

    def _split_of(self, rows: Batch, *, training: bool) -> Split:
        split = rows.loaded[0].split if rows.loaded else self._split(rows.rows, training)
        if self._evaluators is not self._group and split != self._split(rows.rows, training):
            raise Error("With weights='local' each rank needs all rows. Pass what batches() returns, or whole batches.")
        return split

    @contextlib.contextmanager
    def _inferring(self) -> Iterator[None]:
        with eval_mode([self._model]), torch.no_grad():
            yield

    def _private(self, *purpose: object) -> contextlib.AbstractContextManager[None]:
        seed = derive_seed(self._state.progress.seed, self._group.rank, *purpose)
        return private_generators(seed, self._group.device)

    @contextlib.contextmanager
    def _using(self, weights: WeightsName) -> Iterator[dict[str, float]]:
        """Let the model hold these weights. Gives this replica's distance from them, if they are agreed ones."""
        average, pieces = self._state.average, self._state.weights.pieces()
        if weights not in (None, "ema", "local"):
            raise Error(f"Unknown weights {weights!r}. The known ones: None (the model's), 'ema', 'local'.")
        if weights == "ema" and not average:
            raise Error("weights='ema' needs an average. Give the trainer one, such as ema=0.999.")
        self._settle()
        with contextlib.ExitStack() as stack:
            if weights == "ema" and average:
                stack.enter_context(average.in_place_of(pieces))
            if weights == "local":
                self._evaluators = self._sync.peers
                stack.callback(setattr, self, "_evaluators", self._group)
            yield {} if weights == "local" else stack.enter_context(self._sync.agreed(pieces))

    @functools.cached_property
    def _recipe(self) -> Recipe | None:
        return make_recipe(self._state.weights) if self.is_main else None


def _output(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)

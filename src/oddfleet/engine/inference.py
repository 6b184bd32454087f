"""Using a trainer's model between steps: which weights stand in it, evaluating and predicting."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, Literal

import torch
from torch import Tensor, nn

from oddfleet.accelerator import CPU
from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, Phase, Replan, UnsafeSplit
from oddfleet.config.results import Evaluation
from oddfleet.data.batch import Batch, read_batch
from oddfleet.data.batches import Batches, for_evaluation
from oddfleet.data.fingerprint import fingerprint, require_same_batch
from oddfleet.data.join import gather_parts, join_parts, padding_of
from oddfleet.data.loading import Portion
from oddfleet.data.loss import LossFunction
from oddfleet.data.modes import drew_since, eval_mode, generator_states, restore_generators
from oddfleet.data.splitting import Level
from oddfleet.data.stats import StepStats, mean_loss, mean_metrics
from oddfleet.data.terms import Terms
from oddfleet.data.trees import leaves
from oddfleet.engine.engine import Engine
from oddfleet.engine.parallelism import Parallelism
from oddfleet.engine.telemetry import Meter
from oddfleet.layouts.driver import Driver
from oddfleet.state.serialization import decode, encode

WeightsName = Literal["ema", "local"] | None


class Inference:
    """All ranks call each method, inside a call of the group."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = engine.state
        self._among: Group | None = None
        """With `weights="local"` under a local sync, the ranks that share a batch: this rank's replica."""

    def evaluate(self, batches: Iterable[Any], weights: WeightsName) -> Evaluation:
        parallelism = self._placed()
        rank_stats: list[StepStats] = []
        with eval_mode([self._state.model]), torch.no_grad():
            if parallelism.profile is None and parallelism.samples_by_replica:
                # The layout may plan on its first batch, and shards must not move while other weights stand in them.
                rest = for_evaluation(batches)
                first = list(itertools.islice(rest, 1))
                batches = batches if isinstance(batches, Batches) else itertools.chain(first, rest)
                self.settle(audit=False)
                for batch in first:
                    self._evaluate_batch(read_batch(batch), "dry_run")
            with self.using(weights) as distances:
                for index, batch in enumerate(for_evaluation(batches)):
                    latest = self._evaluate_batch(read_batch(batch), "evaluation", index)
                    marks = [stats.fingerprint for stats in latest]
                    require_same_batch(self._peers, marks, f"as batch {index + 1} to evaluate")
                    rank_stats += latest
                self._state.group.exchange("the end of the batches")
        if not rank_stats:
            raise Error("evaluate was given no batches. If they come from a generator, it may be used up.")
        diagnostics = self._state.traffic.state_dict() | distances
        return Evaluation(loss=mean_loss(rank_stats), metrics=mean_metrics(rank_stats), diagnostics=diagnostics)

    def predict(self, tree: Any, call: Callable[[Any, Any], Any] | None, weights: WeightsName) -> Any:
        parallelism = self._placed()
        state = self._state
        group = self._state.group
        batch = read_batch(tree)

        loss = call or _output
        peers = self._peers

        def attempt() -> Any:
            terms = parallelism.terms("prediction", batch, loss, self._among)
            driver, _ = self._run("prediction", terms, loss, state.progress.predictions)
            prediction = _joined(driver, padding_of(state.model))
            return parallelism.membership.share_tree("prediction", batch.samples, prediction)

        with self.using(weights, audit=False), eval_mode([state.model]), torch.no_grad():
            require_same_batch(group, group.exchange("the batch", fingerprint(group, batch)), "to predict")
            state.progress.predictions += 1
            return peers.retrying(attempt, parallelism.recover)

    def settle(self, *, reads_model: bool = True, audit: bool = True) -> None:
        """Before the model is read or saved. What steps have left under way counts as their traffic."""
        state = self._state
        parallelism = self._engine.parallelism
        if reads_model:
            self._engine.require_whole()
        state.group.exchange("the call")
        state.sharded_state.park()
        parallelism.catch_up_spares()
        meter = Meter(state.group)
        parallelism.sync.settle()
        spent = meter.spent()
        state.traffic.add(spent.bytes_sent, spent.messages_sent)
        if reads_model and audit:
            self._engine.audit()

    @contextlib.contextmanager
    def using(self, weights: WeightsName, *, audit: bool = True) -> Iterator[dict[str, float]]:
        """Let the model hold these weights. Gives this replica's distance from them, if they are agreed ones."""
        average = self._state.average
        parallelism = self._engine.parallelism
        if weights not in (None, "ema", "local"):
            raise Error(f"Unknown weights {weights!r}. The known ones: None (the model's), 'ema', 'local'.")
        if weights == "ema" and not average:
            raise Error("weights='ema' needs an average. Give the trainer one, such as ema=0.999.")
        self.settle(audit=audit)
        with contextlib.ExitStack() as stack:
            shards = self._state.weights.shards()
            if weights == "ema" and average:
                stack.enter_context(average.in_place_of(shards))
            if weights == "local" and parallelism.peers is not self._state.group:
                self._among = parallelism.peers
                stack.callback(setattr, self, "_among", None)
            yield {} if weights == "local" else stack.enter_context(parallelism.sync.agreed(shards))

    def portion(self, stream: str, samples: int, training: bool) -> Portion:
        """What this rank loads of a batch. Until the layout is settled, nobody knows who will need which samples."""
        if self._engine.planner.is_open:
            return Portion((samples,), 0, False)
        parallelism = self._engine.parallelism
        split = parallelism.split(samples, training=training, among=self._among)
        is_shown = stream in parallelism.splitter.shown_streams or parallelism.membership.is_spare
        return Portion(split, parallelism.balancer.taker, is_shown)

    @property
    def _peers(self) -> Group:
        return self._among or self._state.group

    def _placed(self) -> Parallelism:
        engine = self._engine
        engine.reconfigure(engine.planner.before_first_step(engine.parallelism.topology))
        return engine.parallelism

    def _evaluate_batch(self, batch: Batch, *purpose: object) -> list[StepStats]:
        parallelism = self._engine.parallelism
        peers = self._peers

        loss = self._state.loss.default

        def attempt() -> list[StepStats]:
            terms = parallelism.terms("evaluation", batch, loss, self._among)
            _, stats = self._run("evaluation", terms, loss, *purpose)
            stats.fingerprint = fingerprint(peers, batch)
            return [StepStats(**fields) for fields in peers.exchange("the end of a batch", vars(stats))]

        return peers.retrying(attempt, parallelism.recover)

    def _run(self, phase: Phase, terms: Terms, loss: LossFunction, *purpose: object) -> tuple[Driver, StepStats]:
        """Noise comes from the user's generators, on the one rank that takes the batch. All ranks' then go on alike."""
        parallelism = self._engine.parallelism
        splitting = terms.splitting
        device = self._state.group.device
        peers = self._peers
        is_noisy = splitting.level == Level.WHOLE and (splitting.draws or not splitting.is_watched)
        before = generator_states(device)
        undo = splitting.effects.saved()
        try:
            with contextlib.nullcontext() if is_noisy else self._state.private_generators(phase, *purpose):
                start = generator_states(device)
                driver, stats = parallelism.run(phase, terms, loss, self._among)
                drew = drew_since(start, device)
            is_unforeseen = drew and not splitting.is_watched and splitting.level < Level.CALLS  # As late in a loop.
            if is_unforeseen and not parallelism.context.splits_always:
                raise Replan(UnsafeSplit(Level.WHOLE, f"the {phase} draws random numbers"))
            # Spares too, whose script must go on as the others' does.
            reports = peers.exchange("the end of the passes", [len(driver.outputs) or stats.samples, is_noisy and drew])
        except Replan:
            restore_generators(before, device)
            undo()
            raise
        drawers = [rank for rank, (_, has_drawn) in enumerate(reports) if has_drawn]
        if drawers:
            share_generators(peers, drawers[0])
        if not parallelism.membership.is_spare:
            of_workers = reports if self._among else [reports[rank] for rank in parallelism.topology.workers]
            working = [StepStats(samples=samples) for samples, _ in of_workers]
            parallelism.splitter.share_effects(terms, driver.peers, working)
        return driver, stats


def _joined(driver: Driver, padding: int) -> Any:
    """What the split check couldn't foresee, such as a count after `generate`, is made again on the whole batch."""
    if driver.batch.holds_microbatches:
        parts, _ = gather_parts(driver.peers, "prediction", driver.outputs, starts=driver.starts)
        return [entry for _, entries in parts for entry in entries]
    splitting = driver.terms.splitting
    is_split = splitting.level < Level.CALLS and any(
        0 < samples < driver.batch.samples for samples, _ in driver.outputs
    )
    results = (leaf for _, tree in driver.outputs for _, leaf in leaves(tree, "", lambda x: isinstance(x, list)))
    has_total = any(isinstance(x, Number) or getattr(x, "ndim", 1) == 0 for x in results)
    if is_split and has_total and not splitting.is_watched:
        raise Replan(UnsafeSplit(Level.WHOLE, "the prediction holds a number for the whole batch"))
    return join_parts(driver.peers, "prediction", driver.outputs, padding, driver.starts)


def share_generators(peers: Group, source: int) -> None:
    """Give all peers the state of the source's generators on the host."""
    tensors: dict[str, Tensor] = {}
    encoded = peers.exchange("the generators", encode(generator_states(CPU), "generators", tensors))[source]
    received = {name: all_gather(peers, name, tensor)[source] for name, tensor in tensors.items()}
    restore_generators(decode(encoded, received), CPU)


def _output(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)

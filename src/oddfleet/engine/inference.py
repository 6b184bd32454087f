"""Using a trainer's model between steps: which weights stand in it, evaluating and predicting."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.results import Evaluation
from oddfleet.data.batch import Batch, fingerprint, read_batch, require_same_batch
from oddfleet.data.batches import Batches, for_evaluation
from oddfleet.data.join import join_parts, padding_of
from oddfleet.data.loading import Portion
from oddfleet.data.modes import eval_mode
from oddfleet.data.stats import StepStats, mean_loss, mean_metrics
from oddfleet.engine.engine import Engine
from oddfleet.engine.parallelism import Parallelism
from oddfleet.engine.telemetry import Meter

WeightsName = Literal["ema", "local"] | None


class Inference:
    """All ranks call each method, inside a call of the group."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = engine.state
        self._among: Group | None = None
        """With `weights="local"` under gossip or DiLoCo, the ranks that share a batch: this rank's replica."""

    def evaluate(self, batches: Iterable[Any], weights: WeightsName) -> Evaluation:
        parallelism = self._placed()
        rank_stats: list[StepStats] = []
        with eval_mode([self._state.model]), torch.no_grad():
            if parallelism.profile is None and parallelism.samples_by_replica:
                # The layout may plan on its first batch, and shards must not move while other weights stand in them.
                rest = for_evaluation(batches)
                first = list(itertools.islice(rest, 1))
                batches = batches if isinstance(batches, Batches) else itertools.chain(first, rest)
                self.settle()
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

        def attempt() -> Any:
            driver = parallelism.driver("prediction", batch, among=self._among)
            driver.objective = dataclasses.replace(driver.objective, loss=call or _output, contexts=[])
            parallelism.layout.run(driver)
            prediction = join_parts(driver.peers, "prediction", driver.outputs, padding)
            return parallelism.membership.share_tree("prediction", batch.samples, prediction)

        with self.using(weights), eval_mode([state.model]), torch.no_grad():
            marks, sizes = zip(
                *group.exchange("the batch", [fingerprint(group, batch), batch.sample_sizes]), strict=True
            )
            require_same_batch(group, marks, "to predict")
            padding = padding_of(state.model) if all(each == sizes[0] for each in sizes) else None
            state.progress.predictions += 1
            with state.private_generators("prediction", state.progress.predictions):
                return self._peers.retrying(attempt, parallelism.recover)

    def settle(self, *, reads_model: bool = True) -> None:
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

    @contextlib.contextmanager
    def using(self, weights: WeightsName) -> Iterator[dict[str, float]]:
        """Let the model hold these weights. Gives this replica's distance from them, if they are agreed ones."""
        average = self._state.average
        parallelism = self._engine.parallelism
        if weights not in (None, "ema", "local"):
            raise Error(f"Unknown weights {weights!r}. The known ones: None (the model's), 'ema', 'local'.")
        if weights == "ema" and not average:
            raise Error("weights='ema' needs an average. Give the trainer one, such as ema=0.999.")
        self.settle()
        with contextlib.ExitStack() as stack:
            shards = self._state.weights.shards()
            if weights == "ema" and average:
                stack.enter_context(average.in_place_of(shards))
            if weights == "local" and parallelism.peers is not self._state.group:
                self._among = parallelism.peers
                stack.callback(setattr, self, "_among", None)
            yield {} if weights == "local" else stack.enter_context(parallelism.sync.agreed(shards))

    def portion(self, samples: int, training: bool) -> Portion:
        """What this rank loads of a batch. Until the layout is settled, nobody knows who will need which samples."""
        if self._engine.planner.is_open:
            return Portion((samples,), 0)
        parallelism = self._engine.parallelism
        return Portion(parallelism.split(samples, training=training, among=self._among), parallelism.balancer.taker)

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

        def attempt() -> list[StepStats]:
            stats = parallelism.layout.run(parallelism.driver("evaluation", batch, among=self._among))
            stats.fingerprint = fingerprint(peers, batch)
            return [StepStats(**fields) for fields in peers.exchange("the end of a batch", vars(stats))]

        with self._state.private_generators(*purpose):
            return peers.retrying(attempt, parallelism.recover)


def _output(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)

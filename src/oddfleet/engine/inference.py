"""Using a trainer's model between steps: which weights stand in it, evaluating and predicting."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from oddfleet.comm.group import Group
from oddfleet.data.batches import Batches, for_evaluation
from oddfleet.data.loading import Portion
from oddfleet.engine.engine import Engine
from oddfleet.engine.parallelism import Parallelism
from oddfleet.report.meter import Meter
from oddfleet.rows.batch import Batch, read_batch
from oddfleet.rows.fingerprint import fingerprint, require_same_batch
from oddfleet.rows.join import join_parts, padding_of
from oddfleet.rows.modes import eval_mode
from oddfleet.spec.errors import Error
from oddfleet.spec.results import Evaluation
from oddfleet.spec.tally import Tally, mean_loss, mean_metrics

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
        tallies: list[Tally] = []
        with eval_mode([self._state.model]), torch.no_grad():
            if parallelism.profile is None and parallelism.rows_by_replica:
                # The layout may plan on its first batch, and pieces must not move while other weights stand in them.
                rest = for_evaluation(batches)
                first = list(itertools.islice(rest, 1))
                batches = batches if isinstance(batches, Batches) else itertools.chain(first, rest)
                self.settle()
                for batch in first:
                    self._evaluate_batch(read_batch(batch), "rehearsal")
            with self.using(weights) as distances:
                for index, batch in enumerate(for_evaluation(batches)):
                    latest = self._evaluate_batch(read_batch(batch), "evaluation", index)
                    marks = [tally.fingerprint for tally in latest]
                    require_same_batch(self._peers, marks, f"as batch {index + 1} to evaluate")
                    tallies += latest
                self._state.group.exchange("the end of the batches")
        if not tallies:
            raise Error("evaluate was given no batches. If they come from a generator, it may be used up.")
        diagnostics = self._state.traffic.state_dict() | distances
        return Evaluation(loss=mean_loss(tallies), metrics=mean_metrics(tallies), diagnostics=diagnostics)

    def predict(self, tree: Any, call: Callable[[Any, Any], Any] | None, weights: WeightsName) -> Any:
        parallelism = self._placed()
        state, group = self._state, self._state.group
        batch = read_batch(tree)

        def attempt() -> Any:
            driver = parallelism.driver("prediction", batch, among=self._among)
            driver.objective = dataclasses.replace(driver.objective, loss=call or _output, contexts=[])
            parallelism.layout.run(driver)
            prediction = join_parts(driver.peers, "prediction", driver.outputs, padding)
            return parallelism.membership.share_tree("prediction", batch.rows, prediction)

        with self.using(weights), eval_mode([state.model]), torch.no_grad():
            marks, sizes = zip(*group.exchange("the batch", [fingerprint(group, batch), batch.row_sizes]), strict=True)
            require_same_batch(group, marks, "to predict")
            padding = padding_of(state.model) if all(each == sizes[0] for each in sizes) else None
            state.progress.predictions += 1
            with state.private_generators("prediction", state.progress.predictions):
                return self._peers.retrying(attempt, parallelism.recover)

    def settle(self, *, reads_model: bool = True) -> None:
        """Before the model is read or saved. What steps have left under way counts as their traffic."""
        state, parallelism = self._state, self._engine.parallelism
        if reads_model:
            self._engine.require_whole()
        state.group.exchange("the call")
        state.holdings.park()
        parallelism.catch_up_spares()
        meter = Meter(state.group)
        parallelism.sync.settle()
        spent = meter.spent()
        state.traffic.add(spent.bytes_sent, spent.messages_sent)

    @contextlib.contextmanager
    def using(self, weights: WeightsName) -> Iterator[dict[str, float]]:
        """Let the model hold these weights. Gives this replica's distance from them, if they are agreed ones."""
        average, parallelism = self._state.average, self._engine.parallelism
        if weights not in (None, "ema", "local"):
            raise Error(f"Unknown weights {weights!r}. The known ones: None (the model's), 'ema', 'local'.")
        if weights == "ema" and not average:
            raise Error("weights='ema' needs an average. Give the trainer one, such as ema=0.999.")
        self.settle()
        with contextlib.ExitStack() as stack:
            pieces = self._state.weights.pieces()
            if weights == "ema" and average:
                stack.enter_context(average.in_place_of(pieces))
            if weights == "local" and parallelism.peers is not self._state.group:
                self._among = parallelism.peers
                stack.callback(setattr, self, "_among", None)
            yield {} if weights == "local" else stack.enter_context(parallelism.sync.agreed(pieces))

    def portion(self, rows: int, training: bool) -> Portion:
        """What this rank loads of a batch. Until the layout is settled, nobody knows who will need which rows."""
        if self._engine.planner.is_open:
            return Portion((rows,), 0)
        parallelism = self._engine.parallelism
        return Portion(parallelism.split(rows, training=training, among=self._among), parallelism.balancer.taker)

    @property
    def _peers(self) -> Group:
        return self._among or self._state.group

    def _placed(self) -> Parallelism:
        engine = self._engine
        engine.reconfigure(engine.planner.before_first_step(engine.parallelism.topology))
        return engine.parallelism

    def _evaluate_batch(self, batch: Batch, *purpose: object) -> list[Tally]:
        parallelism, peers = self._engine.parallelism, self._peers

        def attempt() -> list[Tally]:
            tally = parallelism.layout.run(parallelism.driver("evaluation", batch, among=self._among))
            tally.fingerprint = fingerprint(peers, batch)
            return [Tally(**fields) for fields in peers.exchange("the end of a batch", vars(tally))]

        with self._state.private_generators(*purpose):
            return peers.retrying(attempt, parallelism.recover)


def _output(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)

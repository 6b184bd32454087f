"""Using a trainer's model between steps: which weights stand in it, who takes which rows, evaluating and predicting."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from oddfleet.checkpoint.state import Progress, Traffic
from oddfleet.checkpoint.weights import Weights
from oddfleet.data.batches import Batches, for_evaluation
from oddfleet.data.loading import Portion
from oddfleet.planner.arrangement import Means
from oddfleet.planner.pilot import Pilot
from oddfleet.report.meter import Meter
from oddfleet.rows.batch import Batch, read_batch
from oddfleet.rows.fingerprint import fingerprint, require_same_batch
from oddfleet.rows.generators import derive_seed, private_generators
from oddfleet.rows.join import padding_of
from oddfleet.rows.modes import eval_mode
from oddfleet.spec.errors import Error
from oddfleet.spec.results import Evaluation
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally, mean_loss, mean_metrics

WeightsName = Literal["ema", "local"] | None


class Inference:
    """All ranks call each method, inside a call of the group."""

    def __init__(self, means: Means, pilot: Pilot, weights: Weights, progress: Progress, traffic: Traffic) -> None:
        self._means, self._pilot, self._weights, self._progress, self._traffic = (
            means,
            pilot,
            weights,
            progress,
            traffic,
        )
        self._group, self._model = means.group, means.objective.model
        self._peers = means.group
        """The ranks that share a batch: all of them, or with `weights="local"` this rank's replica."""

    def evaluate(self, batches: Iterable[Any], weights: WeightsName) -> Evaluation:
        self._pilot.place_somehow()
        arrangement, tallies = self._pilot.arrangement, list[Tally]()
        with eval_mode([self._model]), torch.no_grad():
            if arrangement.planner.profile is None and arrangement.rows_by_replica:
                # The layout may plan on its first batch, and pieces must not move while other weights stand in them.
                first = list(itertools.islice(rest := for_evaluation(batches), 1))
                batches = batches if isinstance(batches, Batches) else itertools.chain(first, rest)
                self.settle()
                for batch in first:
                    self._tallies(batch, "rehearsal")
            with self.using(weights) as distances:
                for index, batch in enumerate(for_evaluation(batches)):
                    latest = self._tallies(batch, "evaluation", index)
                    marks = [tally.fingerprint for tally in latest]
                    require_same_batch(self._peers, marks, f"as batch {index + 1} to evaluate")
                    tallies += latest
                self._group.exchange("the end of the batches")
        if not tallies:
            raise Error("evaluate was given no batches. If they come from a generator, it may be used up.")
        diagnostics = self._traffic.state_dict() | distances
        return Evaluation(loss=mean_loss(tallies), metrics=mean_metrics(tallies), diagnostics=diagnostics)

    def predict(self, batch: Any, call: Callable[[Any, Any], Any] | None, weights: WeightsName) -> Any:
        self._pilot.place_somehow()
        group, arrangement, rows = self._group, self._pilot.arrangement, read_batch(batch)
        with self.using(weights), eval_mode([self._model]), torch.no_grad():
            marks, sizes = zip(*group.exchange("the batch", [fingerprint(group, rows), rows.row_sizes]), strict=True)
            require_same_batch(group, marks, "to predict")
            padding = padding_of(self._model) if all(each == sizes[0] for each in sizes) else None
            split, peers = self.split_of(rows, training=False), arrangement.at_work(self._peers)

            def attempt() -> Any:
                result = arrangement.layout.predict(rows, split, peers, call or _output, padding)
                return arrangement.sidelines.show("prediction", rows.rows, result)

            self._progress.predictions += 1
            with self.private("prediction", self._progress.predictions):
                return self._peers.retrying(attempt, arrangement.layout.recover)

    def settle(self) -> None:
        """Before the model is read or saved. What steps have left under way counts as their traffic."""
        arrangement = self._pilot.arrangement
        self._group.exchange("the call")
        self._means.holdings.park()
        arrangement.sidelines.catch_up(self._model, self._means.average, arrangement.layout)
        meter = Meter(self._group)
        arrangement.sync.settle()
        self._traffic.add(meter.bytes_sent(), meter.diagnostics()["messages_sent"])

    @contextlib.contextmanager
    def using(self, weights: WeightsName) -> Iterator[dict[str, float]]:
        """Let the model hold these weights. Gives this replica's distance from them, if they are agreed ones."""
        average, arrangement = self._means.average, self._pilot.arrangement
        if weights not in (None, "ema", "local"):
            raise Error(f"Unknown weights {weights!r}. The known ones: None (the model's), 'ema', 'local'.")
        if weights == "ema" and not average:
            raise Error("weights='ema' needs an average. Give the trainer one, such as ema=0.999.")
        self.settle()
        with contextlib.ExitStack() as stack:
            pieces = self._weights.pieces()
            if weights == "ema" and average:
                stack.enter_context(average.in_place_of(pieces))
            if weights == "local":
                self._peers = arrangement.peers
                stack.callback(setattr, self, "_peers", self._group)
            yield {} if weights == "local" else stack.enter_context(arrangement.sync.agreed(pieces))

    def portion(self, rows: int, training: bool) -> Portion:
        """What this rank loads of a batch. Until the layout is settled, nobody knows who will need which rows."""
        if self._pilot.is_open:
            return Portion((rows,), 0)
        return Portion(self._split(rows, training), self._pilot.arrangement.planner.taker)

    def split_of(self, rows: Batch, *, training: bool) -> Split:
        is_whole = not rows.loaded or len(rows.loaded[0].split) == 1
        split = self._split(rows.rows, training) if is_whole else rows.loaded[0].split
        if self._peers is not self._group and split != self._split(rows.rows, training):
            raise Error("With weights='local' each rank needs all rows. Pass what batches() returns, or whole batches.")
        return split

    def private(self, *purpose: object) -> contextlib.AbstractContextManager[None]:
        """Generators of this rank's own, so that the user's stay alike on all ranks."""
        return private_generators(derive_seed(self._progress.seed, self._group.rank, *purpose), self._group.device)

    def _tallies(self, batch: Any, *purpose: object) -> list[Tally]:
        arrangement, peers = self._pilot.arrangement, self._peers

        def attempt(rows: Batch) -> list[Tally]:
            tally = arrangement.layout.evaluate(rows, self.split_of(rows, training=False), arrangement.at_work(peers))
            tally.fingerprint = fingerprint(peers, rows)
            return [Tally(**fields) for fields in peers.exchange("the end of a batch", vars(tally))]

        with self.private(*purpose):
            return peers.retrying(functools.partial(attempt, read_batch(batch)), arrangement.layout.recover)

    def _split(self, rows: int, training: bool) -> Split:
        planner = self._pilot.arrangement.planner
        return (
            planner.balance.split(rows, training)
            if self._peers is self._group
            else planner.own_split(rows, self._peers)
        )


def _output(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)

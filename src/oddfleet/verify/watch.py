"""A trainer that records its first steps, and writes nothing where the script's real runs do."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.comm.device import choose_device
from oddfleet.comm.raw import checksum
from oddfleet.engine.trainer import Trainer
from oddfleet.rows.batch import read_batch
from oddfleet.rows.default_loss import DefaultLoss
from oddfleet.rows.loss import LossFunction, Objective
from oddfleet.spec.errors import Error
from oddfleet.spec.options import Auto
from oddfleet.spec.parse import parse_layout, parse_sync
from oddfleet.spec.plan import layout_text
from oddfleet.spec.results import BackwardResult, StepResult
from oddfleet.spec.syncs import Exact
from oddfleet.verify.clues import mark_of, mark_of_dataset, plain, switch_off_dropout, try_loss
from oddfleet.verify.record import Orders, Record, Run, Step
from oddfleet.verify.rounding import ROUNDINGS, coarsest_precision
from oddfleet.verify.shelter import stand_in

_PATIENCE = 10  # Times the steps, for a trainer that steps less often than another.


class Watch:
    """Over all trainers of one rank. It calls `stop`, on all ranks at once, when it has seen enough."""

    def __init__(self, orders: Orders, run: Run, stop: Callable[[], None]) -> None:
        self.orders, self.run, self._stop = orders, run, stop
        self.records: list[Record] = []

    def write(self) -> None:
        self.run.write(int(os.environ.get("RANK", 0)), self.records)

    def stepped(self, calls: int) -> None:
        if all(len(r.steps) >= self.orders.steps for r in self.records) or calls >= _PATIENCE * self.orders.steps:
            self._stop()

    def trainer_class(self) -> type[Trainer]:
        return type("Trainer", (_Watched,), {"_watch": self})


class _Watched(Trainer):
    _watch: Watch

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        watch, record = self._watch, Record()
        given = inspect.signature(Trainer).bind(*args, **kwargs).arguments
        given |= {name: value for name in ("layout", "sync") if (value := getattr(watch.orders, name))}
        sync = parse_sync(given.get("sync", Exact.name))
        record.sync, record.is_lossy = str(sync), not isinstance(sync, Exact)
        record.has_fixed_shares = given.get("shares") is not None
        if given.get("run_dir") is not None:
            given["run_dir"] = stand_in(given["run_dir"], watch.run.folder)
        if not watch.orders.dropout and isinstance(given["model"], nn.Module):
            switch_off_dropout(given["model"])
        self._watched_number, self._watched_record, self._watched_arguments = len(watch.records), record, given
        self._watched_calls, self._watched_sums = 0, dict[str, int]()
        self._watched_batches: list[tuple[Any, LossFunction | None]] = []
        super().__init__(**given | _overrides(watch.orders, given.get("layout", Auto.name)))
        watch.records.append(record)
        watch.write()

    def step(self, batch: Any, *, loss: LossFunction | None = None, optimizer: Any = None) -> StepResult:
        with self._watch_call(batch, loss):
            result = super().step(batch, loss=loss, optimizer=optimizer)
        self._watch_update(result)
        return result

    def backward(self, batch: Any, *, loss: LossFunction | None = None, last: bool = False) -> BackwardResult:
        with self._watch_call(batch, loss):
            return super().backward(batch, loss=loss, last=last)

    def update(self, optimizer: Any = None) -> StepResult:
        result = super().update(optimizer)
        self._watch_update(result)
        return result

    def batches(self, dataset: Any, batch_size: int, **options: Any) -> Any:
        self._watched_record.datasets.append(mark_of_dataset(dataset, batch_size, options.get("seed", 0)))
        self._watch.write()
        return super().batches(dataset, batch_size, **options)

    def load(self, folder: Any, *args: Any, **kwargs: Any) -> Any:
        if (own := stand_in(folder, self._watch.run.folder)).exists():
            return super().load(own, *args, **kwargs)
        extra = super().load(folder, *args, **kwargs)
        self._watched_record.loaded = os.fspath(folder)
        self._watch.write()
        return extra

    def save(self, folder: Any, *args: Any, **kwargs: Any) -> None:
        super().save(self._watch_target(folder), *args, **kwargs)

    def export(self, folder: Any, *args: Any, **kwargs: Any) -> None:
        super().export(self._watch_target(folder), *args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> None:
        return

    def prune(self, *args: Any, **kwargs: Any) -> None:
        return

    @contextlib.contextmanager
    def _watch_call(self, batch: Any, loss: LossFunction | None) -> Iterator[None]:
        """Around whatever takes a batch. A step has one mark for all of its batches."""
        record = self._watched_record
        if len(record.steps) >= self._watch.orders.steps:
            yield
            return
        if not record.changed:
            self._watch_start()
        self._watched_batches.append((batch, loss))
        batches = [each for each, _ in self._watched_batches]
        record.batches[len(record.steps) :] = [mark_of(batches if len(batches) > 1 else batch)]
        self._watch.write()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
        record.warnings += [str(each.message) for each in caught if each.category is UserWarning]

    def _watch_update(self, result: StepResult) -> None:
        self._watched_calls += 1
        if self._watched_batches:
            self._watch_step(result)
            self._watched_batches = []
            self._watch.write()
        self._watch.stepped(self._watched_calls)

    def _watch_target(self, folder: Any) -> Path:
        self._watched_record.has_saved = True
        self._watch.write()
        return stand_in(folder, self._watch.run.folder)

    def _watch_start(self) -> None:
        record, given = self._watched_record, self._watched_arguments
        model = torch_compat.uncompiled_module(given["model"])
        record.buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        record.precision = coarsest_precision(model, given.get("precision"), choose_device().type == "cuda")
        if self._watch.orders.role == "nudged":
            generator, state = torch.Generator().manual_seed(0), self.state_dict()
            for name, parameter in model.named_parameters():
                if parameter.is_floating_point() and name in state:
                    noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64, device="cpu")
                    state[name].copy_(state[name] * (1 + ROUNDINGS[record.precision].nudge * noise))
            self.load_state_dict(state)
        self._watch_weights()

    def _watch_step(self, result: StepResult) -> None:
        record, given, plan = self._watched_record, self._watched_arguments, self.plan
        calls = [(read_batch(batch), loss) for batch, loss in self._watched_batches]
        rows = sum(batch.rows for batch, _ in calls)
        self._watch_weights()
        record.steps.append(Step(result.loss, result.grad_norm, layout_text(plan), list(plan.shares), rows))
        for batch, loss in calls:
            if self._watch.orders.role == "alone" and not record.flaw:
                device = next(given["model"].parameters()).device
                objective = Objective(given["model"], loss or given.get("loss") or DefaultLoss(), device, None)
                is_random, record.flaw = try_loss(objective, batch, given.get("microbatch_size"))
                record.is_random |= is_random

    def _watch_weights(self) -> None:
        tensors = {name: plain(value) for name, value in self.state_dict().items() if isinstance(value, Tensor)}
        sums = {name: checksum(tensor) for name, tensor in tensors.items()}
        changed = [name for name in tensors if sums[name] != self._watched_sums.get(name)]
        if self.is_main:  # Copies, since a file can't hold tied tensors.
            step = len(self._watched_record.changed)
            self._watch.run.store(self._watched_number, step, {name: tensors[name].clone() for name in changed})
        self._watched_record.changed.append(changed)
        self._watched_sums = sums


def _overrides(orders: Orders, layout: object) -> dict[str, Any]:
    if orders.role == "fleet":
        return {}
    if orders.role != "spread":
        return {"layout": "data", "sync": Exact.name, "shares": None, "memory": None}
    unequal: dict[str, Any] = {"shares": list(range(2 * orders.ranks - 1, orders.ranks - 1, -1))}
    with contextlib.suppress(Error):  # A plan.
        options = parse_layout(layout)
        if not isinstance(options, Auto) and len(options.working_ranks(orders.ranks)) == orders.ranks:
            return unequal
    return unequal | {"layout": "data"}

"""Evaluation and prediction. Each batch goes whole to one rank, so its padding, generation and figures are its own.

transformers' loop then runs on every rank as it would alone, on results that are there already.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from oddfleet.comm.connect import world_size
from oddfleet.data.batch import Microbatches
from oddfleet.hf.figures import note, noting
from oddfleet.hf.fleet import FleetTrainer
from oddfleet.hf.training import Training, as_dict

_BATCHES_A_RANK = 4  # At a time: enough for unequal shares, and few enough for their logits to fit.


class _Ahead:
    """A loader that hands out a batch only once its result is known."""

    def __init__(self, loader: Any, predict: Callable[[list[Any]], list[Any]]) -> None:
        self._loader = loader
        self._predict = predict
        self.result: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches = []
        for inputs in self._loader:
            batches.append(inputs)
            is_last = getattr(self._loader, "end_of_dataloader", False)
            if is_last or len(batches) == _BATCHES_A_RANK * world_size():
                yield from self._handed_out(batches, is_last=is_last)
                batches = []
        if batches:
            yield from self._handed_out(batches, is_last=True)

    def _handed_out(self, batches: list[Any], *, is_last: bool) -> Iterator[Any]:
        for inputs, result in zip(batches, self._predict(batches), strict=True):
            self.result = result
            self._loader.end_of_dataloader = is_last and inputs is batches[-1]  # Accelerate trims the last by it.
            yield inputs


class Evaluation(Training):
    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: Any = None, ignore_keys: Any = None, **rest: Any
    ) -> Any:
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        # Subclasses replace `prediction_step` and don't call the inherited one. So it is shadowed, not overridden.
        step = functools.partial(self.prediction_step, prediction_loss_only=loss_only, ignore_keys=ignore_keys)
        call = functools.partial(self._predictions, step, self.preprocess_logits_for_metrics)

        def known(*_: object, **__: object) -> Any:
            result, figures = loader.result
            note(self, "eval", figures)
            return result

        with self._at_work() as fleet:
            loader = _Ahead(dataloader, lambda batches: fleet.predict(Microbatches(map(as_dict, batches)), call))
            with mock.patch.dict(vars(self), prediction_step=known, preprocess_logits_for_metrics=None):
                return super().evaluation_loop(loader, description, prediction_loss_only, ignore_keys, **rest)

    def _predictions(
        self, step: Callable[..., Any], preprocess: Any, model: nn.Module, batches: list[Any]
    ) -> list[Any]:
        results = []
        for inputs in batches:
            with noting(self) as figures:
                loss, logits, labels = step(model, inputs)
            if preprocess and logits is not None:  # Before they travel.
                logits = preprocess(logits, labels)
            results.append(((loss, logits, labels), figures))
        return results

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[FleetTrainer]:
        """Outside training, a fleet of its own."""
        if self.fleet:
            yield self.fleet
            return
        if self.args.fp16_full_eval or self.args.bf16_full_eval:
            self.model.to(torch.float16 if self.args.fp16_full_eval else torch.bfloat16)
        model = self._prepared_model()
        optimizer = torch.optim.SGD(model.parameters())
        with contextlib.ExitStack() as stack:
            fleet = stack.enter_context(self._open(model, optimizer, sync="exact", run_dir=None, ema=None))
            yield fleet
            if self._take_back(fleet, is_trained=False):
                stack.pop_all()

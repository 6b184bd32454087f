"""`Task`: all that a training loop needs to know, so that it has no branch on what it trains."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from oddfleet.data.loss import LossFunction
from oddfleet.data.modes import private_generators
from oddfleet.recipes.tasks.options import TaskOptions

Predict = Callable[[Any, Callable[[Any, Any], Any]], Any]
"""`Trainer.predict`; or, for a whole model in eval mode, `lambda batch, call: call(model, batch)`."""


class Rows(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def building(options: TaskOptions) -> contextlib.AbstractContextManager[object]:
    """The context in which a model is made."""
    return torch.device("meta") if options.on_meta else contextlib.nullcontext()


def no_figures(loss: float) -> Mapping[str, float]:
    return {}


def no_sample(predict: Predict) -> str | None:
    return None


def no_check(predict: Predict) -> None:
    return


def call_alone(model: nn.Module) -> Predict:
    """For a whole model that no trainer has yet."""

    def predict(batch: Any, call: Callable[[Any, Any], Any]) -> Any:
        try:
            with private_generators(0, torch.device("cpu")):
                return call(model.eval(), batch)
        finally:
            model.train()

    return predict


@dataclass(frozen=True, kw_only=True)
class Task:
    model: nn.Module
    weights: str | None = None
    """The hub name or folder that fills a pretrained model on the meta device."""
    loss: LossFunction | None
    """None is the trainer's default, for Hugging Face language models."""
    train: Rows
    held_out: Rows
    collate: Callable[[list[Any]], Any]
    """For rows of either dataset. It and they can be pickled."""
    batch_size: int
    """The one asked for, or else a default that is at most `len(train)`."""
    optimizer: str = "adamw"
    learning_rate: float
    clip_norm: float = 1.0
    clip_value: float = 0.0
    """These four are defaults that train this model."""
    unit: str
    """What throughput counts: bytes, words, tokens or images."""
    units_per_row: float
    carries_state: bool = False
    """If so, read `train` in order, in whole batches of `batch_size`, and step on `(batch, carry)`, where `carry` is
    the last step's, or None at the start of an epoch. Held-out batches go in as they are."""
    figures: Callable[[float], Mapping[str, float]] = no_figures
    """What follows from a mean loss, such as perplexity."""
    sample: Callable[[Predict], str | None] = no_sample
    """Text that the model writes, if it writes any. Call it on every rank."""
    check: Callable[[Predict], None] = no_check
    """Refuses a model on the meta device that is unfit for the task, once it is filled. Call it on every rank."""
    length: int | None = None
    """Of a language model's rows: the one asked for, or else the default that was chosen."""
    has_template: bool = False
    """Whether the rows are conversations that a chat template rendered."""
    overview: str = ""
    """What the data was read as, for the user to look over."""
    save_assets: Callable[[Path], None]
    """Writes the tokenizer, word list or class names into the existing folder of exported weights."""

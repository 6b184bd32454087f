"""The figures that TRL notes inside `compute_loss`, such as the entropy and the rewards.

Neither a trial nor a retry may count, and the logs must hold those of all ranks. So each call notes them apart, they
travel with its loss, and only a step's result reaches the trainer.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

from oddfleet import torch_compat
from oddfleet.data.loss import IGNORED
from oddfleet.data.terms import UNCHECKED

Figures = dict[str, Any]

_TOKENS = "num_tokens"  # A running total, where all others are means.
_COUNT = "the count of "


@contextlib.contextmanager
def noting(trainer: Any) -> Iterator[Figures]:
    """Afterwards it holds the figures of the call inside, of which the trainer has kept none."""
    figures: Figures = {}
    if not isinstance(getattr(trainer, "_metrics", None), Mapping) or "train" not in trainer._metrics:
        yield figures
        return
    noted: dict[str, Any] = {"train": defaultdict(list), "eval": defaultdict(list)}
    with mock.patch.multiple(trainer, create=True, _metrics=noted, _total_train_tokens=0):
        yield figures
    figures |= {name: sum(values) / len(values) for each in noted.values() for name, values in each.items() if values}


def note(trainer: Any, mode: str, figures: Figures) -> None:
    for name, value in figures.items():
        if name == _TOKENS:
            trainer._total_train_tokens += round(value)
            trainer._metrics[mode][name] = [trainer._total_train_tokens]
        else:
            trainer._metrics[mode][name].append(value)


# For TRL's own SFT and DPO it is known what each figure is a mean of, so those of a batch's parts can be joined. Of any
# other loss that notes figures, only the model's calls may be split, unless they happen to be means over its rows.


class Counts(NamedTuple):
    of_the_loss: Tensor | int
    others: Mapping[str, Tensor]
    """Of the figures that are means over other terms."""


def _of_sft(inputs: Mapping[str, Tensor]) -> Counts:
    labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
    return Counts((labels != IGNORED).sum(), {})


def _of_dpo(inputs: Mapping[str, Tensor]) -> Counts:
    mask = _out_of_sight(inputs["completion_mask"])
    chosen, rejected = (half.sum() for half in mask[..., 1:].chunk(2))
    others = {"entropy": chosen + rejected, "logits/rejected": rejected}
    return Counts(len(mask) // 2, others | {"logits/chosen": chosen, "mean_token_accuracy": chosen})


def known_counts(trainer: Any) -> Callable[[Any], Counts] | None:
    if trainer.compute_loss_func or trainer.label_smoother or getattr(trainer, "aux_loss_enabled", False):
        return None
    modules = {getattr(trainer, name, trainer.compute_loss).__module__ for name in ("compute_loss", "_compute_loss")}
    known = {"trl.trainer.sft_trainer": _of_sft, "trl.trainer.dpo_trainer": _of_dpo}
    return known.get(modules.pop()) if len(modules) == 1 else None


def as_metrics(figures: Figures, counts: Counts) -> Figures:
    """Each a mean over the loss's terms, as a step takes them."""
    metrics = {name: value for name, value in figures.items() if name != _TOKENS}
    for name, count in counts.others.items():
        ratio = metrics[_COUNT + name] = count / counts.of_the_loss
        metrics[name] *= ratio
    return {UNCHECKED + name: value for name, value in metrics.items()}


def from_metrics(metrics: Mapping[str, float], inputs: Mapping[str, Tensor]) -> Figures:
    """Those of the whole batch."""
    metrics = {name.removeprefix(UNCHECKED): value for name, value in metrics.items()}
    figures = {
        name: x / (metrics.get(_COUNT + name) or 1) for name, x in metrics.items() if not name.startswith(_COUNT)
    }
    tokens = inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].numel()
    return figures | {_TOKENS: int(tokens)}


def only_logged(accelerator: Any) -> Any:
    """The split check is wary of whatever Python reads of the samples. What these two gather is only logged."""
    return mock.patch.multiple(accelerator, gather=_out_of_sight, gather_for_metrics=_out_of_sight)


def _out_of_sight(tensor: Tensor) -> Tensor:
    with torch_compat.without_dispatch_modes(), torch_compat.without_torch_function():
        return tensor.detach().clone()

"""The loss of transformers' models, `model(**batch).loss`, with the count of the labels that enter it.

Which labels enter depends on the model: most causal models drop the first of a row, Bart's keeps it, a regression has
none. So the first call watches the model's own cross-entropy, and later calls repeat what it saw.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oddfleet.rows.loss import Loss
from oddfleet.spec.errors import Error

_IGNORED = -100
_RULES: list[Callable[[Tensor], Tensor]] = [
    lambda labels: labels,
    lambda labels: labels[..., 1:],
    lambda labels: F.pad(labels[..., 1:], (0, 1), value=_IGNORED),
]


class DefaultLoss:
    def __init__(self) -> None:
        self._rules: dict[frozenset[str], Callable[[Tensor], Tensor]] = {}

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        if not isinstance(batch, Mapping):
            raise Error(
                f"With no loss given, the batch must be a mapping for model(**batch), not a {type(batch).__name__}. "
                "Pass loss=lambda model, batch: ... to the trainer."
            )
        labels = batch.get("labels")
        if labels is not None and (rule := self._rules.get(frozenset(batch))):
            return Loss(_loss_of(model(**batch)), (rule(labels) != _IGNORED).sum())
        with _Watch() as watch:
            mean = _loss_of(model(**batch))
        if len(watch.seen) != 1:
            return Loss(mean)
        targets, ignored = watch.seen[0]
        if isinstance(labels, Tensor) and ignored == _IGNORED:
            fitting = [rule for rule in _RULES if torch.equal(rule(labels).flatten(), targets.flatten())]
            if len(fitting) == 1:
                self._rules[frozenset(batch)] = fitting[0]
        return Loss(mean, (targets != ignored).sum())


class _Watch(TorchFunctionMode):
    """Notes the class targets of every cross-entropy, and which of them it ignores."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            self.seen.append((args[1], kwargs.get("ignore_index", _IGNORED)))
        return func(*args, **kwargs)


def _loss_of(output: Any) -> Tensor:
    loss: Tensor | None = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise Error("model(**batch) returned no loss. Put labels in the batch, or pass a loss to the trainer.")
    return loss

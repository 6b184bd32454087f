"""The loss of transformers' models, `model(**batch).loss`, with the count of the labels that enter it.

Which labels enter depends on the model: most causal models drop the first of a row, Bart's keeps it, a regression has
none. So the first call watches the model's own cross-entropy, and later calls repeat what it saw. A fused loss,
such as Liger's, calls none, but the model still shifts or flattens the labels for it, and that is watched too.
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
        if isinstance(shifted := batch.get("shift_labels"), Tensor):  # transformers then takes these as they are.
            return Loss(_loss_of(model(**batch)), (shifted != _IGNORED).sum())
        labels = batch.get("labels")
        if labels is not None and (rule := self._rules.get(frozenset(batch))):
            return Loss(_loss_of(model(**batch)), (rule(labels) != _IGNORED).sum())
        with _Watch(labels) as watch:
            mean = _loss_of(model(**batch))
        if len(watch.seen) == 1:
            targets, ignored = watch.seen[0]
            if isinstance(labels, Tensor) and ignored == _IGNORED:
                fitting = [rule for rule in _RULES if torch.equal(rule(labels).flatten(), targets.flatten())]
                if len(fitting) == 1:
                    self._rules[frozenset(batch)] = fitting[0]
            return Loss(mean, (targets != ignored).sum())
        if isinstance(labels, Tensor) and (rule := watch.rule_of_a_fused_loss()):
            if (labels != _IGNORED).any():  # Else every rule fits.
                self._rules[frozenset(batch)] = rule
            return Loss(mean, (rule(labels) != _IGNORED).sum())
        return Loss(mean)


class _Watch(TorchFunctionMode):
    """Notes the class targets of every cross-entropy, which of them it ignores, and what is made from the labels."""

    def __init__(self, labels: object) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, int]] = []
        are_tokens = isinstance(labels, Tensor) and labels.dim() > 1 and labels.dtype == torch.int64
        self._from_labels: list[Any] = [labels] if are_tokens else []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            targets = args[1] if len(args) > 1 else kwargs["target"]
            if not targets.is_floating_point():
                self.seen.append((targets, kwargs.get("ignore_index", _IGNORED)))
        elif func is F.ctc_loss:  # Its labels are tokens too, but its mean is over rows.
            self._from_labels = []
        result = func(*args, **kwargs)
        if args and any(args[0] is each for each in self._from_labels):
            self._from_labels += [result] * (isinstance(result, Tensor) and result.dtype == torch.int64)
        return result

    def rule_of_a_fused_loss(self) -> Callable[[Tensor], Tensor] | None:
        """The rule by which the labels were shifted, or else flattened into one list of terms."""
        if not self._from_labels:
            return None
        labels, *made = self._from_labels
        unshifted, *shifts = _RULES
        for rule, candidates in [*((shift, made) for shift in shifts), (unshifted, [t for t in made if t.dim() == 1])]:
            terms = rule(labels).flatten()
            if any(each.numel() == len(terms) and torch.equal(each.flatten(), terms) for each in candidates):
                return rule
        return None


def _loss_of(output: Any) -> Tensor:
    loss: Tensor | None = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise Error("model(**batch) returned no loss. Put labels in the batch, or pass a loss to the trainer.")
    return loss

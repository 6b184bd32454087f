"""The losses of language models. Each is the cross-entropy, in nats a token."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet.nn import Routing
from oddfleet.nn.fused import is_fused
from oddfleet.rows.default_loss import DefaultLoss
from oddfleet.rows.loss import Loss, LossFunction
from oddfleet.zoo.models.lstm import LSTM
from oddfleet.zoo.models.moe import MoEGPT
from oddfleet.zoo.tasks.windows import IGNORED


def loss_of(model: nn.Module) -> LossFunction:
    """That of a preset, whose batches hold `ids` and `targets`."""
    return recurrent_loss if isinstance(model, LSTM) else routed_loss if isinstance(model, MoEGPT) else next_token_loss


def transformers_loss(model: nn.Module) -> LossFunction | None:
    """The trainer's default, and for a mixture of experts their loads too."""
    if not any(map(is_fused, model.modules())):
        return None
    default = DefaultLoss()

    def with_loads(model: nn.Module, batch: Any) -> Loss:
        with Routing(model) as routing:
            loss = default(model, batch)
        return loss._replace(metrics=routing.metrics)

    return with_loads


def next_token_loss(model: Any, batch: Mapping[str, Tensor]) -> Loss:
    return _cross_entropy(model(batch["ids"]), batch["targets"])


def routed_loss(model: Any, batch: Mapping[str, Tensor]) -> Loss:
    """The routers' loss enters the gradient but not the value, which so still gives the perplexity."""
    # What follows a row's last target is padding, and its length depends on which rows a rank has.
    mask = (batch["targets"] != IGNORED).flip(1).cumsum(1).flip(1) > 0
    with Routing(model) as routing:
        logits = model(batch["ids"], mask)
    mean, count, metrics, _ = _cross_entropy(logits, batch["targets"])
    balance = routing.loss
    return Loss(mean + (balance - balance.detach()), count, {**(metrics or {}), **routing.metrics})


def recurrent_loss(model: Any, batch: Any) -> Loss:
    """On `(batch, carry)` it continues from the carry and returns the next; on a bare batch it starts from zero."""
    if isinstance(batch, Mapping):
        return _cross_entropy(model(batch["ids"])[0], batch["targets"])
    rows, carry = batch
    logits, state = model(rows["ids"], carry)
    return _cross_entropy(logits, rows["targets"])._replace(carry=tuple(part.detach() for part in state))


def _cross_entropy(logits: Tensor, targets: Tensor) -> Loss:
    count = (targets != IGNORED).sum()
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")
    correct = (logits.detach().max(-1).indices == targets).sum().to(total.dtype)
    return Loss(total / count.clamp(min=1), count, {"accuracy": correct / count.clamp(min=1)})

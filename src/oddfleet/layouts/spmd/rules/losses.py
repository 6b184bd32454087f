"""Rules for losses. Split terms give a partial sum, which may stay one to the end."""

from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.uneven import Cut
from oddfleet.layouts.spmd.calls import Call
from oddfleet.layouts.spmd.rules.table import Part, Ways, averaged, link, rule
from oddfleet.layouts.spmd.search.problem import Transfer

_NONE, _MEAN, _SUM = range(3)  # ATen's reductions.


@rule("binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss smooth_l1_loss")
def _distance(call: Call) -> Ways:
    tensors = [*call.inputs, *(call.outputs if call["reduction"] == _NONE else ())]
    for dim in range(-max(x.ndim for x in call.inputs), 0):
        yield link(dict.fromkeys(tensors, dim), local=averaged if call["reduction"] == _MEAN else None)


@rule("cross_entropy_loss nll_loss nll_loss_nd")
def _cross_entropy(call: Call) -> Ways:
    logits, target, reduction = call["self"], call["target"], call["reduction"]
    if logits.ndim < 2:
        return
    soft = target.ndim == logits.ndim
    for place, dim in enumerate([0, *range(2, logits.ndim)]):
        if reduction != _MEAN:
            terms = {call.output: place} if reduction == _NONE else {}
            yield link({logits: dim, target: dim if soft else place, **terms})
        elif soft:
            yield link({logits: dim, target: dim}, local=averaged)
        elif dim == 0:
            yield link({logits: 0}, local=_own_rows)
    if call.name == "cross_entropy_loss" and not soft and not call["weight"] and not call["label_smoothing"]:
        normalisers = Transfer("all_gather", 4 * target.numel, backward=logits.tensor.requires_grad)
        yield link({logits: 1}, local=_own_classes, transfers=(normalisers,), runs_empty=True, one_run=True)


def _own_rows(part: Part, logits: Tensor, target: Tensor, weight: Any, _: int, ignored: int, *rest: Any) -> Tensor:
    """The targets are whole, so the mean's divisor needs no collective."""
    counted = target != ignored
    count = counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()
    own = part.cut(0, len(target)).take(target, part.rank)
    if logits.dtype.itemsize < 4:  # A sum of many terms overflows where their mean doesn't.
        logits, weight = logits.float(), None if weight is None else weight.float()
    total: Tensor = part.call.op(logits, own, weight, _SUM, ignored, *rest)
    return (total / count).to(part.call.output.dtype)


def _own_classes(part: Part, logits: Tensor, target: Tensor, _: None, reduction: int, ignored: int, __: Any) -> Tensor:
    """Each term is log Σ exp(logits) − the target's logit. Only the shards' own log Σ exp travel."""
    classes, ranks = part.call["self"].shape[1], len(part.counts)
    first, counted = sum(part.cut(1, classes).sizes[: part.rank]), target != ignored
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # One more class, of no probability, keeps a shard that is empty or all masked from dividing 0 by 0.
    floor = logits.new_full((len(logits), 1, *logits.shape[2:]), torch.finfo(logits.dtype).min)
    logits, place = torch.cat([floor, logits], 1), target.long() - first + 1
    own = logits.logsumexp(1, keepdim=True)
    normaliser = part.around.uneven.all_gather(own, Cut(1, 1, (1,) * ranks), part.padded).logsumexp(1)
    # A target that is no class stays out of range, and fails as it would on the whole.
    mine = counted & (((place > 0) & (place < logits.shape[1])) | (target < 0) | (target >= classes))
    chosen = logits.gather(1, torch.where(target < 0, -1, place).mul(mine).unsqueeze(1)).squeeze(1)
    terms = torch.where(mine, normaliser - chosen, 0)
    total = terms if reduction == _NONE else terms.sum() / (counted.sum() if reduction == _MEAN else 1)
    return total.to(part.call.output.dtype)

"""Rules for embeddings, norms, pooling, recurrent layers and losses."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.transfer import Cut
from oddfleet.layouts.data.batch_norm import Site, global_batch_norm
from oddfleet.layouts.spmd.calls import Call, Operand
from oddfleet.layouts.spmd.problem import TransferCost
from oddfleet.layouts.spmd.rules.table import OperandPart, Shardings, averaged, link, rule

# Rules for embeddings, norms, pooling and recurrent layers.


@rule("embedding", lambda call: call.output.numel)
def _embedding(call: Call) -> Shardings:
    table = call["weight"]
    ids = call["indices"]
    y = call.output
    if call["scale_grad_by_freq"]:
        return
    # Run, so that a rank with no rows has a sparse gradient too.
    yield from (link({ids: dim, y: dim}, runs_empty=call["sparse"]) for dim in range(ids.ndim))
    if not call["sparse"]:
        yield link({table: 1, y: -1})
        yield link({table: 0}, local=_own_words, one_run=True)


def _own_words(part: OperandPart, table: Tensor, ids: Tensor, padding: int, *rest: Any) -> Tensor:
    words = part.call["weight"].shape[0]
    first = sum(part.cut(0, words).sizes[: part.rank])
    # An id that is outside the whole table stays outside, and fails as it would there.
    foreign = ((ids < first) | (ids >= first + len(table))) & (ids >= 0) & (ids < words)
    padding = padding - first if first <= padding < first + len(table) else -1
    rows: Tensor = part.call.op(table, (ids - first).masked_fill(foreign, 0), padding, *rest)
    return rows.masked_fill(foreign[..., None], 0)


@rule("layer_norm rms_norm")
def _layer_norm(call: Call) -> Shardings:
    x = call["input"]
    yield from (link({x: dim, call.output: dim}) for dim in range(x.ndim - len(call["normalized_shape"])))


@rule("channel_shuffle group_norm im2col pixel_shuffle pixel_unshuffle prelu")
def _by_rows(call: Call) -> Shardings:
    x = call.inputs[0]
    if x.ndim >= (2 if call.name in ("group_norm", "prelu") else 4):
        yield link({x: 0, call.output: 0})


@rule("feature_dropout upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d")
def _by_planes(call: Call) -> Shardings:
    yield from (link({call.inputs[0]: dim, call.output: dim}) for dim in (0, 1))


@rule(" ".join(f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)))
def _pool(call: Call) -> Shardings:
    x = call["self"]
    yield from (link(dict.fromkeys([x, *call.outputs], dim)) for dim in range(x.ndim - int(call.name[-2])))


@rule("batch_norm")
def _batch_norm(call: Call) -> Shardings:
    x = call["input"]
    y = call.output
    statistics = [call["running_mean"], call["running_var"]]
    channels = {x: 1, y: 1, call["weight"]: 0, call["bias"]: 0}
    if not call["training"]:
        yield link({x: 0, y: 0})
        yield link(channels | dict.fromkeys(statistics, 0))
        return
    sums = TransferCost("all_reduce", 16 * x.shape[1], backward=x.tensor.requires_grad)
    yield link({x: 0, y: 0}, local=_over_all_rows, transfers=(sums,), runs_empty=True, writes=True)
    if None in statistics:
        yield link(channels)
    else:
        update = TransferCost("all_gather", 2 * statistics[0].tensor.size_bytes, backward=False)
        yield link(channels, local=_own_channels, transfers=(update,), runs_empty=True, writes=True)


def _over_all_rows(part: OperandPart, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *_: Any) -> Tensor:
    site = Site(part.around.peers, f"the BatchNorm {part.call.node.module}", part.around.is_dummy)
    momentum = part.call["momentum"]
    eps = part.call["eps"]
    return global_batch_norm(site, x, mean, variance, weight=weight, bias=bias, momentum=momentum, eps=eps)


def _own_channels(
    part: OperandPart, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
) -> Tensor:
    cut = part.cut(0, len(mean))
    own = [cut.take(running, part.rank).clone() for running in (mean, variance)]
    if part.fraction:
        y: Tensor = part.call.op(x, weight, bias, *own, *rest)
    else:
        y = x + sum(vector.sum().to(x.dtype) for vector in (weight, bias) if vector is not None)
    updated = part.around.uneven.all_gather(torch.stack(own, 1), cut, part.padded)
    # Through .data, as in torch's own kernel: a frozen use of this layer may have saved them for backward.
    mean.data.copy_(updated[:, 0])
    variance.data.copy_(updated[:, 1])
    return y


def _recurrent_flops(call: Call) -> float:
    x: Operand = call.inputs[0]
    return 2.0 * x.numel / x.shape[-1] * sum(int(weight.numel) for weight in call["params"])


@rule("gru lstm rnn_relu rnn_tanh", _recurrent_flops)
def _recurrent(call: Call) -> Shardings:
    x = call["input"]
    if x is not None:  # Not a packed sequence.
        states = [*(call["hx"] if call.name == "lstm" else [call["hx"]]), *call.outputs[1:]]
        yield link(dict.fromkeys([x, call.output], 0 if call["batch_first"] else 1) | dict.fromkeys(states, 1))


# Rules for losses. Split terms give a partial sum, which may stay one to the end.

_NONE, _MEAN, _SUM = range(3)  # ATen's reductions.


@rule("binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss smooth_l1_loss")
def _distance(call: Call) -> Shardings:
    tensors = [*call.inputs, *(call.outputs if call["reduction"] == _NONE else ())]
    for dim in range(-max(x.ndim for x in call.inputs), 0):
        yield link(dict.fromkeys(tensors, dim), local=averaged if call["reduction"] == _MEAN else None)


@rule("cross_entropy_loss nll_loss nll_loss_nd")
def _cross_entropy(call: Call) -> Shardings:
    logits = call["self"]
    target = call["target"]
    reduction = call["reduction"]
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
            yield link({logits: 0}, local=_own_samples)
    if call.name == "cross_entropy_loss" and not soft and not call["weight"] and not call["label_smoothing"]:
        normalisers = TransferCost("all_gather", 4 * target.numel, backward=logits.tensor.requires_grad)
        yield link({logits: 1}, local=_own_classes, transfers=(normalisers,), runs_empty=True, one_run=True)


def _own_samples(
    part: OperandPart, logits: Tensor, target: Tensor, weight: Any, _: int, ignored: int, *rest: Any
) -> Tensor:
    """The targets are whole, so the mean's divisor needs no collective."""
    counted = target != ignored
    count = counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()
    own = part.cut(0, len(target)).take(target, part.rank)
    if logits.dtype.itemsize < 4:  # A sum of many terms overflows where their mean doesn't.
        logits = logits.float()
        weight = None if weight is None else weight.float()
    total: Tensor = part.call.op(logits, own, weight, _SUM, ignored, *rest)
    return (total / count).to(part.call.output.dtype)


def _own_classes(
    part: OperandPart, logits: Tensor, target: Tensor, _: None, reduction: int, ignored: int, __: Any
) -> Tensor:
    """Each term is log Σ exp(logits) − the target's logit. Only the shards' own log Σ exp travel."""
    classes = part.call["self"].shape[1]
    ranks = len(part.counts)
    first = sum(part.cut(1, classes).sizes[: part.rank])
    counted = target != ignored
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # One more class, of no probability, keeps a shard that is empty or all masked from dividing 0 by 0.
    floor = logits.new_full((len(logits), 1, *logits.shape[2:]), torch.finfo(logits.dtype).min)
    logits = torch.cat([floor, logits], 1)
    place = target.long() - first + 1
    own = logits.logsumexp(1, keepdim=True)
    normaliser = part.around.uneven.all_gather(own, Cut(1, 1, (1,) * ranks), part.padded).logsumexp(1)
    # A target that is no class stays out of range, and fails as it would on the whole.
    mine = counted & (((place > 0) & (place < logits.shape[1])) | (target < 0) | (target >= classes))
    chosen = logits.gather(1, torch.where(target < 0, -1, place).mul(mine).unsqueeze(1)).squeeze(1)
    terms = torch.where(mine, normaliser - chosen, 0)
    total = terms if reduction == _NONE else terms.sum() / (counted.sum() if reduction == _MEAN else 1)
    return total.to(part.call.output.dtype)


# Rules for sums of products. Splitting a dimension of the output splits it; splitting a summed one gives partial sums.
#
# A weight that meets split rows may also get its gradient from sufficient factors (Xie et al., 2016): ranks gather the
# inputs x and the output's gradients dy, and each forms dyᵀ x, so the weight's own gradient never travels.

_Labels = Mapping[Operand, Sequence[Hashable]]


def _labels(call: Call) -> _Labels:
    """The factors' and the output's dimensions, named as for einsum. Numbers name those that broadcast."""

    def leading(x: Operand, *last: str) -> list[Hashable]:
        return [*range(len(last) - x.ndim, 0), *last]

    y = call.output
    if call.name == "einsum":
        given, _, wanted = call["equation"].replace(" ", "").partition("->")
        labels: dict[Operand, list[Hashable]] = {}
        for x, text in zip([*call["tensors"], y], [*given.split(","), wanted], strict=True):
            before, _, after = text.partition("...")
            labels[x] = [*before, *range(len(before) + len(after) - x.ndim, 0), *after]
        return labels if "->" in call["equation"] and all(len(set(of)) == len(of) for of in labels.values()) else {}
    if call.name == "linear":
        x = call["input"]
        weight = call["weight"]
        out = ["out"] * (call["weight"].ndim - 1)
        return {x: leading(x, "in"), weight: [*out, "in"], y: leading(y, *out)}
    left, right = call.inputs[-2:]
    rows, columns = ["row"] * (left.ndim > 1), ["column"] * (right.ndim > 1)
    return {left: leading(left, *rows, "in"), right: leading(right, "in", *columns), y: leading(y, *rows, *columns)}


def _product_flops(call: Call) -> float:
    sizes: dict[Hashable, int] = {}
    for x, labels in _labels(call).items():
        sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(labels, x.shape, strict=True)}
    return 2 * math.prod(sizes.values())


@rule("addmm baddbmm bmm einsum linear matmul mm", _product_flops)
def _product(call: Call) -> Shardings:
    labels = _labels(call)
    y = call.output
    biases = tuple(x for x in call.inputs if x not in labels)
    for label in dict.fromkeys(label for of in labels.values() for label in of):
        dims = {x: of.index(label) for x, of in labels.items() if label in of}
        if y not in dims:
            yield link(dims, once=biases)
            continue
        split = link(dims | dict.fromkeys(biases, dims[y] - y.ndim), heads=len(dims) == len(labels))
        yield split
        weight = _plain_weight(call)
        if weight and weight not in dims:
            factors = TransferCost("all_gather", _factor_bytes(call), backward=False)
            yield split._replace(local=_with_factors, factored=weight, transfers=(factors,), runs_empty=True)


def _plain_weight(call: Call) -> Operand | None:
    if call.name not in ("linear", "addmm", "mm", "matmul") or call.kwargs.get("alpha", 1) != 1:
        return None
    weight: Operand = call.args[_weight_place(call)]
    plain = weight.ndim == 2 and weight.dtype.is_floating_point and weight.tensor.parameter is not None
    return weight if plain and weight.tensor.requires_grad and call.output.tensor.requires_grad else None


def _weight_place(call: Call) -> int:
    """The input comes just before it."""
    return 2 if call.name == "addmm" else 1


def _factor_bytes(call: Call) -> int:
    x: Operand = call.args[_weight_place(call) - 1]
    return (x.numel + call.output.numel) * call.output.dtype.itemsize


def _with_factors(part: OperandPart, *args: Any, **kwargs: Any) -> Tensor:
    call = part.call
    place = _weight_place(part.call)
    x, weight = args[place - 1 : place + 1]
    y = call.op(*args[:place], weight.detach(), *args[place + 1 :], **kwargs)
    per_unit = call.output.numel // call.output.shape[-1] // sum(part.counts)
    cut = Cut(0, 1, tuple(count * per_unit for count in part.counts))

    def gradient(dy: Tensor, x: Tensor) -> Tensor:
        mine = torch.cat([dy.flatten(0, -2), x.flatten(0, -2).to(dy.dtype)], 1)
        dy, x = part.around.uneven.all_gather(mine, cut, part.padded).split([dy.shape[-1], x.shape[-1]], 1)
        return (dy.T @ x if call.name == "linear" else x.T @ dy).to(weight.dtype)

    result: Tensor = _FormGradient.apply(y, x.detach(), weight, gradient)  # type: ignore[no-untyped-call]
    return result


class _FormGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, _: Tensor, gradient: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.gradient = gradient
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        return dy, None, None if dy is None else ctx.gradient(dy, *ctx.saved_tensors), None


@rule("conv1d conv2d conv3d", lambda call: 2 * call.output.numel * math.prod(call["weight"].shape[1:]))
def _convolution(call: Call) -> Shardings:
    x = call["input"]
    weight = call["weight"]
    bias = call["bias"]
    y = call.output
    channels = 1 - weight.ndim
    if x.ndim == weight.ndim:
        yield link({x: 0, y: 0})
    outputs = link({weight: 0, bias: 0, y: channels})
    if call["groups"] == 1:
        yield outputs
        yield link({x: channels, weight: 1}, once=(bias,) if bias else ())
    else:
        yield outputs._replace(dims={**outputs.dims, x: (channels % x.ndim, 1)}, size=call["groups"], local=_groups)


def _groups(part: OperandPart, *args: Any) -> Tensor:
    result: Tensor = part.call.op(*args[:-1], round(args[-1] * part.fraction))
    return result


@rule(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    lambda call: 2 * call["input"].numel * math.prod(call["weight"].shape[1:]),
)
def _transposed_convolution(call: Call) -> Shardings:
    x = call["input"]
    weight = call["weight"]
    bias = call["bias"]
    y = call.output
    if x.ndim == weight.ndim:
        yield link({x: 0, y: 0})
    if call["groups"] == 1:
        yield link({weight: 1, bias: 0, y: 1 - weight.ndim})
        yield link({x: 1 - weight.ndim, weight: 0}, once=(bias,) if bias else ())


def _attention_flops(call: Call) -> float:
    query: Operand = call["query"]
    return 2.0 * (query.numel + call.output.numel) * int(call["key"].shape[-2])


@rule("scaled_dot_product_attention", _attention_flops)
def _attention(call: Call) -> Shardings:
    """By rows, and by heads: whole groups of those that share a key, or some heads of each group."""
    key = call["key"]
    value = call["value"]
    y = call.output
    grouped = call["enable_gqa"] and key.shape[-3] != y.shape[-3]
    for dim in range(-y.ndim, -3 if grouped else -2):
        yield link(dict.fromkeys([*call.inputs, y], dim), heads=True)
    if grouped and (groups := key.shape[-3]) == value.shape[-3]:
        heads = link({call["query"]: -3, call["attn_mask"]: -3, y: -3}, heads=True)
        yield heads._replace(dims={**heads.dims, **link({key: -3, value: -3}).dims}, size=groups)
        yield heads._replace(dims={x: (dim, groups) for x, (dim, _) in heads.dims.items()}, size=heads.size // groups)

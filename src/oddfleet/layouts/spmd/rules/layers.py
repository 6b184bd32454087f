"""Rules for embeddings, norms, pooling and recurrent layers."""

from typing import Any

import torch
from torch import Tensor

from oddfleet.layouts.data.batch_norm import Site, global_batch_norm
from oddfleet.layouts.spmd.calls import Call, Operand
from oddfleet.layouts.spmd.rules.table import Part, Ways, link, rule
from oddfleet.layouts.spmd.search.problem import Transfer


@rule("embedding", lambda call: call.output.numel)
def _embedding(call: Call) -> Ways:
    table, ids, y = call["weight"], call["indices"], call.output
    if call["scale_grad_by_freq"]:
        return
    # Run, so that a rank with no rows has a sparse gradient too.
    yield from (link({ids: dim, y: dim}, runs_empty=call["sparse"]) for dim in range(ids.ndim))
    if not call["sparse"]:
        yield link({table: 1, y: -1})
        yield link({table: 0}, local=_own_words, one_run=True)


def _own_words(part: Part, table: Tensor, ids: Tensor, padding: int, *rest: Any) -> Tensor:
    words = part.call["weight"].shape[0]
    first = sum(part.cut(0, words).sizes[: part.rank])
    # An id that is outside the whole table stays outside, and fails as it would there.
    foreign = ((ids < first) | (ids >= first + len(table))) & (ids >= 0) & (ids < words)
    padding = padding - first if first <= padding < first + len(table) else -1
    rows: Tensor = part.call.op(table, (ids - first).masked_fill(foreign, 0), padding, *rest)
    return rows.masked_fill(foreign[..., None], 0)


@rule("layer_norm rms_norm")
def _layer_norm(call: Call) -> Ways:
    x = call["input"]
    yield from (link({x: dim, call.output: dim}) for dim in range(x.ndim - len(call["normalized_shape"])))


@rule("channel_shuffle group_norm im2col pixel_shuffle pixel_unshuffle prelu")
def _by_rows(call: Call) -> Ways:
    x = call.inputs[0]
    if x.ndim >= (2 if call.name in ("group_norm", "prelu") else 4):
        yield link({x: 0, call.output: 0})


@rule("feature_dropout upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d")
def _by_planes(call: Call) -> Ways:
    yield from (link({call.inputs[0]: dim, call.output: dim}) for dim in (0, 1))


@rule(" ".join(f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)))
def _pool(call: Call) -> Ways:
    x = call["self"]
    yield from (link(dict.fromkeys([x, *call.outputs], dim)) for dim in range(x.ndim - int(call.name[-2])))


@rule("batch_norm")
def _batch_norm(call: Call) -> Ways:
    x, y, statistics = call["input"], call.output, [call["running_mean"], call["running_var"]]
    channels = {x: 1, y: 1, call["weight"]: 0, call["bias"]: 0}
    if not call["training"]:
        yield link({x: 0, y: 0})
        yield link(channels | dict.fromkeys(statistics, 0))
        return
    sums = Transfer("all_reduce", 16 * x.shape[1], backward=x.tensor.requires_grad)
    yield link({x: 0, y: 0}, local=_over_all_rows, transfers=(sums,), runs_empty=True, writes=True)
    if None in statistics:
        yield link(channels)
    else:
        update = Transfer("all_gather", 2 * statistics[0].tensor.size_bytes, backward=False)
        yield link(channels, local=_own_channels, transfers=(update,), runs_empty=True, writes=True)


def _over_all_rows(part: Part, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *_: Any) -> Tensor:
    site = Site(part.around.peers, f"the BatchNorm {part.call.node.module}", part.around.stand_in)
    momentum, eps = part.call["momentum"], part.call["eps"]
    return global_batch_norm(site, x, mean, variance, weight=weight, bias=bias, momentum=momentum, eps=eps)


def _own_channels(part: Part, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any) -> Tensor:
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
def _recurrent(call: Call) -> Ways:
    if (x := call["input"]) is not None:  # Not a packed sequence.
        states = [*(call["hx"] if call.name == "lstm" else [call["hx"]]), *call.outputs[1:]]
        yield link(dict.fromkeys([x, call.output], 0 if call["batch_first"] else 1) | dict.fromkeys(states, 1))

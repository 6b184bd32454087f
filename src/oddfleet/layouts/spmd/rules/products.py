"""Rules for sums of products. Splitting a dimension of the output splits it; splitting a summed one gives partial sums.

A weight that meets split rows may also get its gradient from sufficient factors (Xie et al., 2016): ranks gather the
inputs x and the output's gradients dy, and each forms dyᵀ x, so the weight's own gradient never travels.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.uneven import Cut
from oddfleet.layouts.spmd.calls import Call, Operand
from oddfleet.layouts.spmd.rules.table import Part, Ways, link, rule
from oddfleet.layouts.spmd.search.problem import Transfer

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
        x, weight, out = call["input"], call["weight"], ["out"] * (call["weight"].ndim - 1)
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
def _product(call: Call) -> Ways:
    labels, y = _labels(call), call.output
    biases = tuple(x for x in call.inputs if x not in labels)
    for label in dict.fromkeys(label for of in labels.values() for label in of):
        dims = {x: of.index(label) for x, of in labels.items() if label in of}
        if y not in dims:
            yield link(dims, once=biases)
            continue
        split = link(dims | dict.fromkeys(biases, dims[y] - y.ndim), heads=len(dims) == len(labels))
        yield split
        if (weight := _plain_weight(call)) and weight not in dims:
            factors = Transfer("all_gather", _factor_bytes(call), backward=False)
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


def _with_factors(part: Part, *args: Any, **kwargs: Any) -> Tensor:
    call, place = part.call, _weight_place(part.call)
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
def _convolution(call: Call) -> Ways:
    x, weight, bias, y = call["input"], call["weight"], call["bias"], call.output
    channels = 1 - weight.ndim
    if x.ndim == weight.ndim:
        yield link({x: 0, y: 0})
    outputs = link({weight: 0, bias: 0, y: channels})
    if call["groups"] == 1:
        yield outputs
        yield link({x: channels, weight: 1}, once=(bias,) if bias else ())
    else:
        yield outputs._replace(dims={**outputs.dims, x: (channels % x.ndim, 1)}, size=call["groups"], local=_groups)


def _groups(part: Part, *args: Any) -> Tensor:
    result: Tensor = part.call.op(*args[:-1], round(args[-1] * part.fraction))
    return result


@rule(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    lambda call: 2 * call["input"].numel * math.prod(call["weight"].shape[1:]),
)
def _transposed_convolution(call: Call) -> Ways:
    x, weight, bias, y = call["input"], call["weight"], call["bias"], call.output
    if x.ndim == weight.ndim:
        yield link({x: 0, y: 0})
    if call["groups"] == 1:
        yield link({weight: 1, bias: 0, y: 1 - weight.ndim})
        yield link({x: 1 - weight.ndim, weight: 0}, once=(bias,) if bias else ())


def _attention_flops(call: Call) -> float:
    query: Operand = call["query"]
    return 2.0 * (query.numel + call.output.numel) * int(call["key"].shape[-2])


@rule("scaled_dot_product_attention", _attention_flops)
def _attention(call: Call) -> Ways:
    """By rows, and by heads: whole groups of those that share a key, or some heads of each group."""
    key, value, y = call["key"], call["value"], call.output
    grouped = call["enable_gqa"] and key.shape[-3] != y.shape[-3]
    for dim in range(-y.ndim, -3 if grouped else -2):
        yield link(dict.fromkeys([*call.inputs, y], dim), heads=True)
    if grouped and (groups := key.shape[-3]) == value.shape[-3]:
        heads = link({call["query"]: -3, call["attn_mask"]: -3, y: -3}, heads=True)
        yield heads._replace(dims={**heads.dims, **link({key: -3, value: -3}).dims}, size=groups)
        yield heads._replace(dims={x: (dim, groups) for x, (dim, _) in heads.dims.items()}, size=heads.size // groups)

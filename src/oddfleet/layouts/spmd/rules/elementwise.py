"""Rules for operators that treat each element apart: any dimension may be split."""

import torch

from oddfleet.layouts.spmd.calls import Call
from oddfleet.layouts.spmd.rules.table import RULES, Rule, Ways, linear, link, rule


@rule("""
    __and__ __or__ __xor__ __iand__ __ior__ __ixor__ _to_copy abs add alias alpha_dropout bernoulli celu clamp clamp_max
    clamp_min clip clone contiguous copy detach div dropout elu empty_like fill full_like gelu hardsigmoid hardswish
    hardtanh isfinite leaky_relu log_sigmoid masked_fill mish mul multiply neg ones_like rand_like randn_like relu relu6
    rsub selu silu softplus square sub threshold to true_divide where zero zeros_like
""")
def elementwise(call: Call) -> Ways:
    if call.name == "where" and len(call.inputs) == 1 and len(call.args) == 1:
        return  # This one gives indices.
    if call["generator"] is not None:
        return  # Each rank's shard would get the same numbers.
    for dim in range(-call.output.ndim, 0):
        yield link(dict.fromkeys([*call.inputs, *call.outputs], dim))
    first, second = [*call.args, None][:2]
    match call.name.removesuffix("_"):
        case "add" | "sub":
            yield from linear(call, first, second)
        case "mul":
            yield from linear(call, first)
            yield from linear(call, second)
        case "div" if call.kwargs.get("rounding_mode") is None:
            yield from linear(call, first)
        case "neg" | "clone" | "contiguous" | "alias" | "detach":
            yield from linear(call, first)
        case "to" | "_to_copy" if call.output.dtype.itemsize >= call.inputs[0].dtype.itemsize:
            yield from linear(call, first)


@rule("broadcast_tensors")
def _broadcast(call: Call) -> Ways:
    for dim in range(-call.output.ndim, 0):
        # Run, so that on every rank each output depends on its own input alone.
        yield link(dict.fromkeys([*call.inputs, *call.outputs], dim), runs_empty=True)


def rule_of(call: Call) -> Rule | None:
    """Also for the operators that ATen tags as pointwise, and for the in-place forms of elementwise ones."""
    if not call.name:
        return None
    found = RULES.get(call.name)
    pointwise = RULES["add"]
    if found is None and (torch.Tag.pointwise in call.op.tags or RULES.get(call.name.removesuffix("_")) == pointwise):
        return pointwise
    return found

"""Rules for operators that work on each element, along some dimensions, or on the arrangement of a tensor."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.layouts.spmd.calls import Call, Operand
from oddfleet.layouts.spmd.rules.table import (
    RULES,
    OperandPart,
    Rule,
    Shardings,
    SplitRule,
    averaged,
    linear,
    link,
    rule,
)

# Rules for operators that work along some dimensions: the others may be split. Sums and means may split any.


def others(tensors: Iterable[Operand], ndim: int, along: Collection[int], **more: Any) -> Shardings:
    """Links for the dimensions that aren't `along`. A tensor has all `ndim` dimensions, or all but those."""
    tensors = list(tensors)
    kept = [dim for dim in range(ndim) if dim not in along and dim - ndim not in along]
    if all(x.ndim in (ndim, len(kept)) for x in tensors):
        for place, dim in enumerate(kept):
            dims = {x: dim if x.ndim == ndim else place for x in tensors}
            if len({x.shape[at] for x, at in dims.items()}) == 1:
                yield link(dims, **more)


def _dims(call: Call, name: str = "dim") -> list[int]:
    """All of them, if the call names none."""
    dims = call[name]
    return [dims] if isinstance(dims, int) else list(dims or range(call.inputs[0].ndim))


@rule("""
    _log_softmax _softmax all amax amin any argmax argmin argsort cumprod cumsum gather glu linalg_vector_norm
    log_softmax logcumsumexp logsumexp norm prod softmax sort std std_mean topk var var_mean
""")
def _along_dim(call: Call) -> Shardings:
    yield from others([*call.inputs, *call.outputs], call.inputs[0].ndim, _dims(call))


@rule("max min")
def _extreme(call: Call) -> Shardings:
    if call["other"] is None:
        yield from _along_dim(call)
    else:
        yield from (link(dict.fromkeys([*call.inputs, call.output], dim)) for dim in range(-call.output.ndim, 0))


@rule("sum mean")
def _total(call: Call) -> Shardings:
    x = call["self"]
    dims = _dims(call)
    yield from others([x, call.output], x.ndim, dims)
    for dim in dims if call.output.dtype.is_floating_point or call.output.dtype.itemsize == 8 else ():
        yield link({x: dim}, local=averaged if call.name == "mean" else None)
    yield from linear(call, x)


@rule("flip roll")
def _reorder(call: Call) -> Shardings:
    yield from others([call["self"], call.output], call.output.ndim, _dims(call, "dims"))


@rule("tril triu")
def _triangle(call: Call) -> Shardings:
    yield from others([call["self"], call.output], call.output.ndim, [-2, -1])


@rule("pad constant_pad_nd")
def _pad(call: Call) -> Shardings:
    padded = [-1 - place // 2 for place, amount in enumerate(call["pad"]) if amount]
    yield from others([call["self"], call.output], call.output.ndim, padded)


@rule("one_hot")
def _one_hot(call: Call) -> Shardings:
    if call["num_classes"] > 0:
        yield from others([call["self"], call.output], call.output.ndim, [-1])


@rule("index_select")
def _index_select(call: Call) -> Shardings:
    yield from others([call["self"], call.output], call.output.ndim, [call["dim"]])
    if call["index"].ndim:
        yield link({call["index"]: 0, call.output: call["dim"]})


@rule("index")
def _index(call: Call) -> Shardings:
    """With one tensor of integers, as in `table[ids]` or `x[:, order]`."""
    x = call["self"]
    y = call.output
    (*skipped, index) = call["indices"]
    if index is None or any(skipped) or index.dtype.itemsize == 1:
        return
    yield from (link({x: dim, y: dim}) for dim in range(len(skipped)))
    yield from (link({index: dim, y: len(skipped) + dim}) for dim in range(index.ndim))
    yield from (link({x: dim, y: dim}) for dim in range(len(skipped) + 1 - x.ndim, 0))


@rule("repeat_interleave")
def _repeat_interleave(call: Call) -> Shardings:
    x = call["self"]
    dim = call["dim"]
    if x is None or dim is None or not isinstance(call["repeats"], int) or call["output_size"] is not None:
        return
    yield from others([x, call.output], x.ndim, [dim])
    along = link({x: dim})
    yield along._replace(dims=dict.fromkeys([x, call.output], along.dims[x]))


# Rules for operators that rearrange a tensor. A view carries a split only where its units stay whole.


@rule("_unsafe_view flatten reshape squeeze unflatten unsqueeze view")
def _reshape(call: Call) -> Shardings:
    x, y = call["self"], call.output
    if x.dtype != y.dtype or not x.numel:
        return
    # A dimension spans the products of the sizes before it and up to it. Where two spans overlap, they share a factor.
    for old, (old_start, old_stop) in enumerate(_spans(x.shape)):
        for new, (new_start, new_stop) in enumerate(_spans(y.shape)):
            start, stop = math.lcm(old_start, new_start), math.gcd(old_stop, new_stop)
            if stop > start and stop % start == 0:
                dims = {x: (old, start // old_start), y: (new, start // new_start)}
                yield SplitRule(dims, stop // start, _reshaped)
    yield from linear(call, x)


def _spans(shape: Sequence[int]) -> Iterator[tuple[int, int]]:
    return ((math.prod(shape[:dim]), math.prod(shape[: dim + 1])) for dim in range(len(shape)))


def _reshaped(part: OperandPart, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(part.shapes[0])


@rule("mT movedim numpy_T permute swapaxes swapdims t transpose")
def _permute(call: Call) -> Shardings:
    x = call["self"]
    # The operator shows where each dimension goes, on a tensor whose sizes are the dimensions' numbers.
    order = call.op(x.is_dummy(range(2, x.ndim + 2)), *call.args[1:]).shape
    yield from (link({x: size - 2, call.output: dim}) for dim, size in enumerate(order))
    yield from linear(call, x)


@rule("broadcast_to expand")
def _expand(call: Call) -> Shardings:
    x = call["self"]
    yield from (link({x: dim, call.output: dim}, local=_expanded) for dim in range(-call.output.ndim, 0))


def _expanded(part: OperandPart, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.expand(part.shapes[0])


@rule("repeat")
def _repeat(call: Call) -> Shardings:
    x, y = call["self"], call.output
    for dim in range(x.ndim):
        times = call["repeats"][dim - x.ndim]
        yield SplitRule({x: (dim, 1), y: (dim + y.ndim - x.ndim, times)}, x.shape[dim] if times else 0)


@rule("narrow select slice unbind")
def _take(call: Call) -> Shardings:
    x = call["self"]
    whole = call.name == "slice" and call.output.shape == x.shape
    yield from others([x, *call.outputs], x.ndim, [] if whole else [call["dim"]])
    yield from linear(call, x)


@rule("chunk split split_with_sizes")
def _split(call: Call) -> Shardings:
    """Equal parts are split alike, which keeps each head's query, key and value on one rank."""
    x = call["self"]
    yield from others([x, *call.outputs], x.ndim, [call["dim"]])
    yield from _alike(x, call.outputs, call["dim"], local=_chunked)


def _chunked(part: OperandPart, x: Tensor, *_: Any) -> Sequence[Tensor]:
    return x.chunk(len(part.shapes), part.call["dim"])


@rule("cat concat concatenate stack")
def _join(call: Call) -> Shardings:
    parts = call["tensors"]
    y = call.output
    if call.name != "stack":  # It ignores an empty vector, with which transformers starts a cache.
        parts = [x for x in parts if x.shape != (0,)]
        yield from _alike(y, parts, call["dim"])
    yield from others([*parts, y], y.ndim, [call["dim"]])
    yield from linear(call, *call["tensors"])


def _alike(whole: Operand, parts: Sequence[Operand], dim: int, **more: Any) -> Shardings:
    dim %= whole.ndim
    sizes = {part.shape[dim] for part in parts}
    if len(sizes) == 1:
        yield SplitRule({whole: (dim, len(parts)), **dict.fromkeys(parts, (dim, 1))}, sizes.pop(), **more)


# Rules for operators that treat each element apart: any dimension may be split.


@rule("""
    __and__ __or__ __xor__ __iand__ __ior__ __ixor__ _to_copy abs add alias alpha_dropout bernoulli celu clamp clamp_max
    clamp_min clip clone contiguous copy detach div dropout elu empty_like fill full_like gelu hardsigmoid hardswish
    hardtanh isfinite leaky_relu log_sigmoid masked_fill mish mul multiply neg ones_like rand_like randn_like relu relu6
    rsub selu silu softplus square sub threshold to true_divide where zero zeros_like
""")
def elementwise(call: Call) -> Shardings:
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
def _broadcast(call: Call) -> Shardings:
    for dim in range(-call.output.ndim, 0):
        # Run, so that on every rank each output depends on its own input alone.
        yield link(dict.fromkeys([*call.inputs, *call.outputs], dim), runs_empty=True)


def rule_of(call: Call) -> Rule | None:
    """Also for the operators that ATen tags as pointwise, and for the in-place forms of elementwise ones."""
    if not call.name or not call.outputs:  # One that only writes, as into `out=`, runs whole.
        return None
    found = RULES.get(call.name)
    pointwise = RULES["add"]
    if found is None and (torch.Tag.pointwise in call.op.tags or RULES.get(call.name.removesuffix("_")) == pointwise):
        return pointwise
    return found

"""Rules for operators that rearrange a tensor. A view carries a split only where its units stay whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from oddfleet.layouts.spmd.calls import Call, Operand
from oddfleet.layouts.spmd.rules.along import others
from oddfleet.layouts.spmd.rules.table import Link, Part, Ways, linear, link, rule


@rule("_unsafe_view flatten reshape squeeze unflatten unsqueeze view")
def _reshape(call: Call) -> Ways:
    x, y = call["self"], call.output
    if x.dtype != y.dtype or not x.numel:
        return
    # A dimension spans the products of the sizes before it and up to it. Where two spans overlap, they share a factor.
    for old, (old_start, old_stop) in enumerate(_spans(x.shape)):
        for new, (new_start, new_stop) in enumerate(_spans(y.shape)):
            start, stop = math.lcm(old_start, new_start), math.gcd(old_stop, new_stop)
            if stop > start and stop % start == 0:
                dims = {x: (old, start // old_start), y: (new, start // new_start)}
                yield Link(dims, stop // start, _reshaped)
    yield from linear(call, x)


def _spans(shape: Sequence[int]) -> Iterator[tuple[int, int]]:
    return ((math.prod(shape[:dim]), math.prod(shape[: dim + 1])) for dim in range(len(shape)))


def _reshaped(part: Part, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(part.shapes[0])


@rule("mT movedim numpy_T permute swapaxes swapdims t transpose")
def _permute(call: Call) -> Ways:
    x = call["self"]
    # The operator shows where each dimension goes, on a tensor whose sizes are the dimensions' numbers.
    order = call.op(x.stand_in(range(2, x.ndim + 2)), *call.args[1:]).shape
    yield from (link({x: size - 2, call.output: dim}) for dim, size in enumerate(order))
    yield from linear(call, x)


@rule("broadcast_to expand")
def _expand(call: Call) -> Ways:
    x = call["self"]
    yield from (link({x: dim, call.output: dim}, local=_expanded) for dim in range(-call.output.ndim, 0))


def _expanded(part: Part, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.expand(part.shapes[0])


@rule("repeat")
def _repeat(call: Call) -> Ways:
    x, y = call["self"], call.output
    for dim in range(x.ndim):
        times = call["repeats"][dim - x.ndim]
        yield Link({x: (dim, 1), y: (dim + y.ndim - x.ndim, times)}, x.shape[dim] if times else 0)


@rule("narrow select slice unbind")
def _take(call: Call) -> Ways:
    x = call["self"]
    whole = call.name == "slice" and call.output.shape == x.shape
    yield from others([x, *call.outputs], x.ndim, [] if whole else [call["dim"]])
    yield from linear(call, x)


@rule("chunk split split_with_sizes")
def _split(call: Call) -> Ways:
    """Equal parts are split alike, which keeps each head's query, key and value on one rank."""
    x = call["self"]
    yield from others([x, *call.outputs], x.ndim, [call["dim"]])
    yield from _alike(x, call.outputs, call["dim"], local=_chunked)


def _chunked(part: Part, x: Tensor, *_: Any) -> Sequence[Tensor]:
    return x.chunk(len(part.shapes), part.call["dim"])


@rule("cat concat concatenate stack")
def _join(call: Call) -> Ways:
    parts, y = call["tensors"], call.output
    if call.name != "stack":  # It ignores an empty vector, with which transformers starts a cache.
        parts = [x for x in parts if x.shape != (0,)]
        yield from _alike(y, parts, call["dim"])
    yield from others([*parts, y], y.ndim, [call["dim"]])
    yield from linear(call, *call["tensors"])


def _alike(whole: Operand, parts: Sequence[Operand], dim: int, **more: Any) -> Ways:
    dim %= whole.ndim
    if len(sizes := {part.shape[dim] for part in parts}) == 1:
        yield Link({whole: (dim, len(parts)), **dict.fromkeys(parts, (dim, 1))}, sizes.pop(), **more)

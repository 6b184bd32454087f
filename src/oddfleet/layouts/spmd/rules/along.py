"""Rules for operators that work along some dimensions: the others may be split. Sums and means may split any."""

from collections.abc import Collection, Iterable
from typing import Any

from oddfleet.layouts.spmd.calls import Call, Operand
from oddfleet.layouts.spmd.rules.table import Ways, averaged, linear, link, rule


def others(tensors: Iterable[Operand], ndim: int, along: Collection[int], **more: Any) -> Ways:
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
def _along_dim(call: Call) -> Ways:
    yield from others([*call.inputs, *call.outputs], call.inputs[0].ndim, _dims(call))


@rule("max min")
def _extreme(call: Call) -> Ways:
    if call["other"] is None:
        yield from _along_dim(call)
    else:
        yield from (link(dict.fromkeys([*call.inputs, call.output], dim)) for dim in range(-call.output.ndim, 0))


@rule("sum mean")
def _total(call: Call) -> Ways:
    x, dims = call["self"], _dims(call)
    yield from others([x, call.output], x.ndim, dims)
    for dim in dims if call.output.dtype.is_floating_point or call.output.dtype.itemsize == 8 else ():
        yield link({x: dim}, local=averaged if call.name == "mean" else None)
    yield from linear(call, x)


@rule("flip roll")
def _reorder(call: Call) -> Ways:
    yield from others([call["self"], call.output], call.output.ndim, _dims(call, "dims"))


@rule("tril triu")
def _triangle(call: Call) -> Ways:
    yield from others([call["self"], call.output], call.output.ndim, [-2, -1])


@rule("pad constant_pad_nd")
def _pad(call: Call) -> Ways:
    padded = [-1 - place // 2 for place, amount in enumerate(call["pad"]) if amount]
    yield from others([call["self"], call.output], call.output.ndim, padded)


@rule("one_hot")
def _one_hot(call: Call) -> Ways:
    if call["num_classes"] > 0:
        yield from others([call["self"], call.output], call.output.ndim, [-1])


@rule("index_select")
def _index_select(call: Call) -> Ways:
    yield from others([call["self"], call.output], call.output.ndim, [call["dim"]])
    if call["index"].ndim:
        yield link({call["index"]: 0, call.output: call["dim"]})


@rule("index")
def _index(call: Call) -> Ways:
    """With one tensor of integers, as in `table[ids]` or `x[:, order]`."""
    x, y, (*skipped, index) = call["self"], call.output, call["indices"]
    if index is None or any(skipped) or index.dtype.itemsize == 1:
        return
    yield from (link({x: dim, y: dim}) for dim in range(len(skipped)))
    yield from (link({index: dim, y: len(skipped) + dim}) for dim in range(index.ndim))
    yield from (link({x: dim, y: dim}) for dim in range(len(skipped) + 1 - x.ndim, 0))


@rule("repeat_interleave")
def _repeat_interleave(call: Call) -> Ways:
    x, dim = call["self"], call["dim"]
    if x is None or dim is None or not isinstance(call["repeats"], int) or call["output_size"] is not None:
        return
    yield from others([x, call.output], x.ndim, [dim])
    along = link({x: dim})
    yield along._replace(dims=dict.fromkeys([x, call.output], along.dims[x]))

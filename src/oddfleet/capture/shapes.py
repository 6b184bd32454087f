"""What an operator gives for tensors of some kinds, without computing it.

Torch's meta and fake tensors know that, but take up to milliseconds. A model repeats itself, so answers are kept.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet.capture.graph import Kind, Node
from oddfleet.capture.replay import filled, moved
from oddfleet.torch_compat import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode

_META = torch.device("meta")
_MOST_ANSWERS = 50_000


class Output(NamedTuple):
    kind: Kind
    alias: int | None
    """The input whose memory it shares."""
    same: bool
    """Whether it is that very input."""


class DependsOnData(Exception):
    """The operator's result, or its shape, follows the contents of a tensor."""


_answers: dict[Any, Any] = {}


def kind_of(tensor: Tensor) -> Kind:
    return Kind(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)


def dense_kind(tensor: Tensor, device: torch.device, requires_grad: bool) -> Kind:
    """Of a tensor that may be hollow, or on its way to `device`."""
    return Kind(tuple(tensor.shape), _dense_strides(tensor.shape), tensor.dtype, device, requires_grad)


def foresee(node: Node, device: torch.device, as_the_user: Callable[[], Any]) -> Any:
    """The node's result, with an `Output` for each tensor. `as_the_user` makes a context outside the capture."""
    if (answer := _answers.get(node.key, _answers)) is _answers:
        if len(_answers) > _MOST_ANSWERS:
            _answers.clear()
        with as_the_user():
            answer = _answers[node.key] = _answer(node, device)
    if answer is DependsOnData:
        raise DependsOnData
    return answer


def described(result: Any, inputs: Sequence[Tensor]) -> Any:
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(described(item, inputs) for item in result)
    if not isinstance(result, Tensor):
        return result
    memory = result.untyped_storage()
    same = [place for place, tensor in enumerate(inputs) if tensor is result]
    aliases = same or [place for place, tensor in enumerate(inputs) if tensor.untyped_storage() is memory]
    return Output(kind_of(result), aliases[0] if aliases else None, bool(same))


def _answer(node: Node, device: torch.device) -> Any:
    devices = {value.kind.device for value in node.inputs}
    devices |= {item for item in (*node.args, *node.kwargs.values()) if isinstance(item, torch.device)}
    if len(devices) == 1 and not node.autocast:
        # The meta device is several times quicker, but knows of neither devices nor autocast, and its errors are vague.
        with contextlib.suppress(Exception):
            return on_device(_tried(moved(node, _META), _META), *devices)
    autocast = torch.autocast(device.type, node.autocast, enabled=bool(node.autocast), cache_enabled=False)
    try:
        with _fake_mode(), autocast:
            return _tried(node, None)
    except (DataDependentOutputException, DynamicOutputShapeException):
        return DependsOnData


def _tried(node: Node, device: torch.device | None) -> Any:
    kinds = [value.kind for value in node.inputs]
    inputs = [torch.empty_strided(k.shape, k.strides, dtype=k.dtype, device=device or k.device) for k in kinds]
    for value, tensor in zip(node.inputs, inputs, strict=True):
        tensor.requires_grad_(value.kind.requires_grad and value not in node.mutated)
    blanks = _InOrder(inputs)
    with torch.set_grad_enabled(node.grad_enabled):
        result = node.op(*filled(node.args, blanks), **{key: filled(item, blanks) for key, item in node.kwargs.items()})
    return described(result, inputs)


def on_device(answer: Any, device: torch.device, **changes: Any) -> Any:
    if type(answer) is Output:
        return answer._replace(kind=answer.kind._replace(device=device, **changes))
    is_many = isinstance(answer, list | tuple)
    return type(answer)(on_device(item, device, **changes) for item in answer) if is_many else answer


class _InOrder(dict[int, Tensor]):
    """One value may be several arguments, and the answer must also serve where they are different ones."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = iter(tensors)

    def __missing__(self, _: int) -> Tensor:
        return next(self._tensors)


@functools.cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_fallback_kernels=False)


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: torch.Size) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides)) if shape else ()

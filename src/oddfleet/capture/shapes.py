"""What an operator gives for tensors of some kinds, without computing it.

Torch's fake tensors know that for every operator, but take a millisecond. A model repeats itself, so answers are kept.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode

from oddfleet.capture.graph import Kind, Node
from oddfleet.capture.replay import filled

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
            answer = _answers[node.key] = _faked(node, device)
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


def _faked(node: Node, device: torch.device) -> Any:
    autocast = torch.autocast(device.type, node.autocast, enabled=bool(node.autocast), cache_enabled=False)
    with _fake_mode(), torch.set_grad_enabled(node.grad_enabled), autocast:
        inputs = [
            torch.empty_strided(value.shape, value.kind.strides, dtype=value.dtype, device=value.kind.device)
            for value in node.inputs
        ]
        for value, tensor in zip(node.inputs, inputs, strict=True):
            tensor.requires_grad_(value.kind.requires_grad and value not in node.mutated)
        fakes = _InOrder(inputs)
        try:
            result = node.op(*filled(node.args, fakes), **{k: filled(v, fakes) for k, v in node.kwargs.items()})
        except (DataDependentOutputException, DynamicOutputShapeException):
            return DependsOnData
        return described(result, inputs)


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

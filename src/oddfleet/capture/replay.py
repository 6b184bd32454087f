"""Running nodes on real tensors, which are kept by the indices of their values."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.capture.graph import Node, Value

Tensors = dict[int, Tensor]

# A real kernel may lay its result out in memory otherwise than was foreseen, and then a view of it can fail.
_LENIENT: dict[Any, Any] = {torch.ops.aten.view.default: torch.ops.aten.reshape.default}


class Replay:
    """Drops each tensor after its last use, but for those that are `kept`."""

    def __init__(self, nodes: Sequence[Node], kept: Collection[Value], device: torch.device) -> None:
        last_use = {value: node for node in nodes for value in (*node.inputs, *node.outputs) if value not in kept}
        self._dropped: dict[Node, list[int]] = {node: [] for node in nodes}
        for value, node in last_use.items():
            self._dropped[node].append(value.index)
        self._runs = [(mode, [*run]) for mode, run in itertools.groupby(nodes, lambda n: (n.grad_enabled, n.autocast))]
        self._device = device

    def __call__(self, tensors: Tensors, instead: Mapping[Node, Callable[..., Any]]) -> None:
        """`instead` has functions that take the place of some nodes' operators."""
        for (grad_enabled, dtype), nodes in self._runs:
            autocast = torch.autocast(self._device.type, dtype) if dtype else contextlib.nullcontext()
            with torch.set_grad_enabled(grad_enabled and torch.is_grad_enabled()), autocast:
                for node in nodes:
                    run_node(node, tensors, instead.get(node))
                    for index in self._dropped[node]:
                        del tensors[index]


def run_node(node: Node, tensors: Tensors, op: Callable[..., Any] | None = None) -> None:
    op = op or _LENIENT.get(node.op, node.op)
    kwargs = {name: filled(value, tensors) for name, value in node.kwargs.items()}
    result = op(*[filled(value, tensors) for value in node.args], **kwargs)
    if not node.outputs:
        return
    results = tensors_in(result)
    if len(results) > len(node.outputs):
        changed = {id(tensors[value.index]) for value in node.mutated}
        results = [tensor for tensor in results if id(tensor) not in changed]
    for value, tensor in zip(node.outputs, results, strict=True):
        tensors[value.index] = tensor


def moved(node: Node, device: torch.device) -> Node:
    """With that in place of each device among its arguments."""
    args = tuple(device if isinstance(item, torch.device) else item for item in node.args)
    kwargs = {name: device if isinstance(item, torch.device) else item for name, item in node.kwargs.items()}
    return dataclasses.replace(node, args=args, kwargs=kwargs)


def filled(argument: Any, tensors: Mapping[int, Any]) -> Any:
    """With each value's tensor in its place."""
    kind = type(argument)
    if kind is Value:
        return tensors[argument.index]
    return kind(filled(item, tensors) for item in argument) if kind is list or kind is tuple else argument


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for item in result for tensor in tensors_in(item)] if isinstance(result, list | tuple) else []

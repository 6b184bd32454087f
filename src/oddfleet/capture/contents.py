"""Computing values during a capture, when Python asks for them. Those that depend on a parameter can't be had.

It happens on the CPU, so that all ranks get the same, and take the same branch.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oddfleet.capture.graph import Node, Value, needed
from oddfleet.capture.replay import Tensors, run_node

_CPU = torch.device("cpu")


class Unknown(Exception):
    def __init__(self) -> None:
        super().__init__("a value that depends on the model's parameters is read in Python, or decides a shape")


def compute(
    nodes: Sequence[Node], values: Sequence[Value], real: Callable[[Value], Tensor], keep: Callable[[Tensor], Value]
) -> Tensors:
    """`real` gives a source's tensor. What is drawn at random becomes a constant, which `keep` adds to the graph."""
    if any(value.storage.weighted for value in values):
        raise Unknown
    steps, tensors = needed(nodes, values), Tensors()
    for value in [*values, *(value for node in steps for value in node.inputs)]:
        if value.source and value.index not in tensors:
            if value.source.kind == "parameter":
                raise Unknown
            tensors[value.index] = real(value).detach().to(_CPU, copy=value.storage.mutated)
    for node in steps:
        run_node(on_cpu(node), tensors)
        if node.random:
            _freeze(node, tensors, keep)
    return tensors


def on_cpu(node: Node) -> Node:
    args = tuple(_CPU if isinstance(value, torch.device) else value for value in node.args)
    kwargs = {name: _CPU if isinstance(value, torch.device) else value for name, value in node.kwargs.items()}
    return dataclasses.replace(node, args=args, kwargs=kwargs)


def _freeze(node: Node, tensors: Tensors, keep: Callable[[Tensor], Value]) -> None:
    (drawn,) = node.outputs or node.mutated
    constant = keep(tensors[drawn.index].to(drawn.kind.device, copy=True))
    node.op = torch.ops.aten.copy_.default if node.mutated else torch.ops.aten.clone.default
    node.inputs = [*node.mutated, constant]
    node.args, node.kwargs, node.random = tuple(node.inputs), {}, False
    node.key = (node.op, drawn.kind)

"""Computing values during a capture, when Python asks for them. Those that depend on a parameter can't be had.

It happens on the CPU, so that all ranks get the same, and take the same branch.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oddfleet.capture.graph import Node, Value, needed
from oddfleet.capture.replay import Tensors, moved, run_node
from oddfleet.rows.generators import derive_seed, private_generators

_CPU = torch.device("cpu")


class Unknown(Exception):
    def __init__(self) -> None:
        super().__init__("a value that depends on the model's parameters is read in Python, or decides a shape")


def compute(
    nodes: Sequence[Node],
    values: Sequence[Value],
    real: Callable[[Value], Tensor],
    keep: Callable[[Tensor], Value],
    first_row: int,
) -> Tensors:
    """`real` gives a source's tensor. What is drawn at random becomes a constant, which `keep` adds to the graph.

    A single number is drawn alike for all rows of a step, and any more differ by `first_row`.
    """
    if any(value.storage.weighted for value in values):
        raise Unknown
    steps, tensors = needed(nodes, values), Tensors()
    for value in [*values, *(value for node in steps for value in node.inputs)]:
        if value.source and value.index not in tensors:
            if value.source.kind == "parameter":
                raise Unknown
            tensors[value.index] = real(value).detach().to(_CPU, copy=value.storage.mutated)
    for node in steps:
        with contextlib.ExitStack() as stack:
            if node.random and (node.outputs or node.mutated)[0].numel > 1:
                stack.enter_context(
                    private_generators(derive_seed(torch.initial_seed(), first_row, nodes.index(node)), _CPU)
                )
            run_node(moved(node, _CPU), tensors)
        if node.random:
            _freeze(node, tensors, keep)
    return tensors


def _freeze(node: Node, tensors: Tensors, keep: Callable[[Tensor], Value]) -> None:
    (drawn,) = node.outputs or node.mutated
    constant = keep(tensors[drawn.index].to(drawn.kind.device, copy=True))
    node.op = torch.ops.aten.copy_.default if node.mutated else torch.ops.aten.clone.default
    node.inputs = [*node.mutated, constant]
    node.args, node.kwargs, node.random = tuple(node.inputs), {}, False
    node.key = (node.op, drawn.kind)

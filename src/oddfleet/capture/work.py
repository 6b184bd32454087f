"""The work of a node, counted from its shapes: in floating-point operations, with moving memory priced in them."""

import math

import torch

from oddfleet.capture.graph import Node

aten = torch.ops.aten

_FLOPS_PER_ELEMENT = 16  # About what a device multiplies in the time that it takes to read or write one number.
_PRODUCTS = {aten.linear: 0, aten.matmul: 0, aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)


def counted_work(node: Node) -> float:
    """Of its forward pass. A view costs nothing."""
    return counted_parts(node)[2]


def counted_parts(node: Node) -> tuple[float, float, float]:
    """Its arithmetic, the bytes that it reads and writes, and the two as one."""
    given = {value.storage for value in node.inputs}
    written = sum(value.numel for value in node.outputs if value.storage not in given)
    written += sum(value.numel for value in node.mutated)
    packet, flops = getattr(node.op, "overloadpacket", None), 0
    if packet in _PRODUCTS:
        flops = 2 * written * node.args[_PRODUCTS[packet]].shape[-1]
    elif "grouped_mm" in str(packet):  # torch's, or what transformers has in its place.
        flops = 2 * written * node.args[0].shape[-1]
    elif packet in _CONVOLUTIONS:
        flops = 2 * written * math.prod(node.args[1].shape[1:])
    elif packet is aten.scaled_dot_product_attention:
        flops = 4 * written * node.args[1].shape[-2]
    elif packet is not aten.embedding and written:  # Such as a recurrent layer: each position meets each weight.
        weights = sum(
            value.numel for value in node.inputs if value.source and value.storage.weighted and value.shape[1:]
        )
        first = node.inputs[0] if node.inputs else None
        flops = 2 * weights * math.prod(first.shape[:-1]) if first and len(node.inputs) > 2 else 0
    width = max((value.dtype.itemsize for value in (*node.outputs, *node.mutated)), default=0)
    return flops, 2 * written * width, flops + 2 * _FLOPS_PER_ELEMENT * written

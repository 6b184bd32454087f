"""A captured loss: operators in order, on values that stand for tensors."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from oddfleet.accelerator import copied_to
from oddfleet.data.batch import Batch
from oddfleet.data.loss import Loss
from oddfleet.data.trees import leaves, tensors_in


class TensorMeta(NamedTuple):
    """All that is known of a tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class GraphInput(NamedTuple):
    kind: Literal["parameter", "buffer", "batch", "constant"]
    name: str


@dataclass(eq=False, slots=True)
class Storage:
    """The memory that a value shares with its views."""

    source: GraphInput | None = None
    weighted: bool = False
    """Whether its contents depend on a parameter."""
    mutated: bool = False
    gained_grad: bool = False
    """Whether something with a gradient was written into it."""


@dataclass(eq=False, slots=True)
class Value:
    index: int
    kind: TensorMeta
    storage: Storage
    node: "Node | None" = field(default=None, repr=False)
    source: GraphInput | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.kind.dtype

    @property
    def requires_grad(self) -> bool:
        return self.kind.requires_grad or self.storage.gained_grad

    @property
    def numel(self) -> int:
        return torch.Size(self.kind.shape).numel()

    @property
    def nbytes(self) -> int:
        return self.numel * self.kind.dtype.itemsize


@dataclass(eq=False, slots=True)
class Node:
    op: Callable[..., Any]
    """An ATen operator as it was called, before any decomposition, or the `apply` of an autograd function."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    """The tensors among its results, in order, without those that it changed in place."""
    mutated: list[Value]
    random: bool
    grad_enabled: bool
    autocast: torch.dtype | None
    module: str
    region: int | None
    """The same for the nodes inside one of the model's own gradient checkpoints."""
    key: Hashable
    """Equal for nodes that do the same to tensors of the same kinds."""


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    sources: list[Value]
    result: Loss
    """With values in place of tensors."""
    tensors: dict[Value, Tensor]
    """Of the buffers and constants."""
    of_these_samples: bool
    """Whether the samples' contents steered Python or shapes, so that other samples need a graph of their own."""
    couples_samples: bool
    """Whether the loss calls `all_rows`, which leaves no node."""
    shares_statistics: bool
    """Whether a layer calls `sharing`, which leaves none either."""
    draws_arrays: bool = False
    """Whether a constant may be noise from numpy or Python, which other samples must not get again."""

    @functools.cached_property
    def results(self) -> list[Value]:
        return list(dict.fromkeys(value for _, value in leaves(self.result, "", is_value) if is_value(value)))

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal if two graphs differ only in the contents of tensors, and in their results' plain numbers."""
        nodes = tuple((node.key, node.region, *(value.index for value in node.inputs)) for node in self.nodes)
        sources = tuple((value.index, value.source, value.kind) for value in self.sources)
        return nodes, sources, tuple(value.index for value in self.results)

    def bind(
        self, batch: Batch, samples: range, device: torch.device, wanted: Iterable[Value] | None = None
    ) -> dict[int, Tensor]:
        """The tensors of these sources, or of all, by index. Parameters are the layout's business."""
        indices = {value.index for value in (self.sources if wanted is None else wanted)}
        sources = [value for value in self.sources if value.index in indices]
        bound = {v.index: self.tensors[v].detach() for v in sources if v in self.tensors}
        if names := {v.source.name: v.index for v in sources if v.source and v.source.kind == "batch"}:
            for path, leaf in leaves(batch.take(samples, torch.device("cpu"), copy=False), "batch"):
                if path in names:
                    bound[names[path]] = copied_to(leaf.detach(), device)
        return bound


def is_value(leaf: object) -> bool:
    return type(leaf) is Value


def needed(nodes: Sequence[Node], values: Iterable[Value], storages: Iterable[Storage] = ()) -> list[Node]:
    """The nodes, in order, that these values and the final contents of these storages depend on."""
    wanted = set(values)
    read = {value.storage for value in wanted} | set(storages)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs) or any(value.storage in read for value in node.mutated):
            kept.append(node)
            wanted.update(node.inputs)
            read.update(value.storage for value in node.inputs)
    return kept[::-1]


# Running nodes on real tensors, which are kept by the indices of their values.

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


# The work of a node, counted from its shapes: in floating-point operations, with moving memory priced in them.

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
    packet = getattr(node.op, "overloadpacket", None)
    flops = 0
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

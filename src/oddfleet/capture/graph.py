"""A captured loss: operators in order, on values that stand for tensors."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from oddfleet.accelerator import copies_in_background
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Loss
from oddfleet.rows.tree import leaves


class Kind(NamedTuple):
    """All that is known of a tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Source(NamedTuple):
    kind: Literal["parameter", "buffer", "batch", "constant"]
    name: str


@dataclass(eq=False, slots=True)
class Storage:
    """The memory that a value shares with its views."""

    source: Source | None = None
    weighted: bool = False
    """Whether its contents depend on a parameter."""
    mutated: bool = False
    gained_grad: bool = False
    """Whether something with a gradient was written into it."""


@dataclass(eq=False, slots=True)
class Value:
    index: int
    kind: Kind
    storage: Storage
    node: "Node | None" = field(default=None, repr=False)
    source: Source | None = None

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
    of_these_rows: bool
    """Whether the rows' contents steered Python or shapes, so that other rows need a graph of their own."""
    couples_rows: bool
    """Whether the loss calls `all_rows`, which leaves no node."""
    shares_statistics: bool
    """Whether a layer calls `sharing`, which leaves none either."""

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
        self, batch: Batch, rows: range, device: torch.device, wanted: Iterable[Value] | None = None
    ) -> dict[int, Tensor]:
        """The tensors of these sources, or of all, by index. Parameters are the layout's business."""
        indices = {value.index for value in (self.sources if wanted is None else wanted)}
        sources = [value for value in self.sources if value.index in indices]
        bound = {v.index: self.tensors[v].detach() for v in sources if v in self.tensors}
        if names := {v.source.name: v.index for v in sources if v.source and v.source.kind == "batch"}:
            for path, leaf in leaves(batch.take(rows, torch.device("cpu"), copy=False), "batch"):
                if path in names:
                    bound[names[path]] = leaf.detach().to(device, copy=True, non_blocking=copies_in_background(device))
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

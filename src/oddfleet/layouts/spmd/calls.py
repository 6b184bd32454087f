"""One call of an operator as the rules see it: its arguments by name, and its tensors by their place in it."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.capture.graph import Node, Value


@dataclass(eq=False)
class Traced:
    """One tensor, from when it is made until it is written to."""

    number: int
    value: Value
    origins: frozenset[str]
    """The kinds of source that it depends on, and "chance"."""
    pinned: bool
    owns_memory: bool = True
    parameter: str | None = None
    kept: bool = True
    """Until backward, as far as the estimate of memory goes."""

    @property
    def requires_grad(self) -> bool:
        return self.value.requires_grad

    @property
    def size_bytes(self) -> int:
        return self.value.nbytes


class Operand:
    """A tensor in one place of one call. In another place of that call it may be split differently."""

    def __init__(self, tensor: Traced) -> None:
        self.tensor, self.shape, self.dtype = tensor, tensor.value.shape, tensor.value.dtype
        self.ndim, self.numel = len(self.shape), math.prod(self.shape)

    def stand_in(self, shape: Iterable[int]) -> Tensor:
        return torch.empty(tuple(shape), dtype=self.dtype, device="meta")


class Blank(NamedTuple):
    """An argument of which only the dtype counts."""

    dtype: torch.dtype


@dataclass(eq=False)
class Call:
    node: Node
    op: Any
    name: str
    """Of an ATen operator. Any other has none."""
    args: tuple[Any, ...]
    """With the defaults filled in."""
    kwargs: dict[str, Any]
    inputs: list[Operand] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    writes: bool = False
    """To a pinned tensor."""
    overwrites: bool = False
    """Its first input, of which nothing reads an alias later."""
    unit: Hashable = None
    """The same for the calls that are recomputed together."""

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def label(self) -> str:
        return self.name or getattr(getattr(self.op, "__self__", self.op), "__name__", "")

    @property
    def random(self) -> bool:
        return self.node.random and 0 not in (self["train"], self["dropout"])

    @property
    def origins(self) -> frozenset[str]:
        return frozenset(["chance"] * self.random).union(*(x.tensor.origins for x in self.inputs))

    @property
    def slight(self) -> bool:
        """Masks, positions, shifted labels. Every rank has the batch, so it can compute these whole at little cost."""
        integers = not any(y.dtype.is_floating_point or y.dtype.is_complex for y in self.outputs)
        return self.origins.isdisjoint({"parameter", "chance", *["batch"] * (not integers)})

    @property
    def is_function(self) -> bool:
        """An autograd function or a hook, whose backward is the user's own."""
        return not torch_compat.is_operator(self.op)

    @property
    def is_hook(self) -> bool:
        return self.is_function and not hasattr(self.op, "__self__")

    @property
    def returns_one(self) -> bool:
        return bool(self.name) and [str(returned.type) for returned in torch_compat.schema(self.op).returns] == [
            "Tensor"
        ]

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the operator's schema, or None."""
        for place, argument in enumerate(torch_compat.schema(self.op).arguments if self.name else ()):
            if argument.name == name:
                return self.kwargs.get(name, argument.default_value) if argument.kwarg_only else self.args[place]
        return None


def mapped(tree: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Of arguments, which nest in lists, tuples and dicts."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(mapped(branch, kind, function) for branch in tree)
    return {key: mapped(branch, kind, function) for key, branch in tree.items()} if type(tree) is dict else tree

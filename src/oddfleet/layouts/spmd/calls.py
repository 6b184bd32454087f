"""One call of an operator as the rules see it: its arguments by name, and its tensors by their place in it."""

import functools
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.data.trees import leaves
from oddfleet.graph.ir import Graph, Node, Storage, Value, is_value
from oddfleet.layouts.spmd.problem import PARTIAL, WHOLE, TensorPlacement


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
        self.tensor = tensor
        self.shape = tensor.value.shape
        self.dtype = tensor.value.dtype
        self.ndim = len(self.shape)
        self.numel = math.prod(self.shape)

    def is_dummy(self, shape: Iterable[int]) -> Tensor:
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


# Reading a captured graph into calls that write to no tensor, as far as that is possible.
#
# A move between placements copies a tensor, so its aliases would miss what is then written to it. Most writes have no
# alias that is read later, and can work on a copy. The tensors of any other are pinned: whole on every rank, as traced.

_ATEN = torch.ops.aten
_LIKE_ANOTHER: dict[Any, tuple[Any, str]] = {
    _ATEN.expand_as.default: (_ATEN.expand.default, "shape"),
    _ATEN.reshape_as.default: (_ATEN.reshape.default, "shape"),
    _ATEN.view_as.default: (_ATEN.view.default, "shape"),
    _ATEN.type_as.default: (_ATEN.to.dtype, "dtype"),
    _ATEN.to.other: (_ATEN.to.dtype, "dtype"),
}


@dataclass(frozen=True)
class Calls:
    sources: list[Traced]
    calls: list[Call]
    results: list[tuple[Operand, TensorPlacement]]
    """The loss's tensors. Its mean and metrics stay partial sums, since a step's statistics are added up anyway."""
    offload: bool
    """Whether the inputs of what is recomputed wait on the CPU."""

    @functools.cached_property
    def weighty(self) -> list[Call]:
        """Those that a strategy speaks of. The others may differ between ranks, and between batches."""
        return [call for call in self.calls if not call.slight]

    @functools.cached_property
    def digests(self) -> tuple[str, str]:
        """Of the outline and of the sizes. Unlike a graph's key, they are the same in every process."""
        made = [y.tensor for call in self.weighty for y in call.outputs]
        names: dict[Traced, object] = {tensor: number for number, tensor in enumerate(made)}
        outline = [
            (
                (call.label, call.writes, call.random),
                [(names.get(x.tensor, x.tensor.parameter), x.tensor.requires_grad) for x in call.inputs],
                [y.tensor.pinned for y in call.outputs],
            )
            for call in self.weighty
        ]
        results = [(names.get(x.tensor), at.kind) for x, at in self.results]
        # A model may choose a dtype by the device, and a collective would read one rank's floats as another's integers.
        sizes = [tensor.value.shape for tensor in made], [_as_sent(tensor.value.dtype) for tensor in made]
        return f"{zlib.crc32(repr((outline, results)).encode()):x}", f"{zlib.crc32(repr(sizes).encode()):x}"


def _as_sent(dtype: torch.dtype) -> torch.dtype:
    """Autocast's choices may differ, since unlike devices widen 16-bit floats to send them."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def result_values(graph: Graph) -> list[tuple[str, Value]]:
    return [(path, leaf) for path, leaf in leaves(tuple(graph.result), "", is_value) if is_value(leaf)]


def read_graph(graph: Graph, blocks: Collection[str] = (), offload: bool = False) -> Calls:
    """`blocks` are the modules to recompute, beside those that the model checkpoints itself."""
    pinned = _pinned_storages(graph)
    numbers = itertools.count()
    calls = []
    current: dict[Value, Traced] = {}

    def made(value: Value, origins: frozenset[str], **facts: Any) -> Traced:
        current[value] = Traced(next(numbers), value, origins, value.storage in pinned, **facts)
        return current[value]

    sources = [
        made(
            value,
            frozenset([value.source.kind]),
            parameter=value.source.name if value.source.kind == "parameter" else None,
        )
        for value in graph.sources
        if value.source
    ]
    needless = _needless_copies(graph)
    for node in graph.nodes:
        if node in needless:
            current[node.outputs[0]] = current[node.inputs[0]]
            continue
        call = _call(node)

        def read(value: Value, call: Call = call) -> Operand:
            call.inputs.append(Operand(current[value]))
            return call.inputs[-1]

        call.args, call.kwargs = mapped((call.args, call.kwargs), Value, read)
        call.writes = any(value.storage in pinned for value in node.mutated)
        call.overwrites = bool(node.mutated) and not call.writes
        aliased = set() if call.overwrites else {value.storage for value in node.inputs}
        outputs = node.mutated if call.overwrites else node.outputs
        call.outputs = [Operand(made(y, call.origins, owns_memory=y.storage not in aliased)) for y in outputs]
        calls.append(call)

    means = ("[0]", "[2]")  # Where a Loss has its mean and its metrics.
    results = [(Operand(current[v]), PARTIAL if path.startswith(means) else WHOLE) for path, v in result_values(graph)]
    calls = _needed(calls, {x.tensor for x, _ in results})
    _find_units(calls, blocks)
    return Calls(sources, calls, results, offload)


def _find_units(calls: list[Call], blocks: Collection[str]) -> None:
    """The first unit's tensors count as kept, since backward holds those of one unit at a time."""
    made_in: dict[Traced, Hashable] = {}
    first = None
    for call in calls:
        if not any(x.tensor.pinned for x in (*call.inputs, *call.outputs)):
            paths = itertools.accumulate(call.node.module.split("."), "{}.{}".format) if blocks else ()
            call.unit = call.node.region
            if call.unit is None:
                call.unit = next((path for path in ("", *paths) if path in blocks), None)
        first = call.unit if first is None else first
        for x in call.inputs:
            x.tensor.kept |= made_in.get(x.tensor) != call.unit
        for y in call.outputs:
            made_in[y.tensor] = call.unit
            y.tensor.kept = call.unit in (None, first)


def _call(node: Node) -> Call:
    """An input that only lends its shape or dtype is left out, so that it needn't be moved."""
    op: Any = node.op
    args, kwargs = list(node.args), dict(node.kwargs)
    if not torch_compat.is_operator(op) or op.namespace != "aten":
        return Call(node, op, "", tuple(args), kwargs)
    if op in _LIKE_ANOTHER:
        op, fact = _LIKE_ANOTHER[op]
        args[1] = list(args[1].shape) if fact == "shape" else args[1].dtype
    name = torch_compat.schema(op).name.removeprefix("aten::")
    if name.startswith("new_"):
        args[0] = Blank(args[0].dtype)
    for argument in torch_compat.schema(op).arguments[len(args) :]:
        if not argument.kwarg_only:
            args.append(kwargs.pop(argument.name, argument.default_value))
    return Call(node, op, name, tuple(args), kwargs)


def _needless_copies(graph: Graph) -> set[Node]:
    """Whether `contiguous` is traced depends on sizes and devices. A lowered view copies by itself where it must."""
    views = (_ATEN.view.default, _ATEN.reshape.default)
    used_otherwise = {value for node in graph.nodes if node.op not in views for value in node.inputs}
    return {
        node
        for node in graph.nodes
        if node.op is _ATEN.contiguous.default
        and node.outputs[0] not in used_otherwise
        and not any(value.storage.mutated for value in (*node.inputs, *node.outputs))
    }


def _pinned_storages(graph: Graph) -> set[Storage]:
    last_read = {value: place for place, node in enumerate(graph.nodes) for value in node.inputs}
    last_read |= dict.fromkeys(graph.results, len(graph.nodes))
    aliases: dict[Storage, list[Value]] = defaultdict(list)
    pinned = set()
    for place, node in enumerate(graph.nodes):
        for value in node.mutated:
            plain = torch_compat.is_operator(node.op) and node.mutated == [node.args[0]] and not node.outputs
            unseen = value.requires_grad and not node.grad_enabled
            read_later = any(last_read.get(alias, 0) > place for alias in aliases[value.storage] if alias is not value)
            if value.storage.source or unseen or read_later or not plain:
                pinned.add(value.storage)
        for value in node.outputs:
            aliases[value.storage].append(value)
    return pinned


def _needed(calls: list[Call], wanted: set[Traced]) -> list[Call]:
    needed = []
    for call in reversed(calls):
        if call.writes or any(y.tensor in wanted for y in call.outputs):
            wanted |= {x.tensor for x in call.inputs}
            needed.append(call)
    return needed[::-1]

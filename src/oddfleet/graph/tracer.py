"""`Tracer`: records the operators that run while it is on, and answers each with symbols.

It sits below autograd, which is switched off, so it sees `linear` and not the products that it consists of.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.utils import checkpoint

from oddfleet import torch_compat
from oddfleet.config.errors import NoGraph
from oddfleet.data.trees import tensors_in
from oddfleet.graph.ir import GraphInput, Node, Storage, TensorMeta, Value, filled, moved
from oddfleet.graph.symbol import (
    DependsOnData,
    OutputMeta,
    Symbol,
    Unknown,
    compute,
    dense_kind,
    described,
    foresee,
    kind_of,
    on_device,
)
from oddfleet.torch_compat import BareDispatchMode

T = TypeVar("T")
aten = torch.ops.aten

# Their result's shape follows the contents of their other arguments, but not those of the first.
_PICKING = (aten.index, aten.masked_select, aten.repeat_interleave)
# Where their running statistics are, and the flag that has them updated. Their schemas don't say so.
_NORMS = {aten.batch_norm.default: (3, 4, 5), aten.instance_norm.default: (3, 4, 5)}
_DROPOUTS = {aten.scaled_dot_product_attention.default: (4, "dropout_p")}


class Tracer(BareDispatchMode):
    def __init__(
        self, sources: Mapping[int, GraphInput], trained: set[int], device: torch.device, first_row: int
    ) -> None:
        """`sources` are the parameters and buffers by their ids, and `trained` the ids of those with gradients."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.tensors: dict[Value, Tensor] = {}
        """Of each source."""
        self.read_samples = False
        self.modules = [""]
        self.autocast: torch.dtype | None = None
        self.reentrant: object = None
        self._sources = sources
        self._trained = trained
        self._device = device
        self._first_row = first_row
        self._values: dict[int, Value] = {}
        self._indices = itertools.count()
        self._regions: dict[object, int] = {}
        self._keys = torch_compat.dispatch_keys()

    def sample_symbol(self, path: str, tensor: Tensor) -> Symbol:
        return Symbol.of(self._source(GraphInput("batch", path), tensor, dense_kind(tensor, self._device, False)), self)

    def value_of(self, tensor: Tensor) -> Value:
        if isinstance(tensor, Symbol):
            return tensor.value if tensor.maker is self else self._constant(self._outside(tensor.real_tensor))
        value = self._values.get(id(tensor))
        if value is None:
            if source := self._sources.get(id(tensor)):
                value = self._source(source, tensor, dense_kind(tensor, self._device, id(tensor) in self._trained))
            else:
                value = self._constant(tensor)
            self._values[id(tensor)] = value
        if value.kind.requires_grad and not tensor.requires_grad:  # The loss has frozen it for a while.
            node = self._node(aten.detach.default, (value,), {})
            self._record(node, OutputMeta(value.kind._replace(requires_grad=False), 0, False), [])
            return node.outputs[0]
        return value

    def contents(self, value: Value) -> Tensor:
        return self._outside(lambda: self._compute([value])[value.index])

    def hook(self, value: Value, hook: Callable[[Tensor], Any]) -> None:
        node = self._node(_register_hook, (value, hook), {})
        node.mutated = [value]
        self.nodes.append(node)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.lift_fresh.default:  # A tensor made from Python's numbers, which every run may change anew.
            func = aten.clone.default
        reshapes, written, random = _traits(func)
        if reshapes:
            return self._reshape_in_place(func, args, kwargs or {})
        node = self._node(func, args, kwargs or {})
        places = _NORMS.get(func)
        changed = [args[place] for place in places[:2]] if places and args[places[2]] else []
        changed += [args[place] if place < len(args) else kwargs.get(name) for place, name in written]
        node.mutated = [self.value_of(tensor) for tensor in tensors_in(changed)]
        node.random = random and (func not in _DROPOUTS or _dropout_rate(func, args, kwargs or {}) > 0)
        try:
            answer = foresee(node, self._device, self._as_the_user)
        except DependsOnData:
            answer = self._outside(functools.partial(self._try_out, node))
        given = tensors_in([args, list(kwargs.values())] if kwargs else args)
        return self._record(node, answer, given)

    def function(self, apply: Callable[..., Any], args: Any, forward: Callable[[], Any]) -> Any:
        """An autograd function is one node, since its backward is its own. `forward` shows what it gives."""
        node = self._node(apply, args, {})
        first = len(self.nodes)
        with torch.no_grad():
            result = forward()
        inner = self.nodes[first:]
        storages = {value.storage: value for value in node.inputs}
        del self.nodes[first:]
        if any(v.storage.source and v.storage.weighted and v.storage not in storages for n in inner for v in n.inputs):
            raise RuntimeError("an autograd function uses a parameter that is not among its arguments")
        node.mutated = [storages[v.storage] for each in inner for v in each.mutated if v.storage in storages]
        node.random = any(each.random for each in inner)
        learns = node.grad_enabled and any(value.requires_grad for value in node.inputs)

        def output(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            value = self.value_of(item)
            kind = value.kind._replace(requires_grad=learns and (item.is_floating_point() or item.is_complex()))
            alias = node.inputs.index(storages[value.storage]) if value.storage in storages else None
            return OutputMeta(kind, alias, value in node.mutated)

        answer = tuple(map(output, result)) if isinstance(result, tuple) else output(result)
        return self._record(node, answer, tensors_in(args))

    def _record(self, node: Node, answer: Any, given: list[Tensor]) -> Any:
        weighted = any(value.storage.weighted for value in node.inputs)

        def symbol(item: Any) -> Any:
            if type(item) is not OutputMeta:
                return type(item)(map(symbol, item)) if isinstance(item, list | tuple) else item
            if item.alias is not None and item.same and (node.inputs[item.alias] in node.mutated or item is answer):
                return given[item.alias]
            storage = Storage(weighted=weighted) if item.alias is None else node.inputs[item.alias].storage
            node.outputs.append(Value(next(self._indices), item.kind, storage, node))
            return Symbol.of(node.outputs[-1], self)

        result = symbol(answer)
        for value in node.mutated:
            value.storage.mutated = True
            value.storage.weighted |= weighted
            if (
                node.op not in _NORMS
                and node.grad_enabled
                and (value.dtype.is_floating_point or value.dtype.is_complex)
            ):
                value.storage.gained_grad |= any(other.requires_grad for other in node.inputs)
        if node.outputs or node.mutated:
            self.nodes.append(node)
        return result

    def _node(self, op: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Node:
        inputs: list[Value] = []
        marks: list[object] = [op, torch.is_grad_enabled(), self.autocast, *kwargs]

        def read(item: Any) -> Any:
            if isinstance(item, Tensor) or type(item) is Value:
                value = self.value_of(item) if isinstance(item, Tensor) else item
                inputs.append(value)
                if value.storage.gained_grad and not value.kind.requires_grad:
                    value.kind = value.kind._replace(requires_grad=True)
                marks.append(value.kind)
                return value
            if type(item) is list or type(item) is tuple:
                marks.append((type(item), len(item)))
                return type(item)(map(read, item))
            marks.append(item if type(item) is int else (type(item), item if isinstance(item, Hashable) else id(item)))
            return item

        args, kwargs = tuple(map(read, args)), {name: read(item) for name, item in kwargs.items()}
        modes = torch.is_grad_enabled(), self.autocast, self.modules[-1], self._region()
        return Node(op, args, kwargs, inputs, [], [], False, *modes, tuple(marks))

    def _region(self) -> int | None:
        hooks = torch_compat.saved_tensors_hooks_in_force()
        marker = hooks[0] if hooks and "_checkpoint_hook" in hooks[0].__qualname__ else self.reentrant
        return None if marker is None else self._regions.setdefault(marker, len(self._regions))

    def _reshape_in_place(self, func: Any, args: Any, kwargs: Any) -> Symbol:
        symbol = args[0]
        packet = getattr(aten, func.overloadpacket.__name__.removesuffix("_"))
        overload = (
            torch_compat.overload_name(func) if torch_compat.overload_name(func) in packet.overloads() else "int"
        )  # As for transpose.
        view = self.__torch_dispatch__(getattr(packet, overload), (), args, kwargs)
        if not isinstance(symbol, Symbol):
            raise RuntimeError(f"{func} changes a tensor from outside the loss")
        symbol.value = view.value
        with torch_compat.without_dispatch():
            symbol.as_strided_(view.value.shape, view.value.kind.strides)
        return symbol

    def _try_out(self, node: Node) -> Any:
        """For an operator whose result can't be foreseen, from the real contents of what decides it."""
        blind = node.inputs[:1] if getattr(node.op, "overloadpacket", None) in _PICKING and node.inputs[1:] else []
        tensors = self._compute(node.inputs[len(blind) :])
        if not blind and any(value.storage.weighted for value in node.inputs):
            raise Unknown
        for value in blind:
            tensors[value.index] = torch.zeros((), dtype=value.dtype, device="cpu").expand(value.shape)
        trial = moved(node, torch.device("cpu"))
        result = node.op(*filled(trial.args, tensors), **{k: filled(v, tensors) for k, v in trial.kwargs.items()})
        answer = described(result, [tensors[value.index] for value in node.inputs])
        learns = node.grad_enabled and any(value.requires_grad for value in blind)
        answer = on_device(answer, node.inputs[0].kind.device, requires_grad=learns)
        node.key = (node.key, repr(answer))
        return answer

    def _compute(self, values: list[Value]) -> dict[int, Tensor]:
        def keep(drawn: Tensor) -> Value:
            self.read_samples |= drawn.numel() > 1
            return self._constant(drawn)

        return compute(self.nodes, values, self._read, keep, self._first_row)

    def _read(self, value: Value) -> Tensor:
        self.read_samples |= value.source is not None and value.source.kind == "batch"
        return self.tensors[value]

    def _constant(self, tensor: Tensor) -> Value:
        return self._source(GraphInput("constant", ""), tensor, kind_of(tensor)._replace(requires_grad=False))

    def _source(self, source: GraphInput, tensor: Tensor, kind: TensorMeta) -> Value:
        value = Value(next(self._indices), kind, Storage(source, weighted=source.kind == "parameter"), None, source)
        self.tensors[value] = tensor
        return value

    def _outside(self, function: Callable[[], T]) -> T:
        with self._as_the_user(), torch.no_grad():
            return function()

    @contextlib.contextmanager
    def _as_the_user(self) -> Iterator[None]:
        with (
            torch_compat.without_dispatch_modes(),
            torch_compat.with_dispatch_keys(self._keys),
            torch_compat.without_torch_function(),
        ):
            hooks = torch_compat.saved_tensors_hooks_in_force()
            # A gradient checkpoint must not take what is tried out here for its own.
            with torch.autograd.graph.saved_tensors_hooks(_same, _same) if hooks else contextlib.nullcontext():
                yield


@functools.cache
def _traits(op: Any) -> tuple[bool, list[tuple[int, str]], bool]:
    """Whether it changes a shape in place, the arguments that it writes to, and whether it draws."""
    arguments = enumerate(torch_compat.schema(op).arguments)
    written = [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]
    return torch.Tag.inplace_view in op.tags, written, torch.Tag.nondeterministic_seeded in op.tags


def _dropout_rate(op: Any, args: Any, kwargs: Any) -> Any:
    place, name = _DROPOUTS[op]
    return args[place] if place < len(args) else kwargs.get(name, 0)


def _register_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> None:
    if tensor.requires_grad:
        tensor.register_hook(hook)


def _same(tensor: Tensor) -> Tensor:
    return tensor.detach()


# Showing autograd functions to a tracer. A graph of their forwards' operators would have other gradients.
#
# `Function.apply` can't be replaced: users keep references to it, and since torch 2.14 it is all C++. But each call
# makes a context in Python and then looks up `forward`. So a new context puts a stand-in there, for that one call.


class _Probe(Function):
    """Its stand-in answers True."""

    @staticmethod
    def forward(_: Any) -> bool:
        return False


_is_seen: Callable[[], bool] = _Probe.apply


@contextlib.contextmanager
def showing_functions(tracer: Tracer) -> Iterator[None]:
    """The tracer must be on."""
    replaced = contextlib.ExitStack()

    def begin(context: Any) -> None:
        if tracer not in torch_compat.dispatch_modes():  # Another thread, or the tracer trying something out.
            return
        cls = torch_compat.function_class(context)
        grad_enabled = torch.is_grad_enabled()

        def stand_in(*args: Any) -> Any:
            replaced.close()
            with torch.set_grad_enabled(grad_enabled):
                return _forward(tracer, cls, context, args)

        replaced.enter_context(_replacing(cls, "forward", staticmethod(stand_in)))

    with _replacing(BackwardCFunction, "__init__", begin), replaced:
        if not _is_seen():
            raise NoGraph(
                f"No loss can be captured as a graph under torch {torch.__version__}, which hides its autograd "
                "functions from this version of oddfleet. Upgrade oddfleet, or use the layout data or sharded."
            )
        yield


def _forward(tracer: Tracer, cls: Any, context: Any, args: tuple[Any, ...]) -> Any:
    if cls is _Probe:
        return True
    inputs = args[1:] if args and args[0] is context else args  # One with `setup_context` isn't given the context.
    if cls is checkpoint.CheckpointFunction:
        result = _checkpointed(tracer, inputs[0], inputs[2:])
    elif cls.__module__ == checkpoint.__name__:
        return cls.forward(*args)
    else:  # An `apply` of the class's own has had its turn already.
        result = tracer.function(super(Function, cls).apply, inputs, lambda: cls.forward(*args))
    # Or autograd would tie the symbols to the real parameters among the inputs.
    context.mark_non_differentiable(*(x for x in _each(result) if isinstance(x, Tensor)))
    return result


def _checkpointed(tracer: Tracer, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    outer = tracer.reentrant
    tracer.reentrant = tracer.reentrant or object()
    try:
        result = function(*inputs)
    finally:
        tracer.reentrant = outer
    # New symbols, since `apply` would detach a result that is one of its inputs.
    symbols = tuple(Symbol.of(tracer.value_of(x), tracer) if isinstance(x, Tensor) else x for x in _each(result))
    return symbols if isinstance(result, tuple) else symbols[0]


def _each(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@contextlib.contextmanager
def _replacing(cls: type, name: str, value: Any) -> Iterator[None]:
    own = vars(cls).get(name)
    setattr(cls, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(cls, name)
        else:
            setattr(cls, name, own)

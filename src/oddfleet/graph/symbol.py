"""`Symbol`: the tensor without data that the user's code holds while it is captured."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.data.modes import derive_seed, private_generators
from oddfleet.graph.ir import Node, TensorMeta, Tensors, Value, filled, moved, needed, run_node
from oddfleet.torch_compat import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    tree_map_only,
)

NO_ADDRESS = "it hands a tensor's address to a kernel from outside torch, such as Triton's"


class Maker(Protocol):
    def contents(self, value: Value) -> Tensor:
        """The real tensor, on the CPU. It raises for one that depends on a parameter."""

    def hook(self, value: Value, hook: Callable[[Tensor], Any]) -> None: ...


class Symbol(Tensor):
    value: Value
    maker: Maker
    __torch_function__ = torch_compat.no_torch_function()

    @staticmethod
    def of(value: Value, maker: Maker) -> "Symbol":
        shape, strides, dtype, device, _ = value.kind
        symbol: Symbol = torch_compat.without_data(Symbol, shape, strides, dtype, device)
        symbol.value = value
        symbol.maker = maker
        return symbol

    def real_tensor(self) -> Tensor:
        return self.maker.contents(self.value).to(self.value.kind.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """After its capture. The model may have kept it, as a cached mask or table."""
        args, kwargs = tree_map_only(Symbol, Symbol.real_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def requires_grad(self) -> bool:
        return self.value.requires_grad

    @requires_grad.setter
    def requires_grad(self, _: bool) -> None:
        """A graph's gradients reach all parameters anyway, and the loss can't take others."""

    def requires_grad_(self, mode: bool = True) -> "Symbol":
        return self

    def retain_grad(self) -> None:
        return

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        self.maker.hook(self.value, hook)

    def data_ptr(self) -> int:
        raise RuntimeError(NO_ADDRESS)

    const_data_ptr = data_ptr

    def tolist(self) -> Any:
        return self.maker.contents(self.value).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        real = self.maker.contents(self.value)
        with torch_compat.without_dispatch_modes():
            return real.numpy(force=True)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={self.value.shape}, dtype={self.value.dtype})"


# What an operator gives for tensors of some kinds, without computing it.
#
# Torch's meta and fake tensors know that, but take up to milliseconds. A model repeats itself, so answers are kept.

_META = torch.device("meta")
_MOST_ANSWERS = 50_000


class OutputMeta(NamedTuple):
    kind: TensorMeta
    alias: int | None
    """The input whose memory it shares."""
    same: bool
    """Whether it is that very input."""


class DependsOnData(Exception):
    """The operator's result, or its shape, follows the contents of a tensor."""


_answers: dict[Any, Any] = {}


def kind_of(tensor: Tensor) -> TensorMeta:
    return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)


def dense_kind(tensor: Tensor, device: torch.device, requires_grad: bool) -> TensorMeta:
    """Of a tensor that may be a placeholder, or on its way to `device`."""
    return TensorMeta(tuple(tensor.shape), _dense_strides(tensor.shape), tensor.dtype, device, requires_grad)


def foresee(node: Node, device: torch.device, as_the_user: Callable[[], Any]) -> Any:
    """The node's result, with an `OutputMeta` for each tensor. `as_the_user` makes a context outside the capture."""
    answer = _answers.get(node.key, _answers)
    if answer is _answers:
        if len(_answers) > _MOST_ANSWERS:
            _answers.clear()
        with as_the_user():
            answer = _answers[node.key] = _answer(node, device)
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
    return OutputMeta(kind_of(result), aliases[0] if aliases else None, bool(same))


def _answer(node: Node, device: torch.device) -> Any:
    devices = {value.kind.device for value in node.inputs}
    devices |= {item for item in (*node.args, *node.kwargs.values()) if isinstance(item, torch.device)}
    if len(devices) == 1 and not node.autocast:
        # The meta device is several times quicker, but knows of neither devices nor autocast, and its errors are vague.
        with contextlib.suppress(Exception):
            return on_device(_tried(moved(node, _META), _META), *devices)
    autocast = torch.autocast(device.type, node.autocast, enabled=bool(node.autocast), cache_enabled=False)
    try:
        with _fake_mode(), autocast:
            return _tried(node, None)
    except (DataDependentOutputException, DynamicOutputShapeException):
        return DependsOnData


def _tried(node: Node, device: torch.device | None) -> Any:
    kinds = [value.kind for value in node.inputs]
    inputs = [torch.empty_strided(k.shape, k.strides, dtype=k.dtype, device=device or k.device) for k in kinds]
    for value, tensor in zip(node.inputs, inputs, strict=True):
        tensor.requires_grad_(value.kind.requires_grad and value not in node.mutated)
    blanks = _InOrder(inputs)
    with torch.set_grad_enabled(node.grad_enabled):
        result = node.op(*filled(node.args, blanks), **{key: filled(item, blanks) for key, item in node.kwargs.items()})
    return described(result, inputs)


def on_device(answer: Any, device: torch.device, **changes: Any) -> Any:
    if type(answer) is OutputMeta:
        return answer._replace(kind=answer.kind._replace(device=device, **changes))
    is_many = isinstance(answer, list | tuple)
    return type(answer)(on_device(item, device, **changes) for item in answer) if is_many else answer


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


# Computing values during a capture, when Python asks for them. Those that depend on a parameter can't be had.
#
# It happens on the CPU, so that all ranks get the same, and take the same branch.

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
    steps = needed(nodes, values)
    tensors = Tensors()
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
    node.args = tuple(node.inputs)
    node.kwargs = {}
    node.random = False
    node.key = (node.op, drawn.kind)

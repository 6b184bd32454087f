"""Following values through one eager call of the loss, in terms of the model's units.

A unit is a repeated block, or a module with parameters beside the blocks, such as an embedding. All other code of the
model and the loss is glue. A stage runs the glue and its own units, so what matters is who reads whose results.

Every tensor in the glue has origins: the parameters and the units' outputs that it was computed from. It is read when
it enters a unit, becomes a result of the loss, or leaves torch.
"""

import contextlib
import functools
import itertools
import re
import traceback
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodWrapperType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oddfleet import torch_compat
from oddfleet.config.errors import NoGraph
from oddfleet.data.loss import Objective
from oddfleet.data.modes import seed_generators, with_forwards
from oddfleet.data.trees import leaves, map_leaves, tensors_in
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.torch_compat import BatchNorm, tree_map_only

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def units_of(model: nn.Module) -> dict[str, nn.Module]:
    blocks = repeated_blocks(model)
    above = {name.rsplit(".", depth)[0] for name in blocks for depth in range(1, name.count(".") + 1)}

    def visit(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for key, child in module.named_children():
            name = f"{prefix}{key}"
            has_a_list = name not in blocks and any(isinstance(inner, nn.ModuleList) for inner in child.modules())
            if name in above or has_a_list or isinstance(child, _NEVER_CALLED):
                yield from visit(f"{name}.", child)
            elif next(child.parameters(), None) is not None or any(isinstance(x, BatchNorm) for x in child.modules()):
                yield name, child

    names = {unit: name for name, unit in reversed(list(visit("", model)))}  # One that stands in two places is one.
    return {name: unit for unit, name in reversed(names.items())}


def refusal(cause: str) -> NoGraph:
    return NoGraph(f"Stages without a graph can't run this loss: {cause}. The layouts data and sharded run any model.")


def reseeded(device: torch.device, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """After a unit the generators stand alike whether it has run or not, so the glue draws the same on all stages."""
    with torch_compat.without_torch_function(), torch_compat.without_dispatch_modes():
        seed = int(torch.randint(2**62, (), device="cpu"))
    result = forward(*args, **kwargs)
    seed_generators(seed, device)
    return result


class Read(NamedTuple):
    origin: str
    """A parameter's name, or a unit's call and a path in its result, as in `blocks.3#1[0]`."""
    level: int
    onwards: bool = False
    """Whether all later levels need it too, since they run the same glue, and can't be told what that got."""

    def is_by(self, levels: range) -> bool:
        return self.level < levels.stop and (self.onwards or self.level in levels)


Origins = frozenset[str]
INSIDE = "inside "
"""Before a call's name, the origin of all that it has computed and not returned."""
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_NO_VALUES = re.compile(
    r"size|n?dim(ension)?|numel|nelement|element_size|stride|storage_offset|get_device|result_type|is_(?!nonzero).*"
    r"|__(len|hash|get)__|register_hook|retain_grad|requires_grad_"
)
_LIKE_THE_FIRST = re.compile(r".*_like|new(_.*)?")
_LIKE_THE_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_IN_PLACE = re.compile(r".*[^_]_|__(set|setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor))__")
_TO_PYTHON = {"item", "tolist", "equal", "allclose", "is_nonzero", "__bool__", "__float__", "__int__", "__index__"}
_SHAPED_BY_VALUES = re.compile(r"nonzero|argwhere|masked_select|_?unique.*|bincount|repeat_interleave")
_DRAWS = re.compile(r".*(rand|dropout|bernoulli|multinomial|normal_?$|uniform|exponential|poisson|gumbel).*")


class Dataflow(TorchFunctionMode):
    """For one call of the loss. A subclass says what happens at a unit and at a read."""

    looks_inside = False
    """Whether it follows values within units too, which costs time on every operator."""

    def __init__(self, units: Mapping[str, nn.Module], names: Mapping[int, str], *, draws_on_cpu: bool) -> None:
        """`names` are the parameters', by their ids. With `draws_on_cpu`, unlike devices draw alike in the glue."""
        super().__init__()
        self.level = 0
        self.running: str | None = None
        """The call of a unit that is under way."""
        self._units = units
        self._names = names
        self._draws_on_cpu = draws_on_cpu
        self._learns = torch.is_grad_enabled()
        self._calls = Counter[str]()
        self._of_tensors = WeakIdKeyDictionary()
        self._of_storages = weakref.WeakKeyDictionary[Any, Origins]()  # What has been written into them.

    def unit(self, name: str, call: str, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        """What this call of the unit returns. `arguments` are its leaves, by their paths."""
        raise NotImplementedError

    def read(self, origins: Origins, *, onwards: bool = False) -> None:
        raise NotImplementedError

    def to_python(self, origins: Origins, place: str, run: Callable[[], Any]) -> Any:
        """The glue turns a tensor into numbers, perhaps to branch on them. Each such read has its own `place`."""
        self.read(origins)
        return run()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        forwards = {unit: functools.partial(self._block, name, unit.forward) for name, unit in self._units.items()}
        with with_forwards(forwards), self:
            yield

    def origins(self, items: Iterable[Any]) -> Origins:
        found: set[str] = set()
        with torch_compat.without_torch_function():
            for tensor in (item for item in items if isinstance(item, Tensor)):
                found.update(
                    [self._names[id(tensor)]] if id(tensor) in self._names else self._of_tensors.get(tensor, ())
                )
                if self._of_storages and tensor.layout == torch.strided:
                    found.update(self._of_storages.get(tensor.untyped_storage(), ()))
        return frozenset(found)

    def marked(self, call: str, result: Any, arguments: dict[str, Any], change: Callable[[str, Tensor], Tensor]) -> Any:
        """A unit's result, in which each new tensor is its own origin, after a `change`."""
        given = {id(leaf) for leaf in arguments.values()}

        def mark(origin: str, leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in given:
                leaf = change(origin, leaf)
                self._of_tensors[leaf] = frozenset([origin])
            return leaf

        return map_leaves(mark, result, call)

    def _block(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.running:  # One unit inside another.
            return forward(*args, **kwargs)
        if self._learns and torch_compat.in_autograd_function():
            raise refusal(f"{name} runs inside an autograd function. If that is a checkpoint, pass use_reentrant=False")
        self._calls[name] += 1
        call = f"{name}#{self._calls[name]}"

        def run() -> Any:
            self.running = call
            try:
                with (
                    torch_compat.with_torch_function(),
                    contextlib.nullcontext() if self.looks_inside else torch_compat.without_function_mode(self),
                ):
                    return forward(*args, **kwargs)
            finally:
                self.running = None

        with torch_compat.without_torch_function():
            return self.unit(name, call, run, dict(leaves((args, kwargs), "")))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if type(func) is MethodWrapperType:  # An attribute is got or set.
            is_view = getattr(func.__self__, "__name__", "") in _VIEWS
            name = name.replace("__get__", "view") if is_view else "__get__"
        if (self.running and not self.looks_inside) or _NO_VALUES.fullmatch(name):
            return func(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise refusal("it takes a gradient itself")
        used = [*args, *kwargs.values()]
        inputs = tensors_in(
            used[1:] if _LIKE_THE_FIRST.fullmatch(name) else used[:1] if name in _LIKE_THE_SECOND else used
        )
        origins = self.origins(inputs)
        run = functools.partial(func, *args, **kwargs)
        if self._draws_on_cpu and not self.running and _DRAWS.fullmatch(name):
            run = functools.partial(_drawn_on_cpu, func, args, kwargs)
        if not origins:
            return run()
        if self.running:
            self.read(origins)
            origins = frozenset([INSIDE + self.running])
        elif name in _TO_PYTHON:
            return self.to_python(origins, self._place(origins), run)
        elif shaping := self.origins(_shaping(name, inputs)):
            self.read(shaping, onwards=True)
        try:
            result = run()
        except (RuntimeError, IndexError, ValueError):
            self.read(origins, onwards=True)  # It may have objected to a placeholder's values.
            raise
        written = used[0] if _IN_PLACE.fullmatch(name) or kwargs.get("inplace") else kwargs.get("out")
        self._spread(origins, inputs, written, result)
        return result

    def _place(self, origins: Origins) -> str:
        """The same on all ranks, also if some read numbers that others don't, to log them."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        in_the_loss = itertools.takewhile(lambda frame: frame.f_code is not Objective.answer.__code__, frames)
        # All of the user's frames, with their columns, since one helper or one line may make several reads.
        calls = [
            (frame.f_code.co_name, next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)))
            for frame in in_the_loss
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("oddfleet", "torch")
        ]
        place = f"{zlib.crc32(repr(calls).encode()):x} of {zlib.crc32(repr(sorted(origins)).encode()):x}"
        self._calls[place] += 1
        return f"{place}#{self._calls[place]}"

    def _spread(self, origins: Origins, inputs: list[Tensor], written: Any, result: Any) -> None:
        with torch_compat.without_torch_function():
            for tensor in tensors_in(written):
                storage = tensor.untyped_storage()
                self._of_storages[storage] = self._of_storages.get(storage, frozenset()) | origins
        made = tensors_in(result)
        for tensor in made:
            if not any(tensor is each for each in inputs):
                self._of_tensors[tensor] = origins
        if not made and written is None:  # Such as an address for a kernel, or an array.
            self.read(origins, onwards=True)


def _shaping(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs whose values decide the shape of the result."""
    if name == "__getitem__":
        return [index for index in inputs[1:] if index.dtype == torch.bool]
    if name == "repeat_interleave":
        return inputs[1:]
    return inputs if _SHAPED_BY_VALUES.fullmatch(name) or (name == "where" and len(inputs) == 1) else []


def _drawn_on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in([*args, *kwargs.values()])
    device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
    moved_args, moved_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    result = func(*moved_args, **moved_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if tensors and result is moved_args[0]:
        return result if result is args[0] else args[0].copy_(result)
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)

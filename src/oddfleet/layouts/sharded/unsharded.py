"""The units that are gathered on this rank, and how they reach the model.

The model's parameters stay placeholders. A unit's whole tensors come out of one autograd node, which leads back to
them, and stand in their slots while one of the unit's modules runs. A unit is fetched when something needs it, and
dropped:

    keep=none      when another is fetched, unless its module is still running, and after its backward
    keep=forward   after its backward
    keep=all       when its shards change
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from oddfleet import torch_compat
from oddfleet.config.errors import Error
from oddfleet.config.options import Keep
from oddfleet.data.modes import uncompiled, with_forwards
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.state.guard import Absent, Keeper, absent, changed_in_a_pass
from oddfleet.state.materialize.initial import Kept, kept_tensors
from oddfleet.state.quantized import is_packed
from oddfleet.torch_compat import TorchDispatchMode

# Keeping autograd from holding on to gathered weights.
#
# Forward saves weights for backward, often as views, or as autocast's copies. In place of such a tensor, autograd gets
# a note of where it lies in which parameter, and backward fetches that again. No memory is ever taken from a tensor
# that someone holds, so a weight that escapes in some other way costs memory, and never a wrong result.


@dataclass(frozen=True)
class _Origin:
    name: str
    tensor: Tensor
    """Held, so that no other tensor gets its address."""
    is_dropped: bool
    is_cast: bool


class SavedWeights:
    def __init__(self, whole: Callable[[str], Tensor]) -> None:
        self._whole = whole
        self._origins: dict[int, _Origin] = {}

    def add(self, name: str, tensor: Tensor, *, is_dropped: bool, is_cast: bool = False) -> None:
        """A parameter's whole value. Unless it `is_dropped` before backward, autograd may hold it."""
        self._origins[tensor.untyped_storage().data_ptr()] = _Origin(name, tensor, is_dropped, is_cast)

    def forget(self, names: set[str]) -> None:
        self._origins = {address: origin for address, origin in self._origins.items() if origin.name not in names}

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, _unpack)

    def following_casts(self) -> TorchDispatchMode:
        return _Casts(self)

    def origin(self, tensor: Tensor) -> _Origin | None:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        return self._origins.get(tensor.untyped_storage().data_ptr()) if is_plain else None

    @uncompiled
    def _pack(self, tensor: Tensor) -> Any:
        if isinstance(tensor, Absent):
            tensor = tensor.present()
        origin = self.origin(tensor)
        if origin is None:
            return tensor.detach(), torch_compat.version(tensor)
        if not origin.is_dropped or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().detach
        name = origin.name
        cast = origin.tensor.dtype
        dtype = tensor.dtype
        view = tensor.storage_offset(), tensor.shape, tensor.stride()

        def fetch() -> Tensor:
            whole = self._whole(name).detach().to(cast)
            return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), *view)

        return fetch


@uncompiled
def _unpack(packed: Any) -> Tensor:
    tensor, version = (packed(), None) if callable(packed) else packed
    if version is not None and torch_compat.version(tensor) != version:  # Autograd leaves this check to the hooks.
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an inplace operation."
        )
    result: Tensor = tensor
    return result


class _Casts(TorchDispatchMode):
    def __init__(self, saved: SavedWeights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved = saved

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch_compat.to_copy().default and (origin := self._saved.origin(args[0])):
            source = args[0]
            whole = origin.tensor
            is_all = not origin.is_cast and (source.numel(), source.dtype) == (whole.numel(), whole.dtype)
            if is_all and (result.stride(), result.device) == (source.stride(), source.device):
                self._saved.add(origin.name, result, is_dropped=origin.is_dropped, is_cast=True)
        return result


# Units: the sets of parameters that are gathered as one, and the modules whose calls need them.

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_JOINED_BYTES = 1_000_000
_FEWEST_JOINED = 4  # So that transfers still overlap computing.


@dataclass(frozen=True, eq=False)
class Unit:
    name: str
    parameters: list[Kept]
    modules: list[nn.Module]
    is_rest: bool = False
    """Whether it is the small parameters from all over the model, which stay gathered for a whole pass."""

    @property
    def nbytes(self) -> int:
        return sum(kept.tensor.nbytes for kept in self.parameters)


def find_units(model: nn.Module, least: float | None) -> list[Unit]:
    """Each innermost module with `least` parameters. By default the repeated blocks, and large modules beside them."""
    left = {id(k.tensor): k for k in kept_tensors(model) if k.kind == "parameter" and k.tensor.numel()}
    blocks = set(repeated_blocks(model).values()) if least is None else set()
    if least is None:
        in_blocks = sum(parameter.numel() for block in blocks for parameter in block.parameters())
        least = _count(left.values()) // 8
        least = min(least, in_blocks // (2 * len(blocks))) if blocks else least
    units = []

    def take(name: str, parameters: list[Kept], modules: list[nn.Module], is_rest: bool = False) -> None:
        if parameters:
            units.append(Unit(name, [left.pop(id(kept.tensor)) for kept in parameters], modules, is_rest))

    def visit(name: str, module: nn.Module) -> None:
        for key, child in module.named_children() if module not in blocks else ():
            visit(f"{name}.{key}".lstrip("."), child)
        here = [left[id(parameter)] for parameter in module.parameters() if id(parameter) in left]
        own = [kept for kept in here if all(module in slot.path for slot in kept.slots)]
        if module is not model and not isinstance(module, _NEVER_CALLED) and (module in blocks or _count(own) >= least):
            take(name, own, [module])
        for kept in here:
            if kept not in own and kept.tensor.numel() >= least:  # A large tied weight.
                take(kept.name, [kept], _owners([kept]))

    visit("", model)
    take("the rest", list(left.values()), list(dict.fromkeys([model, *_owners(left.values())])), is_rest=True)
    return units


def frozen_apart(units: list[Unit], trained: Collection[str]) -> list[Unit]:
    """The same, with frozen parameters in units of their own."""
    halves = [
        Unit(unit.name, [k for k in unit.parameters if (k.name in trained) == wanted], unit.modules, unit.is_rest)
        for unit in units
        for wanted in (False, True)
    ]
    return [half for half in halves if half.parameters]


def small_ones_joined(units: list[Unit], trained: Collection[str]) -> list[Unit]:
    """For weights that all stay gathered: a transfer costs the host as much as a small unit's computing does."""
    most_bytes = min(_JOINED_BYTES, sum(unit.nbytes for unit in units) / _FEWEST_JOINED)
    if len(units) <= 2 * _FEWEST_JOINED:
        return units
    joined: list[Unit] = []
    latest: dict[bool, int] = {}  # Frozen ones stay apart.
    for unit in units:
        is_trained = unit.parameters[0].name in trained
        before = joined[latest[is_trained]] if is_trained in latest else None
        if before and not unit.is_rest and before.nbytes + unit.nbytes <= most_bytes:
            modules = list(dict.fromkeys([*before.modules, *unit.modules]))
            joined[latest[is_trained]] = Unit(before.name, [*before.parameters, *unit.parameters], modules)
        else:
            latest[is_trained] = len(joined)
            joined.append(unit)
    return joined


def _count(parameters: Collection[Kept]) -> int:
    return sum(kept.tensor.numel() for kept in parameters)


def _owners(parameters: Collection[Kept]) -> list[nn.Module]:
    return list(dict.fromkeys(slot.path[-1] for kept in parameters for slot in kept.slots))


class UnshardedParameters(Keeper):
    def __init__(self, units: Sequence[Unit], keep: Keep, expect: Callable[[int, list[str]], None]) -> None:
        """`expect` hears, in backward, which parameters of a unit are about to get their gradients."""
        self.values: dict[int, list[Tensor]] = {}
        self.saved = SavedWeights(self.whole)
        self._units = units
        self._keep = keep
        self._expect = expect
        self._parameters: dict[str, Any] = {kept.name: kept.tensor for unit in units for kept in unit.parameters}
        self._places = {kept.name: (u, i) for u, unit in enumerate(units) for i, kept in enumerate(unit.parameters)}
        self._needs: dict[nn.Module, dict[int, list[int]]] = {}
        """The units of each module, and the places in them of the parameters that lie within it."""
        for number, unit in enumerate(units):
            for module in unit.modules:
                self._needs.setdefault(module, {})[number] = [
                    place for place, kept in enumerate(unit.parameters) if any(module in s.path for s in kept.slots)
                ]
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._linked: dict[int, Sequence[Tensor]] = {}
        self._running = Counter[int]()
        self._fetch: Callable[[int], list[Tensor]] | None = None
        self._check: Callable[[int, list[Tensor]], None] | None = None

    @contextlib.contextmanager
    def during_a_pass(
        self, fetch: Callable[[int], list[Tensor]], check: Callable[[int, list[Tensor]], None] | None = None
    ) -> Iterator[None]:
        """`check` sees each unit before it is dropped. With one, weights are told from activations in any case."""
        self._fetch = fetch
        self._check = check
        hooks = self.saved.hooks() if self._keep != "all" or check else contextlib.nullcontext()
        for module in self._needs:  # The same objects from pass to pass, or torch.compile would compile again.
            if getattr(self._forwards.get(module), "__wrapped__", None) != module.forward:
                self._forwards[module] = self._forward_of(module)
        try:
            with absent(self._parameters, self), with_forwards(self._forwards), hooks:
                yield
            for unit in list(self.values):
                self._refuse_changes(unit)
        except BaseException:
            self.clear()
            raise
        finally:
            self._fetch = self._check = None
            self._linked.clear()
        if self._keep != "all":
            self.clear()

    def whole(self, name: str) -> Tensor:
        unit, index = self._places[name]
        return self._wholes(unit)[index]

    def relink(self, name: str) -> None:
        self._linked.pop(self._places[name][0], None)

    def after_backward(self, unit: int) -> None:
        if self._keep != "all" and unit in self.values and not self._running[unit]:
            self._refuse_changes(unit)
            self.drop(unit)

    def drop(self, unit: int) -> None:
        self.values.pop(unit, None)
        self._linked.pop(unit, None)
        self.saved.forget({kept.name for kept in self._units[unit].parameters})

    def clear(self) -> None:
        self.values.clear()
        self._linked.clear()
        self.saved.forget(set(self._parameters))

    @uncompiled
    def _wholes(self, unit: int) -> Sequence[Tensor]:
        if unit in self._linked:
            return self._linked[unit]
        if self._fetch is None:
            raise Error("Backward ran after its pass was over. Under the layout sharded, call it inside the loss.")
        parameters = self._units[unit].parameters
        # Gathering is none of the loss's work, and each of its many views would pass through the watch on that.
        with torch.inference_mode(False), torch.enable_grad(), torch_compat.without_torch_function():
            if unit not in self.values:
                for other in [u for u in self.values if self._is_passing(u) and not self._running[u]]:
                    self._refuse_changes(other)
                    self.drop(other)
                self.values[unit] = self._fetch(unit)
                for kept, value in zip(parameters, self.values[unit], strict=True):
                    self.saved.add(kept.name, value, is_dropped=self._is_passing(unit))
            names = [kept.name for kept in parameters]
            expect = functools.partial(self._expect, unit)
            wholes: Sequence[Tensor] = _Link.apply(self.values[unit], names, expect, *(k.tensor for k in parameters))  # type: ignore[no-untyped-call]
        for whole in wholes:
            torch_compat.pass_as_parameter(whole)
        self._linked[unit] = wholes
        return wholes

    def _is_passing(self, unit: int) -> bool:
        return self._keep == "none" and not self._units[unit].is_rest

    def _refuse_changes(self, unit: int) -> None:
        for kept, value in zip(self._units[unit].parameters, self.values[unit], strict=True):
            if torch_compat.version(value) and not isinstance(
                kept.owner, nn.RNNBase
            ):  # cuDNN moves those to one buffer.
                raise changed_in_a_pass(kept.name)
        if self._check:
            self._check(unit, self.values[unit])

    def _forward_of(self, module: nn.Module) -> Callable[..., Any]:
        """torch.compile breaks its graph here, and compiles the module's own forward apart."""

        forward = module.forward

        def gathered(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for unit, places in self._needs[module].items():
                    stack.enter_context(self._in_its_slots(unit, places))
                return forward(*args, **kwargs)

        return functools.wraps(forward)(torch.compiler.disable(gathered, recursive=False))

    @uncompiled
    def _fill_slots(self, unit: int, places: Sequence[int]) -> list[tuple[Any, Tensor]]:
        filled = []
        wholes = self._wholes(unit)
        for place in places:
            kept, whole = self._units[unit].parameters[place], wholes[place]
            for slot in () if is_packed(kept.tensor) else kept.slots:  # Its layer needs the weight's own attributes.
                if slot.table.get(slot.key) is kept.tensor:  # Not if it is there already, or another stands in.
                    slot.table[slot.key] = whole
                    filled.append((slot, kept.tensor))
        return filled

    @contextlib.contextmanager
    def _in_its_slots(self, unit: int, places: Sequence[int]) -> Iterator[None]:
        filled = self._fill_slots(unit, places)
        self._running[unit] += 1
        try:
            yield
        finally:
            self._running[unit] -= 1
            for slot, parameter in filled:
                slot.table[slot.key] = parameter
                if isinstance(slot.path[-1], nn.RNNBase):  # Which keeps a list of its weights.
                    setattr(slot.path[-1], slot.key, parameter)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: list[Tensor], names: list[str], expect: Callable[[list[str]], None], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.names = names
        ctx.expect = expect
        wholes = tuple(value.detach() for value in values)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(w for w, needs in zip(wholes, ctx.needs_input_grad[3:], strict=True) if not needs)
        )
        return wholes

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.expect([name for name, gradient in zip(ctx.names, gradients, strict=True) if gradient is not None])
        return None, None, None, *gradients

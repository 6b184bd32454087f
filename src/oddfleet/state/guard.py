"""Catching the use of a tensor whose values are elsewhere, where it would give nonsense.

`absent` gives each such tensor a subclass of its own class. What asks only for its shape or its dtype goes through. Any
other function of torch asks a `Keeper` for the values, which it fetches or refuses. A layout does that during a
microbatch, and the trainer between its calls.
"""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import get_gradient_edge

from oddfleet import torch_compat
from oddfleet.config.errors import Error
from oddfleet.data.modes import uncompiled
from oddfleet.state.quantized import is_packed
from oddfleet.state.shard import placeholder
from oddfleet.torch_compat import tree_map_only

_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_HARMLESS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
    *("get_device", "untyped_storage", "register_hook", "register_post_accumulate_grad_hook", "__len__", "__hash__"),
}


class Keeper(Protocol):
    """A layout's way with its absent parameters."""

    def whole(self, name: str) -> Tensor: ...

    def relink(self, name: str) -> None:
        """The parameter has been frozen or thawed."""
        return

    def before_assignment(self, name: str) -> None:
        """Its `data` is about to be replaced."""
        raise changed_in_a_pass(name)


class Absent:
    absent_from: tuple[Keeper, str]

    def present(self) -> Any:
        if not isinstance(self, Absent):  # Asking for another tensor has brought all back.
            return self
        keeper, name = self.absent_from
        return keeper.whole(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.present(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.present().__reduce_ex__(protocol)


@contextlib.contextmanager
def absent(tensors: Mapping[str, Tensor], keeper: Keeper) -> Iterator[None]:
    classes = [type(tensor) for tensor in tensors.values()]
    try:
        for (name, tensor), cls in zip(tensors.items(), classes, strict=True):
            _make_absent(tensor, cls, keeper, name)
        yield
    finally:
        for tensor, cls in zip(tensors.values(), classes, strict=True):
            tensor.__class__ = cls
            vars(tensor).pop("absent_from", None)


@contextlib.contextmanager
def gradients_absent(parameters: Mapping[str, Tensor], keeper: Keeper, if_replaced: str = "") -> Iterator[None]:
    """Give those that are trained a placeholder for a gradient. With `if_replaced`, clearing one is that error."""
    trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    own = [parameter.grad for parameter in trained.values()]
    nothing = functools.cache(functools.partial(placeholder, ()))
    shown = {name: nothing(p.dtype, p.device).expand(p.shape) for name, p in trained.items()}
    for name, parameter in trained.items():
        parameter.grad = shown[name]
        _make_absent(shown[name], Tensor, keeper, name)
    try:
        yield
    finally:
        is_replaced = False
        for (name, parameter), gradient in zip(trained.items(), own, strict=True):
            is_replaced |= parameter.grad is not shown[name]
            if parameter.grad is shown[name]:
                parameter.grad = gradient
    if is_replaced and if_replaced:
        raise Error(if_replaced)


def aliases_of(storages: Collection[UntypedStorage]) -> list[Tensor]:
    """The plain tensors of this process that lie in these storages. It takes a walk through all objects."""
    if not storages:
        return []
    gc.collect()
    found = []
    for tensor in (each for each in gc.get_objects() if type(each) is Tensor):
        with contextlib.suppress(RuntimeError):  # Not every tensor has a storage.
            if tensor.untyped_storage() in storages:
                found.append(tensor)
    return found


class _Stale(Keeper):
    def whole(self, name: str) -> Tensor:
        raise Error(
            f"This tensor shared the memory of {name}, as one from .data or state_dict() does. That weight has since "
            "been split over the ranks and trained, so the tensor is out of date. For a snapshot, take a clone. For "
            "the present values, use trainer.state_dict() or trainer.gathered(). Or pass layout='data'."
        )


def refuse_stale_aliases(names: Mapping[UntypedStorage, str]) -> None:
    """Of the memory that these weights have left. In one process such a tensor would follow its weight."""
    for tensor in aliases_of(names):
        _make_absent(tensor, Tensor, _Stale(), names[tensor.untyped_storage()])


def require_present(module: nn.Module, *_: object) -> None:
    """A hook for `load_state_dict`, which would bury the error under its own."""
    for parameter in module.parameters():
        if isinstance(parameter, Absent):
            parameter.present()


def changed_in_a_pass(name: str) -> Error:
    return Error(
        f"The model or the loss changes {name} in place. Under this layout it has only a passing copy of it, so the "
        "change would be lost. Compute the new value without storing it, or use the layout data."
    )


def _make_absent(tensor: Tensor, cls: type, keeper: Keeper, name: str) -> None:
    vars(tensor)["absent_from"] = keeper, name
    tensor.__class__ = _absent_class(cls)


@functools.cache
def _absent_class(cls: type) -> Any:
    return type(cls.__name__, (Absent, cls), {"__torch_function__": classmethod(uncompiled(_intercept))})


def _is_an_alias(action: str, args: Any) -> bool:
    """bitsandbytes keeps such a view of a packed weight for backward, which would else hold all gathered values."""
    return action == "view" and args[1:] == (-1, 1) and is_packed(args[0]) and args[0].shape[1:] == (1,)


def _intercept(
    _cls: type, function: Callable[..., Any], _types: object, args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    action = getattr(function, "__name__", "")
    kwargs = kwargs or {}
    attribute = getattr(getattr(function, "__self__", None), "__name__", "")
    if function in (torch.autograd.grad, torch.autograd.backward):
        with torch_compat.without_subclasses():
            args, kwargs = tree_map_only(Absent, get_gradient_edge, (args, kwargs))
        return function(*args, **kwargs)
    if _is_an_alias(action, args):
        return args[0]
    if (action, attribute) == ("__set__", "data"):
        args[0].absent_from[0].before_assignment(args[0].absent_from[1])
    elif action == "requires_grad_" or (action, attribute) == ("__set__", "requires_grad"):
        args[0].absent_from[0].relink(args[0].absent_from[1])
    elif action not in _HARMLESS and (action not in ("__get__", "__set__") or attribute in _VALUES):
        args, kwargs = tree_map_only(Absent, Absent.present, (args, kwargs))
    with torch_compat.without_subclasses():
        return function(*args, **kwargs)

"""Catching the use of a parameter whose values are on other ranks, where it would give nonsense.

Between the trainer's calls, `Guard` refuses any use of a split model. During a microbatch, `absent` gives each such
parameter a subclass of its own class. What asks only for its shape, its dtype or its gradient goes through. Any other
function of torch asks the layout for the values, which it fetches or refuses.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.rows.modes import uncompiled
from oddfleet.spec.errors import Error
from oddfleet.torch_compat import tree_map_only

_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_HARMLESS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
    *("get_device", "untyped_storage", "register_hook", "register_post_accumulate_grad_hook", "__len__", "__hash__"),
}


class Guard:
    """Calling these modules, or their `state_dict` or `load_state_dict`, raises unless the trainer does it."""

    def __init__(self, group: Group, modules: Sequence[nn.Module]) -> None:
        """The first module is the model. Only its check runs under torch.compile, which would compile each step."""
        self._check = _Check(group)
        self._hooks = [modules[0].register_forward_pre_hook(uncompiled(self._check.__call__))]
        self._hooks += [module.register_forward_pre_hook(self._check) for module in modules[1:]]
        self._hooks += [register(self._check) for module in modules for register in _state_hooks(module)]

    def abandon(self) -> None:
        """The trainer is closed, and the weights stay split."""
        self._check.closed = True

    def lift(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _state_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [module.register_state_dict_pre_hook, functools.partial(torch_compat.on_load_state_dict, module)]


class _Check:
    def __init__(self, group: Group) -> None:
        self._group, self.closed = weakref.ref(group), False

    def __call__(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self.closed or (group := self._group()) is None:
            raise Error(
                "This model's weights were split over several ranks, and their trainer is closed. Take them before "
                "that, with trainer.state_dict() or trainer.export(), or build the model anew and load a checkpoint."
            )
        if not group.in_call:
            raise Error(
                "This model's weights are split over several ranks, so it can't be used directly. On every rank, "
                "call trainer.predict(batch) for its output, or trainer.state_dict() or trainer.load_state_dict(). "
                "Or pass layout='data', which keeps the model whole on every rank."
            )


class Keeper(Protocol):
    """A layout's way with its absent parameters."""

    def whole(self, name: str) -> Tensor: ...

    def relink(self, name: str) -> None:
        """The parameter has been frozen or thawed."""
        return


class Absent:
    absent_from: tuple[Keeper, str]

    def present(self) -> Tensor:
        keeper, name = self.absent_from
        return keeper.whole(name)


@contextlib.contextmanager
def absent(parameters: Mapping[str, nn.Parameter], keeper: Keeper) -> Iterator[None]:
    classes = {name: type(parameter) for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            vars(parameter)["absent_from"] = keeper, name
            parameter.__class__ = _absent_class(classes[name])
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.__class__ = classes[name]
            vars(parameter).pop("absent_from", None)


def changed_in_a_pass(name: str) -> Error:
    return Error(
        f"The model or the loss changes {name} in place. Under this layout it has only a passing copy of it, so the "
        "change would be lost. Compute the new value without storing it, or use the layout data."
    )


@functools.cache
def _absent_class(cls: type) -> Any:
    return type(cls.__name__, (Absent, cls), {"__torch_function__": classmethod(uncompiled(_intercept))})


def _intercept(
    _cls: type, function: Callable[..., Any], _types: object, args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    action, kwargs = getattr(function, "__name__", ""), kwargs or {}
    attribute = getattr(getattr(function, "__self__", None), "__name__", "")
    if function in (torch.autograd.grad, torch.autograd.backward):
        with torch_compat.without_subclasses():
            args, kwargs = tree_map_only(Absent, get_gradient_edge, (args, kwargs))
        return function(*args, **kwargs)
    if (action, attribute) == ("__set__", "data"):
        raise changed_in_a_pass(args[0].absent_from[1])
    if action == "requires_grad_" or (action, attribute) == ("__set__", "requires_grad"):
        args[0].absent_from[0].relink(args[0].absent_from[1])
    elif action not in _HARMLESS and (action not in ("__get__", "__set__") or attribute in _VALUES):
        args, kwargs = tree_map_only(Absent, Absent.present, (args, kwargs))
    with torch_compat.without_subclasses():
        return function(*args, **kwargs)

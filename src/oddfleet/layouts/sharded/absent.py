"""Catching any use of a hollow parameter, wherever it is, so that its values can be fetched first.

For the time of a pass the parameter has a subclass of its own class. What asks only for its shape, its dtype or its
gradient goes through. Any other function of torch gets the whole tensor in its place.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only

from oddfleet.rows.modes import uncompiled
from oddfleet.spec.errors import Error

_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_HARMLESS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
    *("get_device", "untyped_storage", "register_hook", "register_post_accumulate_grad_hook", "__len__", "__hash__"),
}


class Keeper(Protocol):
    def whole(self, name: str) -> Tensor: ...

    def relink(self, name: str) -> None:
        """The parameter has been frozen or thawed."""


class Absent:
    _absent: tuple[Keeper, str]

    def present(self) -> Tensor:
        keeper, name = self._absent
        return keeper.whole(name)

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        action, kwargs = getattr(function, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if function in (torch.autograd.grad, torch.autograd.backward):
            with torch._C.DisableTorchFunctionSubclass():
                args, kwargs = tree_map_only(Absent, get_gradient_edge, (args, kwargs))
            return function(*args, **kwargs)
        if (action, attribute) == ("__set__", "data"):
            raise changed_in_a_pass(args[0]._absent[1])
        if action == "requires_grad_" or (action, attribute) == ("__set__", "requires_grad"):
            args[0]._absent[0].relink(args[0]._absent[1])
        elif action not in _HARMLESS and (action not in ("__get__", "__set__") or attribute in _VALUES):
            args, kwargs = tree_map_only(Absent, Absent.present, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


@contextlib.contextmanager
def absent(parameters: Mapping[str, nn.Parameter], keeper: Keeper) -> Iterator[None]:
    classes = {name: type(parameter) for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            vars(parameter)["_absent"], parameter.__class__ = (keeper, name), _absent_class(classes[name])
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.__class__ = classes[name]
            vars(parameter).pop("_absent", None)


def changed_in_a_pass(name: str) -> Error:
    return Error(
        f"The model or the loss changes {name} in place. Under the layout sharded it has only a passing copy of it, so "
        "the change would be lost. Compute the new value without storing it, or use the layout data."
    )


@functools.cache
def _absent_class(cls: type) -> Any:
    return type(cls.__name__, (Absent, cls), {})

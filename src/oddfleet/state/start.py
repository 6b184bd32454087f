"""Taking a model into a trainer's care: refuse what can't be trained, and make all ranks start alike."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from oddfleet import torch_compat
from oddfleet.comm.collectives import require_same, send
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum, dtype_name
from oddfleet.config.errors import Error
from oddfleet.data.modes import uncompiled
from oddfleet.torch_compat import tree_map_only

_QUANTISED = ("Params4bit", "Int8Params")
_owners = WeakIdKeyDictionary()  # A parameter's claim, while one lives.


class Claim:
    """One trainer's hold on its parameters, which ends with `release` or with the trainer."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        if self._taken():
            gc.collect()  # The other trainer may be garbage.
        if name := self._taken():
            raise Error(f"The parameter {name} belongs to another trainer. Call that trainer's close() first.")
        for parameter in self._parameters.values():
            _owners[parameter] = weakref.ref(self)

    def release(self) -> None:
        while self._parameters:
            _owners.pop(self._parameters.popitem()[1], None)

    def _taken(self) -> str | None:
        return next((name for name, p in self._parameters.items() if p in _owners and _owners[p]() is not None), None)


def check_model(model: object, ranks: int) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise Error(f"{name} is lazy and has no shape yet. Call the model once before you make the optimizer.")
        wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or tensor.is_quantized or type(tensor).__name__ in _QUANTISED or hasattr(tensor, "quant_state"):
            raise Error(
                f"{name} is a {type(tensor).__name__} of {dtype_name(tensor.dtype)}, and oddfleet handles plain "
                "tensors only. Load the model without quantising or sharding it, in bfloat16 if memory is short."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise Error(f"The model is wrapped in {type(module).__name__}. Pass the plain model, its .module.")
        embeds = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if ranks > 1 and embeds and (module.max_norm is not None or module.scale_grad_by_freq):
            raise Error(
                f"The embedding {name} has max_norm or scale_grad_by_freq, which depend on all rows of a batch, so "
                "ranks would not get one process's result. Switch that off, or train on one rank."
            )


def start_alike(group: Group, model: nn.Module, optimizers: Sequence[Optimizer], unfilled: Collection[str]) -> None:
    """Check that all ranks built the same model and optimizers, and give them the main rank's values."""
    if group.size == 1:
        return
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    tensors: dict[str, Tensor] = dict([*model.named_parameters(), *model.named_buffers()])
    kinds = {name or "the model": f"a {type(module).__name__}" for name, module in model.named_modules()}
    require_same(group, "their models", _described(tensors) | kinds, "Build the same model on every rank.")

    settings: dict[str, str] = {}
    state: dict[str, Tensor] = {}
    for index, optimizer in enumerate(optimizers):
        settings[f"optimizer {index}"] = type(optimizer).__name__
        for number, options in enumerate(optimizer.param_groups):
            for parameter in options["params"]:
                name = names[id(parameter)]
                settings[f"{name} in optimizer {index}"] = f"in group {number}"
                found = optimizer.state.get(parameter, {})
                state |= {
                    f"{key} {index} of {name}": value for key, value in found.items() if isinstance(value, Tensor)
                }
            settings |= {
                f"{key} of group {number} of optimizer {index}": repr(value)
                for key, value in options.items()
                if isinstance(value, float | tuple)  # Flags such as `fused` may follow the device.
            }
    require_same(group, "their optimizers", settings | _described(state), "Build the same optimizer on every rank.")

    dense = [t for name, t in (tensors | state).items() if t.layout == torch.strided and name not in unfilled]
    send_what_differs(group, dense, 0)


def send_what_differs(group: Group, tensors: Sequence[Tensor], source: int) -> None:
    """Give all ranks' tensors the values of the source's."""
    checksums = group.exchange("checksums of the weights", [checksum(tensor) for tensor in tensors])
    for index, tensor in enumerate(tensors):
        stale = [rank for rank, sums in enumerate(checksums) if sums[index] != checksums[source][index]]
        send(group, tensor if group.rank == source or group.rank in stale else None, source, stale)


def _described(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {name: f"{dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)}" for name, tensor in tensors.items()}


# Catching the use of a parameter whose values are on other ranks, where it would give nonsense.
#
# Between the trainer's calls, `Guard` refuses any use of a split model. During a microbatch, `absent` gives each such
# parameter a subclass of its own class. What asks only for its shape, its dtype or its gradient goes through. Any other
# function of torch asks the layout for the values, which it fetches or refuses.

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
        self._group = weakref.ref(group)
        self.closed = False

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
    action = getattr(function, "__name__", "")
    kwargs = kwargs or {}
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

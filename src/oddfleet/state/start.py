"""Taking a model into a trainer's care: refuse what can't be trained, and make all ranks start alike."""

import gc
import weakref
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from oddfleet.comm.collectives import require_same, send
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum, dtype_name
from oddfleet.config.errors import Error
from oddfleet.state import quantized
from oddfleet.state.optimizer import parameters_of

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
        return next((name for name, p in self._parameters.items() if is_claimed(p)), None)


def is_claimed(tensor: Tensor) -> bool:
    """Whether it is a parameter of some trainer."""
    return tensor in _owners and _owners[tensor]() is not None


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    for module in model.modules():
        quantized.check_config(f"The {type(module).__name__}", vars(module).get("config"))
    supported = {id(layer.weight) for layer in quantized.layers(model).values()}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise Error(f"{name} is lazy and has no shape yet. Call the model once before you make the optimizer.")
        wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or tensor.is_quantized or (quantized.is_packed(tensor) and id(tensor) not in supported):
            raise Error(
                f"{name} is a {type(tensor).__name__} of {dtype_name(tensor.dtype)}. oddfleet handles plain tensors, "
                f"and linear layers in {quantized.FORMATS}. Load the model in one of those, and don't shard it."
            )
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise Error(f"The model is wrapped in {type(module).__name__}. Pass the plain model, its .module.")


def start_alike(group: Group, model: nn.Module, optimizers: Sequence[Optimizer], unfilled: Collection[str]) -> None:
    """Check that all ranks built the same model and optimizers, and give them the main rank's values."""
    if group.size == 1:
        return
    parameters = parameters_of(model, optimizers)
    names = {id(parameter): name for name, parameter in parameters.items()}
    tensors: dict[str, Tensor] = parameters | dict(model.named_buffers())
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

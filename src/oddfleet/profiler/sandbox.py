"""Running the user's loss on one rank alone, so that it leaves no trace, under any layout.

Whatever the loss writes to is put back, and noted.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.comm.raw import as_bytes
from oddfleet.data.fingerprint import project
from oddfleet.data.modes import drew_outside_torch, generator_states, restore_generators
from oddfleet.data.splitting import Attributes, SideEffects
from oddfleet.data.trees import tensors_in
from oddfleet.torch_compat import BareDispatchMode

_DRAWS_ALIKE = 1000  # After so many, a loop that draws until it is content gets other numbers.


class Sandbox(BareDispatchMode):
    """For one call of the loss, and its backward."""

    def __init__(self, model: nn.Module, loss: object, device: torch.device, room_bytes: float, *, still: bool) -> None:
        """With `still`, all elements of a random tensor are alike, so a sample gets the same in any part of a batch."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.made_bytes = 0
        self.draws = False
        self.has_loose_noise = False
        """Whether it drew numbers that can't be held still, as numpy's."""
        self.seeds = False
        """Whether it has a generator of its own, or seeds torch's. Ranks would then draw the same numbers."""
        self.has_half = False
        """Whether anything was computed in 16 bits, perhaps under an autocast of the user's own."""
        self.takes_gradients = False
        self.has_graph = True
        """False once what backward needs has outgrown `room_bytes`."""
        self.gradients: dict[int, tuple[float, float]] = {}
        """By the id of each tensor that got one: a projection of its gradient, and its norm."""
        self._model = model
        self._device = device
        self._room_bytes = room_bytes
        self._still = still
        self._parameters = {id(parameter): parameter for parameter in model.parameters()}
        self._holders: dict[int, object] = {id(module): module for module in model.modules()}
        self._snapshots: list[Attributes] = []
        function = loss.func if isinstance(loss, functools.partial) else loss
        self._loss = getattr(function, "__self__", function)
        self._fresh = weakref.WeakSet[Any]()
        self._kept = weakref.WeakSet[Any]()
        self._overwritten: dict[Any, tuple[Tensor, Tensor]] = {}
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        self._trained: dict[int, Tensor] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._attributes: dict[tuple[int, str], Any] = {}
        self._draws = 0
        self._has_run_backward = False
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self, generators: dict[str, Any]) -> Iterator[None]:
        """It draws from generators in that state. What it has changed can be read until this ends."""
        with self._undo as undo:
            undo.callback(restore_generators, generator_states(self._device), self._device)
            restore_generators(generators, self._device)
            undo.enter_context(warnings.catch_warnings(action="ignore"))  # They would be about too few samples.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.callback(self._put_back)
            undo.callback(torch.clear_autocast_cache)  # Under the user's own autocast, it would outlive the weights.
            torch.clear_autocast_cache()
            self._hold(list(self._holders.values()))
            if type(self._loss).__module__ not in ("builtins", "functools", "oddfleet.data.loss"):
                self._meet(self._loss)
            for parameter in self._parameters.values():
                self._set_gradient_aside(parameter)
            self._states = generators
            self._seed = torch.initial_seed()
            with (
                nn.modules.module.register_module_forward_pre_hook(lambda module, _: self._meet(module)),
                torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor),
                self,
            ):
                yield

    def end_forward(self) -> None:
        self.takes_gradients = self._has_run_backward
        self.has_loose_noise |= drew_outside_torch(self._states)
        self.draws |= self.has_loose_noise
        self.seeds |= self.draws and torch.initial_seed() != self._seed

    def effects(self) -> SideEffects:
        """Without the counters, which take two calls to tell from a cache's size."""
        buffers = {buffer.untyped_storage() for buffer in self._model.buffers() if not buffer.is_sparse}
        by_storage = {values.untyped_storage(): tensor for tensor, values in self._values.values()}
        written = {
            id(by_storage.get(storage, tensor)): by_storage.get(storage, tensor)
            for (storage, _), (tensor, old) in self._overwritten.items()
            if storage not in buffers and (storage in by_storage or not torch.equal(as_bytes(tensor), as_bytes(old)))
        }
        written |= {key: x for key, (x, values) in self._values.items() if x.data_ptr() != values.data_ptr()}
        generators = [generator for generator, _ in self._generators.values()]
        holders = [holder for snapshot in self._snapshots for holder in snapshot.changed_holders()]
        return SideEffects(list(written.values()), list(self._trained.values()), generators, holders)

    def changed_attributes(self) -> dict[tuple[int, str], Any]:
        """The numbers and tensors that have been replaced, by their holder's id and their name."""
        return {
            (key, name): value
            for key, holder in self._holders.items()
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, int | float | Tensor) and not isinstance(value, bool)
            if (key, name) in self._attributes and self._attributes[key, name] is not value
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = dict(zip(_arguments(func), args, strict=False)) | kwargs
        inputs = [tensor for tensor in tensors_in(list(call.values())) if _has_storage(tensor)]
        self._has_run_backward |= torch_compat.in_backward()
        if func is torch.ops.aten.lift_fresh.default:
            self._fresh.add(inputs[0].untyped_storage())
        for tensor in inputs:
            if tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled() and self._is_outside(tensor):
                self._trained[id(tensor)] = tensor
                self._set_gradient_aside(tensor)
        statistics = ["running_mean", "running_var"] * bool(call.get("training"))  # Schemas don't say so.
        for tensor in tensors_in([call.get(name) for name in [*_written(func), *statistics]]):
            if _has_storage(tensor) and tensor.untyped_storage() not in self._fresh:
                view = tensor.storage_offset(), tensor.shape, tensor.stride()
                if (tensor.untyped_storage(), view) not in self._overwritten:
                    self._overwritten[tensor.untyped_storage(), view] = tensor.detach(), tensor.clone()

        rate = next((name for name in ("dropout_p", "dropout") if name in _arguments(func)), None)
        if torch.Tag.nondeterministic_seeded in func.tags and (rate is None or call.get(rate)):
            result = self._draw(func, args, kwargs, call, rate)
        else:
            result = func(*args, **kwargs)
        given = {tensor.untyped_storage() for tensor in inputs}
        for tensor in tensors_in(result):
            if _has_storage(tensor) and tensor.untyped_storage() not in given:
                self._fresh.add(tensor.untyped_storage())
                self.made_bytes += tensor.nbytes
                self.has_half |= tensor.dtype in (torch.float16, torch.bfloat16)
        return result

    def _draw(self, func: Any, args: Any, kwargs: Any, call: dict[str, Any], rate: str | None) -> Any:
        self.draws = True
        generator = call.get("generator")
        if generator is not None:
            self.seeds = True
            key = torch_compat.generator_id(generator)
            self._generators.setdefault(key, (generator, generator.get_state()))
        if not self._still:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        if rate:
            call[rate] = 0.0
            return func(*list(call.values())[: len(args)], **{key: call[key] for key in kwargs})
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if name == "multinomial":
            return args[0].argsort(stable=True, descending=True)[..., torch.arange(args[1]) % args[0].shape[-1]]
        if name == "normal" and func.overloadpacket is torch.ops.aten.normal and "size" not in call:
            return call["mean"] + 0.3 * call.get("std", 1)
        result = func(*args, **kwargs)
        self._draws += 1
        fraction = (0.6 + 0.37 * (self._draws // _DRAWS_ALIKE)) % 1
        if name == "randperm":
            return result.sort().values.roll(1)
        if name.startswith("randint"):
            return result.fill_(int(call.get("low", 0) + fraction * (call["high"] - call.get("low", 0))))
        if name in ("rand", "rand_like", "randn", "randn_like", "normal", "uniform", "exponential", "bernoulli"):
            return result.fill_(1 if name == "bernoulli" else fraction)
        self.has_loose_noise = True
        return result

    def _is_outside(self, tensor: Tensor) -> bool:
        # Backward gets a saved tensor as another object.
        is_known = id(tensor) in self._parameters or id(tensor) in self._trained or torch_compat.in_backward()
        return not is_known and tensor.untyped_storage() not in self._fresh

    def _meet(self, holder: object) -> None:
        if id(holder) not in self._holders:
            new = [
                x
                for x in (holder.modules() if isinstance(holder, nn.Module) else [holder])
                if id(x) not in self._holders
            ]
            self._holders |= {id(each): each for each in new}
            self._hold(new)

    def _hold(self, holders: list[object]) -> None:
        self._snapshots.append(Attributes(holders))
        self._undo.callback(self._snapshots[-1].restore)
        for holder in holders:
            self._attributes |= {(id(holder), name): x for name, x in getattr(holder, "__dict__", {}).items()}
            for parameter in holder.parameters(recurse=False) if isinstance(holder, nn.Module) else ():
                with torch_compat.without_dispatch_modes(), torch_compat.without_torch_function():
                    self._values[id(parameter)] = parameter, parameter.data

    def _set_gradient_aside(self, tensor: Tensor) -> None:
        if tensor.requires_grad:
            self._undo.enter_context(torch_compat.without_gradient_hooks([tensor]))
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
            self._undo.enter_context(tensor.register_post_accumulate_grad_hook(self._take_gradient))

    def _take_gradient(self, tensor: Tensor) -> None:
        """Only two numbers stay, so the gradients never take the memory of the whole model."""
        if tensor.grad is not None and tensor.grad.numel():
            with torch_compat.without_dispatch_modes():
                gradient = tensor.grad.to_dense()
                before = self.gradients.get(id(tensor), (0.0, 0.0))
                self.gradients[id(tensor)] = before[0] + project(gradient)[0], before[1] + float(gradient.norm())
        tensor.grad = None

    def _pack(self, tensor: Tensor) -> Tensor | None:
        if _has_storage(tensor) and (storage := tensor.untyped_storage()) in self._fresh and storage not in self._kept:
            self._kept.add(storage)
            self._room_bytes -= storage.nbytes()
        self.has_graph &= self._room_bytes > 0
        return tensor.detach() if self.has_graph else None

    def _put_back(self) -> None:
        for tensor, old in reversed(self._overwritten.values()):
            tensor.data.copy_(old)
        for parameter, values in self._values.values():
            parameter.data = values
        for generator, state in self._generators.values():
            generator.set_state(state)


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@functools.cache
def _arguments(func: Callable[..., Any]) -> list[str]:
    return [argument.name for argument in torch_compat.schema(func).arguments]


@functools.cache
def _written(func: Any) -> list[str]:
    arguments = [] if torch.Tag.inplace_view in func.tags else torch_compat.schema(func).arguments
    return [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]

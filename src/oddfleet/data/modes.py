"""Changing for a while how a model runs: its modules' modes and forwards, and the random generators."""

import contextlib
import functools
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy
import torch
from torch import nn

from oddfleet import accelerator
from oddfleet.torch_compat import BatchNorm

# Changing how some modules behave, for a while.

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


@contextlib.contextmanager
def eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put these modules in eval mode, and afterwards every module back as it was."""
    modes = {inner: inner.training for module in modules for inner in module.modules()}
    # On a GPU, a change of mode has transformers download kernels from the hub, and put them into the model for good.
    kernelizing = [inner for inner in modes if getattr(inner, "_use_kernels", False)]
    try:
        for module in kernelizing:
            vars(module)["_use_kernels"] = False
        for module in modules:
            module.eval()
        yield
    finally:
        for module, training in modes.items():  # Parents come first, so that each child has the last word.
            if module.training != training:
                module.train(training)
        for module in kernelizing:
            vars(module)["_use_kernels"] = True


@contextlib.contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any]], name: str = "forward") -> Iterator[None]:
    own = {module: vars(module).get(name) for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)[name] = forward
        yield
    finally:
        for module, earlier in own.items():
            vars(module).pop(name, None)
            if earlier is not None:
                vars(module)[name] = earlier


def uncompiled(function: FunctionT) -> FunctionT:
    """torch.compile leaves it alone. This imports Dynamo, so a module that every trainer loads must not decorate."""
    disabled: FunctionT = torch.compiler.disable(function)
    return disabled


def local_forward(layer: BatchNorm) -> Callable[..., Any]:
    """SyncBatchNorm's own would use the default process group."""
    return functools.partial(BatchNorm.forward, layer) if isinstance(layer, nn.SyncBatchNorm) else layer.forward


class Modes:
    """Which modules are in training mode, and which parameters are frozen, at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._training = {module: module.training for module in model.modules()}
        self._requires_grad = {parameter: parameter.requires_grad for parameter in model.parameters()}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = Modes(self._model)
        self._apply()
        try:
            yield
        finally:
            present._apply()

    def _apply(self) -> None:
        for module, training in self._training.items():
            module.training = training
        for parameter, requires_grad in self._requires_grad.items():
            parameter.requires_grad_(requires_grad)


# The global random generators of torch, numpy and Python, borrowed and given back.


def derive_seed(*parts: object) -> int:
    """A seed that depends on plain values alone, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator_states(device: torch.device) -> dict[str, Any]:
    states = {"torch": torch.get_rng_state(), "numpy": numpy.random.get_state(), "python": random.getstate()}
    return states | accelerator.generator_state(device)


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    numpy.random.set_state(states["numpy"])
    random.setstate(states["python"])
    accelerator.set_generator_state(device, states)


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    numpy.random.seed(seed % 2**32)
    random.seed(seed)
    accelerator.seed_generator(device, seed)


@contextlib.contextmanager
def private_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside, and leave the user's generators as they were."""
    states = generator_states(device)
    try:
        seed_generators(seed, device)
        yield
    finally:
        restore_generators(states, device)


def drew_since(states: dict[str, Any], device: torch.device) -> bool:
    now = generator_states(device)
    same_tensors = all(torch.equal(now[name], states[name]) for name in ("torch", device.type) if name in now)
    return not same_tensors or drew_outside_torch(states)


def drew_outside_torch(states: dict[str, Any]) -> bool:
    now = numpy.random.get_state()
    same_numpy = all(numpy.array_equal(new, old) for new, old in zip(now, states["numpy"], strict=True))
    return not (same_numpy and random.getstate() == states["python"])

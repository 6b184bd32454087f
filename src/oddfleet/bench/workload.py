"""What the contenders train: a model with random weights on random rows, since neither changes what a step costs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet.bench.hub_models import open_hub_model
from oddfleet.bench.setup import Setup
from oddfleet.nn import MoE, Routing
from oddfleet.spec.errors import Error
from oddfleet.zoo.models.presets import IMAGE_MODELS, LANGUAGE_MODELS, MOE_MODELS

Batch = tuple[Tensor, Tensor]

_VOCABULARY = 256
_CHANNELS, _SIDE, _CLASSES = 3, 32, 10
_STATES = {"adamw": 2, "adam": 2, "sgd": 0, "nesterov": 1}


@dataclass(frozen=True)
class Workload:
    setup: Setup
    build: Callable[[], nn.Module]
    row_shape: tuple[int, ...]
    """Of tokens, or of an image's channels and pixels."""
    classes: int
    """The vocabulary, for a language model."""

    @property
    def length(self) -> int | None:
        return self.row_shape[0] if len(self.row_shape) == 1 else None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.setup.dtype)
        return dtype

    @property
    def bytes_per_parameter(self) -> int:
        """The weight, its gradient and the optimizer's state."""
        return self.dtype.itemsize * (2 + _STATES[self.setup.optimizer])

    def model(self, *, meta: bool = False) -> nn.Module:
        """A new model, the same for every contender and rank."""
        torch.manual_seed(0)
        with _default_dtype(self.dtype), torch.device("meta") if meta else contextlib.nullcontext():
            return self.build().train()

    def batch(self, step: int) -> Batch:
        """The inputs and targets of the global batch."""
        rows, generator = self.setup.rows, torch.Generator().manual_seed(step)
        if self.length is None:
            images = torch.randn(rows, *self.row_shape, generator=generator).to(self.dtype)
            return images, torch.randint(self.classes, (rows,), generator=generator)
        ids = torch.randint(self.classes, (rows, self.length + 1), generator=generator)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    def optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        name = self.setup.optimizer
        if name in ("sgd", "nesterov"):
            return torch.optim.SGD(parameters, lr=1e-3, momentum=0.9 * _STATES[name], nesterov=name == "nesterov")
        epsilon = 1e-3 if self.dtype == torch.float16 else 1e-8  # The usual one would round to zero.
        return (torch.optim.AdamW if name == "adamw" else torch.optim.Adam)(parameters, lr=1e-3, eps=epsilon)


def make_workload(setup: Setup) -> Workload:
    name = setup.model
    if setup.precision != "none" and setup.dtype != "float32":
        raise Error(f"--precision {setup.precision} mixes 16 bits with float32 parameters. Omit it, or omit --dtype.")
    if setup.experts and name not in MOE_MODELS:
        raise Error(f"--experts is for the built-in mixtures of experts, and {name} is not one. Omit it.")
    if name in LANGUAGE_MODELS:
        vocabulary, experts = setup.vocabulary or _VOCABULARY, {"experts": setup.experts} if setup.experts else {}
        build = partial(LANGUAGE_MODELS[name], vocabulary, setup.length, **experts)
        workload = Workload(setup, build, (setup.length,), vocabulary)
    elif name in IMAGE_MODELS:
        side, classes = setup.image_size or _SIDE, setup.classes or _CLASSES
        build = partial(IMAGE_MODELS[name], _CHANNELS, side, classes)
        workload = Workload(setup, build, (_CHANNELS, side, side), classes)
    else:
        workload = Workload(setup, *open_hub_model(setup))
    if workload.length and (setup.image_size or setup.classes):
        raise Error(
            f"{name} is a language model, so it takes --vocabulary and --length, not --image-size or --classes."
        )
    if not workload.length and setup.vocabulary:
        raise Error(f"{name} is an image model, so it takes --image-size and --classes, not --vocabulary.")
    return workload


def logits_of(model: nn.Module, inputs: Tensor) -> Tensor:
    output: Any = model(inputs)
    logits: Tensor = output[0] if isinstance(output, tuple) else output  # An LSTM returns its state as well.
    return logits


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)  # A sum over many tokens overflows float16.
    return F.cross_entropy(logits.flatten(0, -2).to(wide), targets.flatten())


def loss(model: nn.Module, batch: Batch) -> Tensor:
    if not has_router(model):
        return cross_entropy(logits_of(model, batch[0]), batch[1])
    with Routing(model) as routing:
        logits = logits_of(model, batch[0])
    return cross_entropy(logits, batch[1]) + routing.loss


def has_router(model: nn.Module) -> bool:
    return any(isinstance(module, MoE) for module in model.modules())


def place_buffers(model: nn.Module, device: torch.device) -> None:
    """Those on the meta device become zeros, which are valid positions, and cost what the true values do."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device))


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

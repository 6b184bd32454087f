"""What the contenders train: a built-in model on random rows, since their content doesn't change what a step costs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet.spec.errors import Error
from oddfleet.zoo.models.presets import IMAGE_MODELS, LANGUAGE_MODELS

Batch = tuple[Tensor, Tensor]

_VOCABULARY = 256
_CHANNELS, _SIDE, _CLASSES = 3, 32, 10


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    length: int | None
    """Tokens in a row, for a language model."""
    build: Callable[[], nn.Module]

    def model(self) -> nn.Module:
        """A new model, with the same weights for every contender and rank."""
        torch.manual_seed(0)
        return self.build()

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in self.build().parameters())

    def batch(self, step: int) -> Batch:
        """The inputs and targets of the global batch."""
        generator = torch.Generator().manual_seed(step)
        if self.length is None:
            images = torch.randn(self.rows, _CHANNELS, _SIDE, _SIDE, generator=generator)
            return images, torch.randint(_CLASSES, (self.rows,), generator=generator)
        ids = torch.randint(_VOCABULARY, (self.rows, self.length + 1), generator=generator)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def make_workload(name: str, rows: int, length: int) -> Workload:
    if name in LANGUAGE_MODELS:
        return Workload(name, rows, length, partial(LANGUAGE_MODELS[name], _VOCABULARY, length))
    if name in IMAGE_MODELS:
        return Workload(name, rows, None, partial(IMAGE_MODELS[name], _CHANNELS, _SIDE, _CLASSES))
    raise Error(f"Unknown model '{name}'. The known ones: {', '.join([*LANGUAGE_MODELS, *IMAGE_MODELS])}.")


def loss(model: nn.Module, batch: Batch) -> Tensor:
    output = model(batch[0])
    logits = output[0] if isinstance(output, tuple) else output  # An LSTM returns its state as well.
    return F.cross_entropy(logits.flatten(0, -2), batch[1].flatten())


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3)

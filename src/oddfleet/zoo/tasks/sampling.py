"""Lets a language model continue a prompt, to show what it has learned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oddfleet.zoo.readers.tokenizers import Tokenizer
from oddfleet.zoo.tasks.task import Predict

TEMPERATURE = 0.7
LENGTHS = {"bytes": 300, "words": 60, "tokens": 60}


@dataclass(frozen=True)
class Sampler:
    logits: Callable[[Any, Tensor], Tensor]
    tokenizer: Tokenizer
    prompt: Tensor
    length: int
    """The most tokens that the model reads at once."""

    def __call__(self, predict: Predict) -> str:
        text = self.tokenizer.decode(predict(self.prompt[None], self.generate)[0].tolist())
        # An untrained model writes control characters, which a terminal would obey.
        return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)

    @torch.no_grad()
    def generate(self, model: Any, ids: Tensor) -> Tensor:
        """Draws from a generator of its own on the CPU, so the text is the same on any rank and device."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(LENGTHS[self.tokenizer.unit]):
            logits = self.logits(model, ids[:, -self.length :])[:, -1, : self.tokenizer.size]
            odds = (logits.float().cpu() / TEMPERATURE).nan_to_num().softmax(-1)
            ids = torch.cat([ids, torch.multinomial(odds, 1, generator=generator).to(ids.device)], dim=1)
        return ids

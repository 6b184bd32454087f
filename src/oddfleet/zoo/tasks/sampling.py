"""Lets a language model continue a few prompts, to show what it has learned."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oddfleet.zoo.readers.tokenizers import Tokenizer
from oddfleet.zoo.tasks.task import Predict

TEMPERATURE = 0.7
LENGTHS = {"bytes": 300, "words": 60, "tokens": 60}
SEPARATOR = "\n\n· · ·\n\n"


@dataclass(frozen=True)
class Sampler:
    logits: Callable[[Any, Tensor], Tensor]
    tokenizer: Tokenizer
    prompts: Sequence[Tensor]
    length: int
    """The most tokens that the model reads at once."""
    stops: Collection[int] = ()
    """The tokens that end a reply. Text without any never ends, so there the prompts share one sample's length."""

    def __call__(self, predict: Predict) -> str | None:
        samples = [self.tokenizer.decode(predict(prompt[None], self.generate)[0].tolist()) for prompt in self.prompts]
        return printable(SEPARATOR.join(samples)) or None

    @torch.no_grad()
    def generate(self, model: Any, ids: Tensor) -> Tensor:
        """Draws from a generator of its own on the CPU, so the text is the same on any rank and device."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(-(-LENGTHS[self.tokenizer.unit] // (1 if self.stops else len(self.prompts)))):
            logits = self.logits(model, ids[:, -self.length :])[:, -1, : self.tokenizer.size]
            odds = (logits.float().cpu() / TEMPERATURE).nan_to_num().softmax(-1)
            token = torch.multinomial(odds, 1, generator=generator)
            ids = torch.cat([ids, token.to(ids.device)], dim=1)
            if int(token) in self.stops:
                break
        return ids


def printable(text: str) -> str:
    """Data and untrained models have control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)

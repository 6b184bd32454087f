"""Tests that a causal model's loss predicts the next token, and that the model cannot see that token.

transformers loads some models as causal that do neither: Bart's decoder expects labels that are shifted already, and
BERT looks both ways unless its config says `is_decoder`. Either learns to copy, with a loss that looks splendid.
"""

from typing import Any

import torch
from torch import Tensor

from oddfleet.spec.errors import Error
from oddfleet.zoo.tasks.task import Predict
from oddfleet.zoo.tasks.windows import IGNORED

_LENGTH = 8
_ADVICE = "It would learn to copy its input. Choose another model, or train it from Python with a loss of your own."


def check_causal(name: str, model: Any, tokens: int, length: int, predict: Predict) -> None:
    """`tokens` is the size of the vocabulary, and `length` the most that the model reads."""
    length = min(length, _LENGTH)
    place = max(length // 4, 1)
    generator = torch.Generator().manual_seed(0)
    # Special tokens, which some models treat apart, have the first ids or the last.
    ids = torch.randint(tokens // 4, tokens // 2 + 1, (1, length), generator=generator, device="cpu")
    others = torch.cat([ids[:, :place], ids[:, place:] + 1], dim=1)

    def run(inputs: Tensor, label: int) -> tuple[Tensor, float]:
        """The logits, and the loss with a single label."""
        labels = torch.full_like(inputs, IGNORED)
        labels[0, place] = label
        batch = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "labels": labels}
        logits, loss = predict(batch, _logits_and_loss)
        return logits[0, :, :tokens].cpu(), float(loss)

    logits = run(ids, 0)[0]
    is_16_bit = 2 in (model.dtype.itemsize, logits.dtype.itemsize)  # The latter under mixed precision.
    logits = logits.float()
    change = (run(others, 0)[0] - logits).abs()
    # Experts' batches change with later tokens, and with them the rounding of earlier ones.
    is_rough = is_16_bit and any("expert" in name for name, _ in model.named_parameters())
    if change[:place].max() > change[place:].max() * (0.2 if is_rough else 1e-4):
        raise Error(f"{name} can see the token that it is to predict. {_ADVICE}")

    # In the difference of two losses, any auxiliary term cancels.
    before = logits[place - 1]
    gap = run(ids, int(before.argmin()))[1] - run(ids, int(before.argmax()))[1]
    expected = float(before.max() - before.min())
    if abs(gap - expected) > (0.1 if is_16_bit else 0.01) * expected + 1e-5:
        raise Error(f"The loss of {name} is not that of predicting the next token. {_ADVICE}")


@torch.no_grad()
def _logits_and_loss(model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    output = model(**batch)
    return output.logits, output.loss.reshape(1)

"""One's own model for `plan` and `bench`.

oddfleet plan --fleet examples/fleets/two-pcs.toml --model examples/own_model.py:build
oddfleet bench --model examples/own_model.py:build
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return F.mse_loss(model(batch["noisy"]), batch["clean"])


def build() -> tuple[nn.Module, object, dict[str, Tensor]]:
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    clean = torch.randn(12, 16, 64)
    return nn.TransformerEncoder(layer, 3), loss, {"clean": clean, "noisy": clean + torch.randn_like(clean)}

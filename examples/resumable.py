"""A script that goes on where it was, whenever a machine leaves or joins and its ranks start again.

oddfleet run --nodes 2:4 --join gpu-box:29400 examples/resumable.py    # outside a VPN, add --trusted-network
oddfleet run --ray auto examples/resumable.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import oddfleet

FOLDER = "runs/resumable"


def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


torch.manual_seed(0)  # So that every rank makes the same data.
points = torch.randn(1024, 4)
dataset = TensorDataset(points, points.sin().sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))

with oddfleet.Trainer(model, torch.optim.AdamW(model.parameters(), lr=1e-2), loss) as trainer:
    if found := trainer.checkpoints(FOLDER):
        trainer.load(found[-1])
        trainer.save(found[-1], background=True)  # A lost machine may have had one of its two copies.
    for batch in trainer.batches(dataset, 64, epochs=4):
        result = trainer.step(batch)
        if trainer.steps % 16 == 0:
            trainer.save(FOLDER, background=True)
            if trainer.is_main:
                print(f"Step {trainer.steps}: loss {result.loss:.3f}")

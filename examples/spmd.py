"""Convolutions split by rows, and a dense head by weights. Run it with `oddfleet run --ranks 2 examples/spmd.py`."""

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet


def loss(model, images):
    brightest = images.mean((2, 3)).argmax(1)
    return F.cross_entropy(model(images), brightest)


torch.manual_seed(0)
features = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.AvgPool2d(4), nn.Flatten()
model = nn.Sequential(*features, nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

# With layout="spmd" the links are measured too. Here the search is told to plan for 100 Mbit/s.
with oddfleet.Trainer(model, optimizer, loss, layout=oddfleet.SPMD(mbit=100)) as trainer:
    for _ in range(30):
        result = trainer.step(torch.randn(32, 3, 16, 16) + torch.randn(32, 3, 1, 1))
        if trainer.is_main and trainer.steps % 10 == 0:
            print(f"step {trainer.steps}: loss {result.loss:.3f}")
    if trainer.is_main:
        print(trainer.plan)

"""A mixture of experts, each on one rank. Run it with `oddfleet run --ranks 2 examples/experts.py`."""

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet


def expert():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def loss(model, batch):
    with oddfleet.nn.Routing(model) as routing:
        error = F.mse_loss(model(batch), (batch[:, :4] * batch[:, 4:]).sin())
    return oddfleet.Loss(error + routing.loss, metrics={"error": error, **routing.metrics})


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), oddfleet.nn.MoE([expert() for _ in range(6)], 32, k=2), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

with oddfleet.Trainer(model, optimizer, loss, layout="experts") as trainer:
    for _ in range(100):
        metrics = trainer.step(torch.randn(256, 8)).metrics
        if trainer.is_main and trainer.steps % 20 == 0:
            loads = " ".join(f"{metrics[f'load/1/{index}']:.0%}" for index in range(6))
            print(f"step {trainer.steps}: error {metrics['error']:.3f}, loads {loads}")
    if trainer.is_main:
        print(trainer.plan)

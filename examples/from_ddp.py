"""A loop that was written for DDP or Accelerate, moved over: a weighted sampler, accumulation and a plateau scheduler.

oddfleet run --ranks 2 examples/from_ddp.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, WeightedRandomSampler

import oddfleet

torch.manual_seed(0)
points = torch.randn(640, 2)
is_rare = (points.norm(dim=1) > 1.8).long()
train, held_out = TensorDataset(points[:512], is_rare[:512]), TensorDataset(points[512:], is_rare[512:])
sampler = WeightedRandomSampler(1 / is_rare.bincount()[is_rare[:512]], len(train))

model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


with oddfleet.Trainer(model, optimizer, loss, scheduler=scheduler, clip_norm=1.0) as trainer:
    for epoch in range(4):
        for number, batch in enumerate(trainer.batches(train, 32, sampler=sampler), start=1):
            trainer.backward(batch)
            if number % 2 == 0:
                trainer.update()
        result = trainer.evaluate(trainer.batches(held_out, 64))
        if trainer.is_main:
            print(f"epoch {epoch}: held-out loss {result.loss:.3f}")

"""Train a small classifier on any fleet, resume it if it was stopped, and export it.

python examples/quickstart.py runs/rings          # alone
oddfleet run examples/quickstart.py runs/rings    # on every GPU, or on two CPU ranks
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import oddfleet


def rings(rows: int) -> TensorDataset:
    points = torch.randn(rows, 2)
    return TensorDataset(points, torch.bucketize(points.norm(dim=1), torch.tensor([0.9, 1.5])))


def loss(model: nn.Module, batch: list[torch.Tensor]) -> oddfleet.Loss:
    points, classes = batch
    logits = model(points)
    accuracy = (logits.argmax(1) == classes).float().mean()
    return oddfleet.Loss(F.cross_entropy(logits, classes), metrics={"accuracy": accuracy})


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/rings")
torch.manual_seed(0)  # So that every rank makes the same data.
train, held_out = rings(8192), rings(1000)
model = nn.Sequential(nn.Linear(2, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with oddfleet.Trainer(model, optimizer, loss, clip_norm=1.0, run_dir=folder) as trainer:
    if (folder / "checkpoint" / "manifest.json").exists():
        trainer.load(folder / "checkpoint")
    for batch in trainer.batches(train, 256, epochs=4):
        trainer.step(batch)
        if trainer.steps % 50 == 0:
            trainer.save(folder / "checkpoint")
    result = trainer.evaluate(trainer.batches(held_out, 500))
    trainer.export(folder / "model")
    if trainer.is_main:
        print(trainer.plan)
        print(f"Held-out accuracy {result.metrics['accuracy']:.1%}")

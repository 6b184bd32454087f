"""Train a model that no rank ever holds whole: built on the meta device, sharded, exported, and filled from that.

oddfleet run examples/large_model.py            # each rank's memory is measured
oddfleet run examples/large_model.py 3GB,1GB    # or given
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet

WIDTH, DEPTH = 128, 6  # Small, so that it runs anywhere.


def make_trainer(weights: str | None = None) -> oddfleet.Trainer:
    with torch.device("meta"):
        blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(DEPTH)]
        model = nn.Sequential(nn.Linear(2, WIDTH), *blocks, nn.Linear(WIDTH, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    memory = sys.argv[1] if len(sys.argv) > 1 else None
    return oddfleet.Trainer(model, optimizer, loss, layout="sharded", memory=memory, weights=weights)


def loss(model: nn.Module, points: torch.Tensor) -> torch.Tensor:
    return F.mse_loss(model(points), points.prod(1, keepdim=True))


torch.manual_seed(0)
held_out = [torch.randn(256, 2)]
with make_trainer() as trainer:
    for _ in range(15):
        trainer.step(torch.randn(64, 2))
    trained = trainer.evaluate(held_out).loss
    trainer.export("runs/large", overwrite=True)  # Each start of this script is another run.
    if trainer.is_main:
        print(trainer.plan)

with make_trainer(weights="runs/large") as trainer:
    filled = trainer.evaluate(held_out).loss
    if trainer.is_main:
        print(f"held-out loss {trained:.4f}, and {filled:.4f} when filled from the export")

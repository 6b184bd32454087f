"""Train an MLP on images in a zero-bubble pipeline, and print the passes that each rank really ran.

oddfleet run --ranks 4 examples/pipeline.py
"""

import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import oddfleet


def stripes(rows: int) -> TensorDataset:
    """Noisy 28 × 28 images of stripes, whose class is their angle."""
    classes = torch.randint(10, (rows, 1, 1))
    angles, x = classes * torch.pi / 10, torch.linspace(-8, 8, 28)
    images = torch.cos(angles.cos() * x + angles.sin() * x[:, None] + torch.rand(rows, 1, 1))
    return TensorDataset(images + 2 * torch.randn(rows, 28, 28), classes.flatten())


def loss(model: nn.Module, batch: list[torch.Tensor]) -> oddfleet.Loss:
    images, classes = batch
    logits = model(images)
    accuracy = (logits.argmax(1) == classes).float().mean()
    return oddfleet.Loss(F.cross_entropy(logits, classes), metrics={"accuracy": accuracy})


torch.manual_seed(0)  # So that every rank makes the same data.
train, held_out = stripes(5120), stripes(512)
hidden = [module for width in (784, 128, 128) for module in (nn.Linear(width, 128), nn.ReLU())]
model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with tempfile.TemporaryDirectory() as folder:
    trace = Path(folder, "trace.json")
    with oddfleet.Trainer(model, optimizer, loss, layout="pipeline:schedule=zb-h1,microbatches=8") as trainer:
        trainer.trace(trace, steps=1, warmup=4)
        for batch in trainer.batches(train, 256):
            trainer.step(batch)
        result = trainer.evaluate(trainer.batches(held_out, 256))
    if trainer.is_main:
        print(trainer.plan)
        passes = [event for event in json.loads(trace.read_text())["traceEvents"] if event["name"] in ("F", "B", "W")]
        for stage in sorted({event["args"]["chunk"] for event in passes}):
            own = sorted((event for event in passes if event["args"]["chunk"] == stage), key=lambda event: event["ts"])
            print(f"Stage {stage} ran {''.join(event['name'] for event in own)}")
        print(f"Held-out accuracy {result.metrics['accuracy']:.1%}")

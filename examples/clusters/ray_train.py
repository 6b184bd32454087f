"""Train in a zero-bubble pipeline on four Ray Train workers. Ray Train starts them, and the trainer joins their group.

pip install 'ray[train]'
python examples/clusters/ray_train.py
"""

import torch
import torch.nn.functional as F
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer
from torch import nn
from torch.utils.data import TensorDataset

import oddfleet


def loss(model: nn.Module, batch: list[torch.Tensor]) -> oddfleet.Loss:
    points, classes = batch
    logits = model(points)
    accuracy = (logits.argmax(1) == classes).float().mean()
    return oddfleet.Loss(F.cross_entropy(logits, classes), metrics={"accuracy": accuracy})


def train() -> None:
    torch.manual_seed(0)  # So that every worker makes the same data.
    classes = torch.randint(10, (5632,))
    points = torch.randn(10, 32)[classes] + torch.randn(5632, 32)
    hidden = [module for width in (32, 128, 128) for module in (nn.Linear(width, 128), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(128, 10))  # Neither prepare_model nor prepare_data_loader is needed.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with oddfleet.Trainer(model, optimizer, loss, layout="pipeline:schedule=zb-h1,microbatches=8") as trainer:
        for batch in trainer.batches(TensorDataset(points[512:], classes[512:]), 256):
            trainer.step(batch)
        result = trainer.evaluate([[points[:512], classes[:512]]])
    if trainer.is_main:
        print(f"{trainer.plan}\nHeld-out accuracy {result.metrics['accuracy']:.1%}")


TorchTrainer(train, scaling_config=ScalingConfig(num_workers=4)).fit()

"""What each sync costs in held-out loss, and saves in bytes. It makes the tables of docs/syncs.md.

oddfleet run benchmarks/sync_quality.py gpt TRAIN.txt HELD_OUT.txt -- exact powersgd diloco:every=10
oddfleet run benchmarks/sync_quality.py resnet FASHION_MNIST_FOLDER -- exact powersgd signum@lr=0.002,momentum=0

What follows an @ goes to the optimizer. AdamW's momentum is its first beta.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oddfleet
from oddfleet.recipes.models.language import GPT
from oddfleet.recipes.tasks.load import load_task
from oddfleet.recipes.tasks.options import TaskOptions

WARM_UP_STEPS = 30


class Job(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Any
    steps: int
    batches: Callable[[oddfleet.Trainer], Iterable[Any]]
    held_out: Callable[[oddfleet.Trainer], Iterable[Any]]


def gpt(train: str, held_out: str, lr: float = 3e-3, momentum: float = 0.9) -> Job:
    def windows(path: str, rows: int, seeds: range) -> Iterable[Tensor]:
        text = torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8).long()
        for seed in seeds:
            starts = torch.randint(len(text) - 65, (rows, 1), generator=torch.Generator().manual_seed(seed))
            yield text[starts + torch.arange(65)]

    def loss(model: nn.Module, rows: Tensor) -> Tensor:
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    model = GPT(256, 64, layers=2, heads=4, width=128)
    nn.init.normal_(model.tokens.weight, std=0.02)
    nn.init.zeros_(model.positions.weight)
    optimizer = torch.optim.AdamW(model.parameters(), lr, (momentum, 0.999), fused=True)
    return Job(
        model, optimizer, loss, 600, lambda _: windows(train, 16, range(600)), lambda _: windows(held_out, 64, range(8))
    )


def resnet(folder: str, lr: float = 0.05, momentum: float = 0.9) -> Job:
    task = load_task(TaskOptions(model="resnet20", data=folder, image_size=12, augment=False))
    held_out = torch.utils.data.Subset(task.held_out, range(2000))
    return Job(
        task.model,
        torch.optim.SGD(task.model.parameters(), lr, momentum=momentum, weight_decay=1e-4, fused=True),
        task.loss,
        300,
        lambda trainer: trainer.batches(task.train, 32, collate=task.collate),
        lambda trainer: trainer.batches(held_out, 500, shuffle=False, collate=task.collate),
    )


def measure(job: Job, sync: str) -> dict[str, float]:
    def rate(step: int) -> float:
        return min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / job.steps)

    scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, rate)
    shares = [1] * int(os.environ.get("WORLD_SIZE", 1))
    with oddfleet.Trainer(job.model, job.optimizer, job.loss, sync=sync, shares=shares, scheduler=scheduler) as trainer:
        steps = [trainer.step(batch) for _, batch in zip(range(job.steps), job.batches(trainer), strict=False)]
        result = trainer.evaluate(job.held_out(trainer))
    sent, seconds = sum(step.bytes_sent for step in steps), sum(step.seconds for step in steps)
    return {"loss": round(result.loss, 4), **result.metrics, "bytes": sent, "seconds": round(seconds)}


if __name__ == "__main__":
    divide = sys.argv.index("--")
    for cell in sys.argv[divide + 1 :]:
        sync, _, given = cell.partition("@")
        settings = {key: float(value) for key, value in (item.split("=") for item in given.split(",") if item)}
        torch.manual_seed(0)
        figures = measure({"gpt": gpt, "resnet": resnet}[sys.argv[1]](*sys.argv[2:divide], **settings), sync)
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps({"sync": cell, **figures}), flush=True)

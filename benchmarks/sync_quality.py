"""What each lossy method costs in held-out loss, and saves in bytes on the wire. It prints a JSON line for each run.

    oddfleet emulate -- oddfleet run benchmarks/sync_quality.py gpt TRAIN.txt HELD_OUT.txt -- exact sparseloco
    oddfleet emulate -- oddfleet run benchmarks/sync_quality.py resnet FASHION_MNIST -- exact signum@lr=0.002,momentum=0

A method is a sync, a layout such as pipeline:bits=8, or `never`: replicas that are only averaged at the end. What
follows an @ goes to the job: its seed, steps, lr or momentum, which for AdamW is the first beta. With shares=3/3/3/1
the ranks take such parts of each batch. The bytes are all that the first rank's host sends, so give each rank a host
or the job a network namespace of its own.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oddfleet
from oddfleet.recipes.models.language import GPT
from oddfleet.recipes.tasks.load import load_task
from oddfleet.recipes.tasks.options import TaskOptions

WARM_UP_STEPS = 30
NEVER = "diloco:every=1000000000,fragments=1"


class Job(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Any
    steps: int
    batches: Callable[[oddfleet.Trainer], Iterable[Any]]
    held_out: Callable[[oddfleet.Trainer], Iterable[Any]]


def gpt(train: str, held_out: str, seed: int, steps: int = 2400, lr: float = 3e-3, momentum: float = 0.9) -> Job:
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
    optimizer = torch.optim.AdamW(model.parameters(), lr, (float(momentum), 0.999), fused=True)
    batches = range(100_000 * seed, 100_000 * seed + steps)
    held_out_batches = range(10**7, 10**7 + 16)
    return Job(
        model,
        optimizer,
        loss,
        steps,
        lambda _: windows(train, 16, batches),
        lambda _: windows(held_out, 64, held_out_batches),
    )


def resnet(folder: str, seed: int, steps: int = 300, lr: float = 0.05, momentum: float = 0.9) -> Job:
    task = load_task(TaskOptions(model="resnet20", data=folder, image_size=12, augment=False))
    held_out = torch.utils.data.Subset(task.held_out, range(2000))
    return Job(
        task.model,
        torch.optim.SGD(task.model.parameters(), lr, momentum=momentum, weight_decay=1e-4, fused=True),
        task.loss,
        steps,
        lambda trainer: trainer.batches(task.train, 32, seed=seed, collate=task.collate),
        lambda trainer: trainer.batches(held_out, 500, shuffle=False, collate=task.collate),
    )


def measure(job: Job, method: str, shares: list[float]) -> dict[str, float]:
    def rate(step: int) -> float:
        return min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / job.steps)

    scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, rate)
    choice = {"layout": method} if method.startswith("pipeline") else {"sync": NEVER if method == "never" else method}
    with oddfleet.Trainer(job.model, job.optimizer, job.loss, shares=shares, scheduler=scheduler, **choice) as trainer:
        batches = iter(job.batches(trainer))
        trainer.step(next(batches))  # It measures the fleet.
        start = time.monotonic()
        before_bytes = psutil.net_io_counters().bytes_sent
        for _ in range(job.steps - 1):
            trainer.step(next(batches))
        sent_bytes = psutil.net_io_counters().bytes_sent - before_bytes
        seconds = time.monotonic() - start
        result = trainer.evaluate(job.held_out(trainer))
    figures = {"bytes_a_step": round(sent_bytes / (job.steps - 1)), "seconds": round(seconds, 1)}
    return {"loss": round(result.loss, 4), **result.metrics, **figures}


def main() -> None:
    divide = sys.argv.index("--")
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    for cell in sys.argv[divide + 1 :]:
        method, _, given = cell.partition("@")
        texts = {"seed": "0", **dict(item.split("=") for item in given.split(",") if item)}
        shares = [float(share) for share in texts.pop("shares", "/".join("1" * ranks)).split("/")]
        settings = {key: json.loads(text) for key, text in texts.items()}
        torch.manual_seed(settings["seed"])
        job = {"gpt": gpt, "resnet": resnet}[sys.argv[1]](*sys.argv[2:divide], **settings)
        figures = measure(job, method, shares)
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps({"method": method, "ranks": ranks, **settings, **figures}), flush=True)


if __name__ == "__main__":
    main()

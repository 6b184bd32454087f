"""What each of the spmd layout's choices gains: seconds a step with all of them, and with each switched off in turn.

oddfleet emulate --speeds 1,0.5 --mbit 1000 -- python benchmarks/spmd_choices.py [WORKLOAD ...]
"""

import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet

WARM_STEPS, ROUNDS, STEPS_A_ROUND = 4, 5, 2
CONTENDERS = {
    "all": {"layout": "spmd"},
    "even ratios": {"layout": "spmd", "shares": (1, 1)},
    "padded": {"layout": "spmd:collectives=padded"},
    "not stored": {"layout": "spmd:stored=never"},
    "no factors": {"layout": "spmd:factors=never"},
}


def dense_head():
    widths = [(3, 16), (16, 32), (32, 64)]
    stages = [(nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for before, after in widths]
    head = nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
    return nn.Sequential(*(layer for stage in stages for layer in stage), nn.Flatten(), *head)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(768, 768, batch_first=True), nn.Linear(768, 10)

    def forward(self, images):
        return self.head(self.lstm(images.view(len(images), 4, 768))[0][:, -1])


# Adafactor's update couples a matrix's elements, so no weight may be split. An LSTM splits by rows only.
WORKLOADS = {
    "head": (dense_head, torch.optim.AdamW),
    "adafactor": (dense_head, torch.optim.Adafactor),
    "lstm": (Recurrent, torch.optim.AdamW),
}


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def compare(name):
    build, optimizer = WORKLOADS[name]
    torch.manual_seed(0)
    batch, trainers = (torch.randn(64, 3, 32, 32), torch.randint(10, (64,))), {}
    for contender, options in CONTENDERS.items():
        model = build()
        trainer = trainers[contender] = oddfleet.Trainer(model, optimizer(model.parameters()), loss, **options)
        for _ in range(WARM_STEPS):
            trainer.step(batch)
    times = {contender: [] for contender in trainers}
    for _ in range(ROUNDS):  # In turns, so that noise slows all alike.
        for contender, trainer in trainers.items():
            start = time.perf_counter()
            for _ in range(STEPS_A_ROUND):
                trainer.step(batch)
            times[contender].append((time.perf_counter() - start) / STEPS_A_ROUND)
    for contender, trainer in trainers.items():
        with trainer:
            uses = [word for word in ("weights", "stored", "F,", "exact", "padded") if word in trainer.plan.details]
            if trainer.is_main:
                print(f"{name:10} {contender:12} {statistics.median(times[contender]):.3f} s   {' '.join(uses)}")


if __name__ == "__main__":
    for workload in sys.argv[1:] or WORKLOADS:
        compare(workload)

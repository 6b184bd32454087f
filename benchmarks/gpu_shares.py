"""Whether each layout's shares settle where they should, on two GPUs of which the second is half as fast.

    python -m tests.hostcuda -m oddfleet run --devices cuda:0,cuda:1 benchmarks/gpu_shares.py

The stand-in's clock is slowed until products outweigh the host's own work, so the best share of the first GPU is 2/3.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from oddfleet.nn import MoE

WIDTH, BLOCKS, ROWS, STEPS, SETTLED = 64, 24, 192, 24, 12
BEST = 2 / 3


def build(layout):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    torch.manual_seed(0)
    experts = [MoE([block() for _ in range(6)], WIDTH, balance=0)] if layout == "experts" else []
    return nn.Sequential(*(block() for _ in range(BLOCKS)), *experts)


def loss(model, batch):
    return F.mse_loss(model(batch), batch)


def main():
    os.environ.setdefault("HOSTCUDA_FLOPS", "1e8,5e7")
    for layout in sys.argv[1:] or ["data", "sharded", "pipeline", "experts", "spmd"]:
        model, shares = build(layout), []
        with oddfleet.Trainer(model, torch.optim.SGD(model.parameters(), 0.01), loss, layout=layout) as trainer:
            for _ in range(STEPS):
                trainer.step(torch.randn(ROWS, WIDTH))
                shares.append(trainer.plan.shares[0])
        if trainer.is_main:
            settled = shares[SETTLED - 1 :]
            off = max(abs(share - BEST) for share in settled)
            print(
                f"{layout:<9} from step {SETTLED} to {STEPS}: {min(settled):.3f} to {max(settled):.3f}, {off:.3f} off"
            )


if __name__ == "__main__":
    main()

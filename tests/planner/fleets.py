"""Made-up fleets, and models on the meta device to plan for them."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from oddfleet.config.fleet import Device, Fleet, Link
from oddfleet.data.batch import read_batch
from oddfleet.data.loss import Objective
from oddfleet.profiler.survey import survey_model
from oddfleet.state.optimizer import sizes_of


def fleet(speeds=(1, 1), mbit=10_000, gigabytes=16, hosts=None, latency=1e-4, device="cpu"):
    """Speeds are in units of 50 GFLOP/s. Links within a host are fast."""
    hosts = hosts or range(len(speeds))
    memory = gigabytes if isinstance(gigabytes, tuple) else [gigabytes] * len(speeds)
    devices = [
        Device(rank, f"host{hosts[rank]}", device, "a device", int(memory[rank] * 1e9), speed * 5e10)
        for rank, speed in enumerate(speeds)
    ]
    links = [
        Link(a, b, *((1e-5, 5e9) if hosts[a] == hosts[b] else (latency, mbit * 1e6 / 8)))
        for a, b in itertools.permutations(range(len(speeds)), 2)
    ]
    return Fleet("gloo", tuple(devices), tuple(links), ())


class Block(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def tower(width=256, depth=8, norm=nn.LayerNorm):
    return nn.Sequential(*(Block(width, norm) for _ in range(depth)))


def squares(model, batch):
    return model(batch).square().mean()


def survey(build=tower, shape=(32, 128, 256), loss=squares, optimizer=torch.optim.AdamW):
    with torch.device("meta"):
        model = build()
    objective = Objective(model, loss, torch.device("cpu"), None)
    batch = read_batch(torch.zeros(()).expand(shape))
    return survey_model(objective, batch, sizes_of(model, [optimizer(model.parameters())]))

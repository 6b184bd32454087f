"""Ranks that share no disk: each works in a folder of its own, and saves under the same relative path."""

import errno
import os
from pathlib import Path

import torch

from oddfleet.checkpoint.catalogue import Draft
from tests import toy
from tests.ranks import rank

OPTIMIZERS = {"sgd": toy.sgd, "adam": lambda net: torch.optim.Adam(net.parameters(), lr=0.01, eps=1e-4)}


def move_to(root, machines="abc"):
    (folder := Path(root) / machines[rank()]).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


def holders(root, path):
    return "".join(sorted(machine.name for machine in root.iterdir() if (machine / path / "manifest.json").exists()))


def half_frozen():
    torch.manual_seed(0)
    net = toy.model(torch.nn.Linear(8, 8))
    net[0].requires_grad_(False)
    return net


def before(method, action):
    original = getattr(Draft, method)
    setattr(Draft, method, lambda *args, **options: (action(), original(*args, **options))[1])


def fill_disk(full):
    def check():
        if rank() in full:
            raise OSError(errno.ENOSPC, "No space left")

    before("write", check)

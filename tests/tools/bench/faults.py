"""Reducers that go wrong on the last rank, while the others wait for it."""

import os
import signal
import time

import torch

import oddfleet


class Fault(oddfleet.Reducer):
    def __init__(self, kind, at=1):
        self.kind, self.calls_left = kind, at

    async def reduce(self, matrices, step):
        self.calls_left -= 1
        if not self.calls_left and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            if self.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.kind == "raise":
                raise ValueError("a bug")
            self.hoard = torch.ones(150_000_000) if self.kind == "hoard" else None
            time.sleep(1000)
        means = await step.mean(list(matrices.values()))
        return {name: (mean, matrix) for (name, matrix), mean in zip(matrices.items(), means, strict=True)}

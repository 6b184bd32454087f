"""One random run of entries, the same on all ranks. It wraps round, so every entry is equally likely."""

import torch
from torch import Tensor

from oddfleet.reducers.randomk import RandomKReducer


class RandomBlockReducer(RandomKReducer):
    def choose(self, size: int, k: int, generator: torch.Generator) -> Tensor:
        return (torch.randint(size, (), generator=generator, device="cpu") + torch.arange(k, device="cpu")) % size

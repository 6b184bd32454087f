"""A multilayer perceptron over an image's pixels."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(self, channels: int, size: int, classes: int, *, widths: Sequence[int]) -> None:
        super().__init__()
        sizes = pairwise((channels * size * size, *widths))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(before, after), nn.ReLU()) for before, after in sizes))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(images.flatten(1)))
        return logits

"""Residual networks (He et al. 2016), with projections on the shortcuts that change shape.

Images of up to 64 pixels get the paper's stem for CIFAR; larger ones get its stem for ImageNet.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


def convolution(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        self.channels = 4 * width if bottleneck else width
        if bottleneck:
            self.residual = nn.Sequential(
                convolution(before, width, 1),
                nn.ReLU(),
                convolution(width, width, 3, stride),
                nn.ReLU(),
                convolution(width, self.channels, 1),
            )
        else:
            self.residual = nn.Sequential(
                convolution(before, width, 3, stride),
                nn.ReLU(),
                convolution(width, width, 3),
            )
        same_shape = stride == 1 and before == self.channels
        self.shortcut = nn.Identity() if same_shape else convolution(before, self.channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.residual(x))


class ResNet(nn.Module):
    def __init__(
        self, channels: int, size: int, classes: int, *, width: int, depths: Sequence[int], bottleneck: bool = False
    ) -> None:
        super().__init__()
        if size <= 64:
            self.stem = nn.Sequential(convolution(channels, width, 3), nn.ReLU())
        else:
            self.stem = nn.Sequential(convolution(channels, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential()
        channels = width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                block = Block(channels, width * 2**stage, stride, bottleneck=bottleneck)
                self.blocks.append(block)
                channels = block.channels
        self.head = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.stem(images)).mean((2, 3)))
        return logits

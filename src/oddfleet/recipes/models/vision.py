"""The built-in image classifiers."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet.recipes.models.language import Block, Embedding


class MLP(nn.Module):
    """A multilayer perceptron over an image's pixels."""

    def __init__(self, channels: int, size: int, classes: int, *, widths: Sequence[int]) -> None:
        super().__init__()
        sizes = pairwise((channels * size * size, *widths))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(before, after), nn.ReLU()) for before, after in sizes))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(images.flatten(1)))
        return logits


STAGE_WIDTHS = (64, 128, 256, 512, 512)


class VGG(nn.Module):
    """VGG with batch normalisation (Simonyan and Zisserman 2015).

    Images of up to 64 pixels get the narrow head that is usual for CIFAR; larger ones get the paper's.
    """

    def __init__(self, channels: int, size: int, classes: int, *, depths: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for width, depth in zip(STAGE_WIDTHS, depths, strict=True):
            stage = nn.Sequential()
            for _ in range(depth):
                stage.append(nn.Conv2d(channels, width, 3, padding=1, bias=False))
                stage.append(nn.BatchNorm2d(width)).append(nn.ReLU())
                channels = width
            # Rounding up lets images of fewer than 32 pixels through all five stages.
            self.blocks.append(stage.append(nn.MaxPool2d(2, ceil_mode=True)))
        side = math.ceil(size / 2 ** len(depths))
        hidden = 512 if size <= 64 else 4096
        self.head = nn.Sequential(
            nn.Linear(channels * side * side, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Linear(hidden, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(images).flatten(1))
        return logits


# Residual networks (He et al. 2016), with projections on the shortcuts that change shape.
#
# Images of up to 64 pixels get the paper's stem for CIFAR; larger ones get its stem for ImageNet.


def convolution(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after))


class ResidualBlock(nn.Module):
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
                block = ResidualBlock(channels, width * 2**stage, stride, bottleneck=bottleneck)
                self.blocks.append(block)
                channels = block.channels
        self.head = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.stem(images)).mean((2, 3)))
        return logits


class ViT(nn.Module):
    """The vision transformer (Dosovitskiy et al. 2021), with a mean over patches in place of a class token."""

    def __init__(self, channels: int, size: int, classes: int, *, layers: int, heads: int, width: int) -> None:
        super().__init__()
        patch = min(16, math.ceil(size / 8))
        self.padding = -size % patch
        self.patches = nn.Conv2d(channels, width, patch, stride=patch)
        self.positions = Embedding(math.ceil(size / patch) ** 2, width)
        self.blocks = nn.ModuleList(Block(width, heads, causal=False) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        images = F.pad(images, (0, self.padding, 0, self.padding))
        x = self.patches(images).flatten(2).transpose(1, 2)  # rows, patches, width
        x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x).mean(1))
        return logits

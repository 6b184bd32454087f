"""The vision transformer (Dosovitskiy et al. 2021), with a mean over patches in place of a class token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet.zoo.models.transformer import Block, Embedding


class ViT(nn.Module):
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

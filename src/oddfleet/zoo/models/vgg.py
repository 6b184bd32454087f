"""VGG with batch normalisation (Simonyan and Zisserman 2015).

Images of up to 64 pixels get the narrow head that is usual for CIFAR; larger ones get the paper's.
"""

import math
from collections.abc import Sequence

from torch import Tensor, nn

STAGE_WIDTHS = (64, 128, 256, 512, 512)


class VGG(nn.Module):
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

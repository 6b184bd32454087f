"""A language model whose head is tied to its embedding, and holds a third of its weights.

oddfleet emulate --mbit 100 -- oddfleet bench oddfleet --model benchmarks/tied_head.py:build
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, BLOCKS = 8192, 256, 6


class TiedModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(BLOCKS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def build() -> tuple[nn.Module, object, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (16, 128))
    return TiedModel(), loss, (tokens, tokens.roll(1, 1))

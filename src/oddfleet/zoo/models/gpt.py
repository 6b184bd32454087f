"""GPT: a decoder-only transformer with learned positions and an untied head (Radford et al. 2019).

With L layers, width h, vocabulary V and length n it has L(12h² + 13h) + (2V + n + 2)h parameters.
"""

import torch
from torch import Tensor, nn

from oddfleet.zoo.models.transformer import Block, Embedding


class GPT(nn.Module):
    def __init__(self, vocabulary: int, length: int, *, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.tokens = Embedding(vocabulary, width)
        self.positions = Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, causal=True) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        """The logits of each next token, for rows of at most `length` tokens."""
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits

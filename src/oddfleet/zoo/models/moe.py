"""A decoder-only transformer whose feed-forward layers are mixtures of experts, with top-2 routing.

Lepikhin et al. 2020. With L layers, width h, E experts, vocabulary V and length n it has
L(4h² + 8h + E(8h² + 6h)) + (2V + n + 2)h parameters.
"""

import torch
from torch import Tensor, nn

from oddfleet.nn import MoE
from oddfleet.zoo.models.transformer import Attention, Embedding


class MoEBlock(Attention):
    def __init__(self, width: int, heads: int, experts: int, capacity: float | None) -> None:
        super().__init__(width, heads, causal=True)
        self.feed_forward_norm = nn.LayerNorm(width)
        empty = [nn.Sequential() for _ in range(experts)]
        self.moe = MoE(empty, width, k=2, capacity=capacity)
        # After the router, which is the order in which a model on the meta device draws its values.
        for expert in empty:
            expert.extend([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)])

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.attend(x)
        output: Tensor = x + self.moe(self.feed_forward_norm(x), mask)
        return output


class MoEGPT(nn.Module):
    def __init__(
        self,
        vocabulary: int,
        length: int,
        *,
        layers: int,
        heads: int,
        width: int,
        experts: int,
        capacity: float | None = None,
    ) -> None:
        super().__init__()
        self.tokens = Embedding(vocabulary, width)
        self.positions = Embedding(length, width)
        self.blocks = nn.ModuleList(MoEBlock(width, heads, experts, capacity) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logits of each next token. Tokens where `mask` is false go to no expert."""
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x, mask)
        logits: Tensor = self.head(self.norm(x))
        return logits

"""The layers that the transformers share: a pre-norm block, and embeddings to match."""

import torch.nn.functional as F
from torch import Tensor, nn


class Embedding(nn.Embedding):
    """Starts about as large as what a fresh block adds to it, so that neither drowns out the other."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.2)


class Attention(nn.Module):
    """The first half of a block, with 4 width² + 6 width parameters."""

    def __init__(self, width: int, heads: int, *, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def attend(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)  # rows, heads, length, -
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        output: Tensor = x + self.out(mixed.transpose(1, 2).flatten(2))
        return output


class Block(Attention):
    """Self-attention and a feed-forward layer, with 12 width² + 13 width parameters."""

    def __init__(self, width: int, heads: int, *, causal: bool) -> None:
        super().__init__(width, heads, causal=causal)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.attend(x)
        output: Tensor = x + self.down(F.gelu(self.up(self.feed_forward_norm(x))))
        return output

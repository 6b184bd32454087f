"""The built-in language models."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet.nn import MoE


class Embedding(nn.Embedding):
    """Starts about as large as what a fresh block adds to it, so that neither drowns out the other."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.2)


class Attention(nn.Module):
    """The first half of a block, with 4 width² + 6 width parameters."""

    def __init__(self, width: int, heads: int, *, causal: bool) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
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


class GPT(nn.Module):
    """GPT: a decoder-only transformer with learned positions and an untied head (Radford et al. 2019).

    With L layers, width h, vocabulary V and length n it has L(12h² + 13h) + (2V + n + 2)h parameters.
    """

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
    """A decoder-only transformer whose feed-forward layers are mixtures of experts, with top-2 routing.

    Lepikhin et al. 2020. With L layers, width h, E experts, vocabulary V and length n it has
    L(4h² + 8h + E(8h² + 6h)) + (2V + n + 2)h parameters.
    """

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


State = tuple[Tensor, Tensor]
"""Hidden and cell state, each of shape (rows, layers, width)."""


class LSTM(nn.Module):
    """An LSTM language model that carries its state from one batch to the next (Zaremba et al. 2014)."""

    def __init__(self, vocabulary: int, *, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.dropout = nn.Dropout(dropout)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, dropout=dropout)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """The logits of each next token, and the state after the last one."""
        # nn.LSTM keeps layers first in its state, whatever `batch_first` says.
        before = None if state is None else tuple(part.transpose(0, 1).contiguous() for part in state)
        x, (hidden, cell) = self.lstm(self.dropout(self.tokens(ids)), before)
        return self.head(self.dropout(x)), (hidden.transpose(0, 1), cell.transpose(0, 1))

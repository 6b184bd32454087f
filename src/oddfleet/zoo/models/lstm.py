"""An LSTM language model that carries its state from one batch to the next (Zaremba et al. 2014)."""

from torch import Tensor, nn

State = tuple[Tensor, Tensor]
"""Hidden and cell state, each of shape (rows, layers, width)."""


class LSTM(nn.Module):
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

"""Models that each hold one way to go wrong when a batch is split."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Language(nn.Module):
    """Its embedding is also its output layer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(11, 6), nn.Linear(6, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.mix(self.embedding(ids).cumsum(1)).tanh())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.rare, self.never = nn.Linear(4, 2), nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x, flagged):
        y = self.always(x)
        return y + self.rare(x) * flagged[:, None] if flagged.any() else y


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.temperature = nn.Linear(4, 3), nn.Linear(2, 3), nn.Parameter(torch.tensor(0.5))

    def forward(self, x, y):
        return F.normalize(self.left(x)), F.normalize(self.right(y)), self.temperature.exp()


class NormAndActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.BatchNorm2d(1),
        nn.Conv2d(1, 3, 2, padding=1, bias=False),
        NormAndActivation(3, momentum=None),
        nn.Conv2d(3, 2, 2, bias=False),
        nn.SyncBatchNorm(2, affine=False),
        nn.Flatten(),
        nn.Linear(8, 5, bias=False),
        nn.BatchNorm1d(5, track_running_stats=False),
        nn.Linear(5, 2),
    ).to(memory_format=torch.channels_last)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 5, num_layers=2, batch_first=True), nn.Linear(5, 2)

    def forward(self, x, carry):
        state = carry and tuple(part.transpose(0, 1).contiguous() for part in carry)
        y, state = self.lstm(x[..., None], state)
        return self.head(y[:, -1]), tuple(part.transpose(0, 1) for part in state)


class Bookkeeping(nn.Module):
    """Buffers that follow the calls, a mean over rows, a sum over rows, and the weights."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))
        self.register_buffer("calls", torch.tensor(0), persistent=False)
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        y = self.layer(x - self.centre) * (1 + self.calls / 8)
        self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        self.seen += len(x)
        return y


class Recomputed(nn.Module):
    """One layer, twice, in reentrant checkpoints: its gradient arrives twice in one backward pass."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True).tanh()
        return self.last(x)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 3, sparse=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.table((x.abs() * 9).long()).mean(1))


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.real, self.weight = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 2, dtype=torch.complex128))

    def forward(self, x):
        return (torch.fft.fft(self.real(x)) @ self.weight).abs()

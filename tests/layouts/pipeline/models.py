"""Models that each hold one way to go wrong when a graph is cut."""

import torch
import torch.nn.functional as F
from torch import nn

from tests import toy


def deep(layers=4):
    torch.manual_seed(0)
    middle = [module for _ in range(layers - 2) for module in (nn.Linear(6, 6), nn.Tanh())]
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), *middle, nn.Linear(6, 2)).double()


class Skips(nn.Module):
    """Several tensors cross each cut, integers too, and one crosses all of them."""

    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv1d(1, 3, 2, padding=1), nn.Conv1d(3, 3, 3, padding=1, groups=3)
        self.up, self.head = nn.Conv1d(6, 2, 1, bias=False), nn.Linear(2, 2)

    def forward(self, x):
        first = self.down(x[:, None])
        order = first.argsort(-1)
        y = self.up(torch.cat([self.middle(first).relu_(), first], 1).gather(-1, order.repeat(1, 2, 1)))
        y += first.mean(1, keepdim=True)
        return self.head(y.mean(-1)) + x[:, :2]


class Tied(nn.Module):
    """Its first weight comes back transposed at the end, past a frozen layer and one that gets no gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.watching, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.frozen(self.first(x).tanh())
        y = self.last(y + self.watching(y).detach())
        return (y @ self.first.weight.T + F.linear(y, self.frozen.weight))[:, :2]


def twice(model, batch):
    return F.mse_loss(model(batch[0]), batch[1]) + F.mse_loss(model(-batch[0]), model(2 * batch[0]))


def masked(model, batch):
    chosen = batch[1][:, 0] > 0
    return F.mse_loss(model(batch[0])[chosen], batch[1][chosen]), chosen.sum()


def few_rows(step):
    return toy.batch(step, [2, 1, 9, 3][step])


class Offset(nn.Module):
    """Autograd hands its offset the very gradient that the linear layer's W reads later. One weight has a hook."""

    def __init__(self):
        super().__init__()
        self.layers, self.offset = deep(), nn.Parameter(torch.zeros(2))
        self.layers[2].weight.register_hook(torch.triu)

    def forward(self, x):
        return self.layers(x) + self.offset.unsqueeze(0)


def frozen_for_a_term(model, batch):
    model[-1].requires_grad_(False)
    term = model(batch[0]).square().mean()
    model[-1].requires_grad_(True)
    return term + toy.loss(model, batch)

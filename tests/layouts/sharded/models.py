"""Models that each hold one way to go wrong when their weights come and go."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import toy


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.layer(self.norm(x)).tanh()


class Stack(nn.Module):
    def __init__(self, width=6, depth=3):
        super().__init__()
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x, order=None):
        x = self.first(x)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        return self.last(x)


def stack(*sizes):
    torch.manual_seed(0)
    return Stack(*sizes).double()


class Routed(Stack):
    """Rows choose their blocks, with a BatchNorm in between if `normed`."""

    def __init__(self, normed=False):
        super().__init__(depth=4)
        self.between = nn.BatchNorm1d(6) if normed else nn.Identity()

    def forward(self, x, routes):
        x = self.first(x)
        for index, block in enumerate(self.blocks):
            if (chosen := routes == index).any():
                x = x + block(x) * chosen[:, None]
            x = self.between(x) if index == 1 else x
        return self.last(x)


def normed_routed():
    return Routed(normed=True)


def routed_batch(step):
    routes = [[0] * 12, [0] * 9 + [1, 2, 2], [3] + [1] * 11, [2] * 6 + [0] * 6][step]
    return *toy.batch(step), torch.tensor(routes)


def routed_loss(model, batch):
    return F.mse_loss(model(batch[0], batch[2]), batch[1])


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Meddling(Stack):
    """Uses weights outside their modules, as views, through a function of its own, and shares one between blocks."""

    def __init__(self):
        super().__init__()
        self.blocks[2].layer.weight = self.blocks[0].layer.weight

    def forward(self, x):
        early = self.blocks[1].layer.weight.T[:4]
        x = _Scale.apply(self.first(x) + x @ early, self.blocks[2].norm.weight)
        x = self.blocks[0](self.blocks[1].forward(self.blocks[0](x)))
        x = F.linear(self.blocks[2](x), torch.cat([self.blocks[1].layer.weight.detach()[:3], early[:3]]))
        return self.last(x)


def decayed_loss(model, batch):
    return toy.loss(model, batch) + 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def inner_gradient_loss(model, batch):
    """The gradient that it takes must not count as the step's."""
    slopes = torch.autograd.grad(
        model.blocks[0](model.first(batch[0].new_ones(1, batch[0].shape[1]))).sum(),
        [*model.blocks[0].parameters()],
        create_graph=True,
    )
    return toy.loss(model, batch) + 0.1 * sum(slope.square().sum() for slope in slopes)


def toggling_loss(model, batch):
    """As a GAN's loss does, it freezes a part for one of its terms."""
    first = toy.loss(model, batch)
    model.last.requires_grad_(False)
    second = model(batch[0]).square().mean()
    model.last.requires_grad_(True)
    return first + second


class Checkpointed(Stack):
    """Each block's frozen norm is needed after all of its gradients are ready."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.norm.requires_grad_(False)

    def forward(self, x):
        return self.last(checkpoint(nn.Sequential(*self.blocks), self.first(x), use_reentrant=False))


def reordered_batch(step):
    return *toy.batch(step), [(0, 1, 2), (2, 1, 0), (1,), (1, 0, 2, 0)][step]


def reordered_loss(model, batch):
    return F.mse_loss(model(batch[0], batch[2]), batch[1])


def nothing(*_):
    pass

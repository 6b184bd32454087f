"""A small float64 regression, for tests in which the model doesn't matter."""

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet


def model(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 2)).double()


def batch(step=0, rows=12):
    generator = torch.Generator().manual_seed(step)
    return tuple(torch.randn(rows, width, generator=generator, dtype=torch.float64) for width in (4, 2))


def dataset(rows):
    return torch.utils.data.TensorDataset(*batch(rows=rows))


def loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def trainer(net=None, loss=loss, optimizer=sgd, layout="data", **options):
    """Without `shares` they are measured, and on a busy machine a rank may get no rows."""
    net = model() if net is None else net
    return oddfleet.Trainer(net, optimizer(net), loss, layout=layout, **options)


def plain(net, batches, loss=loss, optimizer=sgd):
    """Train in plain PyTorch, and return the losses."""
    stepper, losses = optimizer(net), []
    for each in batches:
        stepper.zero_grad()
        (value := loss(net, each)).backward()
        stepper.step()
        losses.append(value.item())
    return losses


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False, equal_nan=True)


def snapshot(net):
    return {name: tensor.clone() for name, tensor in net.state_dict().items()}

"""Under `data`, torch.compile makes the graphs that it makes in one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import toy
from tests.ranks import distributed


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())

    def forward(self, x):
        return x + self.layers(x)


def resnet(how, graphs, backend):
    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch._dynamo.reset()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 4, 3), Block(), Block(), nn.Flatten(), nn.Linear(16, 3)).double()
    settings = {"backend": counting, "fullgraph": True}
    if how == "blocks":
        net[1], net[2] = (torch.compile(block, **settings) for block in net[1:3])
    if how == "in place":
        net.compile(**settings)
    return torch.compile(net, **settings) if how == "whole" else net, torch.compile(
        loss, **settings
    ) if how == "loss" else loss


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def images(rows):
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 1, 4, 4, generator=generator).double(), torch.randint(3, (rows,), generator=generator)


@pytest.mark.parametrize(
    ("ways", "backend", "shares"),
    [
        (("whole",), "eager", (2, 1)),
        pytest.param(("blocks", "in place", "loss"), "eager", (2, 1), marks=pytest.mark.thorough),
        pytest.param(("whole", "blocks"), "aot_eager", (1, 0), marks=pytest.mark.thorough),
        pytest.param(("whole",), "inductor", (2, 1), marks=pytest.mark.thorough),
    ],
)
@distributed(2)
def test_a_resnet_has_no_more_graphs_whatever_its_shares(ways, backend, shares):
    batches = [images(rows) for rows in (12, 15, 9, 21, 18)]  # So each rank's rows change in every step.
    for how in ways:
        alone, ours = [], []
        reference, function = resnet(how, alone, "eager")
        expected = toy.plain(reference, batches, function)
        net, function = resnet(how, ours, backend)
        with toy.trainer(net, function, shares=shares) as trainer:
            toy.assert_close([trainer.step(batch).loss for batch in batches], expected)
        toy.assert_close(net.state_dict(), reference.state_dict())
        assert len(ours) <= len(alone) + (0 in shares), how  # Dynamo treats a single row apart.

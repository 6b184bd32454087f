"""Running hand-picked programs for a function of weights, and comparing them with the function itself."""

import functools
import math

import torch
from torch import nn

from oddfleet.comm.transfer import Uneven
from oddfleet.data.batch import read_batch
from oddfleet.data.loss import Objective
from oddfleet.data.trees import tensors_in
from oddfleet.graph.capture import capture
from oddfleet.layouts.spmd.calls import read_graph
from oddfleet.layouts.spmd.cost import ideal_collectives
from oddfleet.layouts.spmd.lower import cut_of, lower
from oddfleet.layouts.spmd.problem import FULL, WHOLE, FleetFigures, Prices
from oddfleet.layouts.spmd.rules.table import Surroundings

CPU = torch.device("cpu")


def prices_for(ratios, padding="exact"):
    ranks = len(ratios["rows"])
    return Prices(FleetFigures((1e9,) * ranks, (math.inf,) * ranks, ideal_collectives(ranks, 1000, 0), padding), ratios)


@functools.cache
def multipliers(shape):
    """Every element counts differently."""
    return torch.arange(math.prod(shape)).view(shape).double().cos()


def scalar(outputs):
    terms = [(y * multipliers(y.shape)).sum() for y in tensors_in([outputs])]
    return torch.stack(terms).sum()


class Subject(nn.Module):
    def __init__(self, function, shapes, rows=None):
        """With `rows`, the function gets those first."""
        super().__init__()
        draw = torch.Generator().manual_seed(0)
        self.function, self.rows = nn.Module(), rows
        self.function.forward = function
        self.weights = nn.ParameterList(torch.randn(shape, generator=draw, dtype=torch.float64) for shape in shapes)
        self.norm = nn.BatchNorm1d(4, affine=False).double() if hasattr(function, "buffers") else nn.Identity()
        self.batch = read_batch(torch.zeros(1) if rows is None else rows)
        self.start = [buffer.clone() for buffer in self.buffers()]
        loss = self(self.batch.tree)
        self.expected = self._flat(loss, torch.autograd.grad(loss, list(self.weights), materialize_grads=True))
        self.graph = capture(Objective(self, lambda model, x: model(x), CPU, None), self.batch, self.batch.held, 0)
        self.calls = read_graph(self.graph)

    def forward(self, x):
        statistics = list(self.norm.buffers())[:2]
        return scalar(self.function(*[x] * (self.rows is not None), *self.weights, *statistics))

    def check(self, group, shardings, homes, prices, label):
        for buffer, start in zip(self.buffers(), self.start, strict=True):
            buffer.copy_(start)
        uneven, me, shards, cuts = Uneven(group), group.rank, {}, {}
        for name, weight in self.named_parameters():
            if (at := homes.get(name, WHOLE)).units:
                cuts[name] = cut_of(weight.shape, at, prices)
            shards[name] = (cuts[name].take(weight, me) if at.units else weight).detach().requires_grad_()
        bound = self.graph.bind(self.batch, self.batch.held, CPU)
        sources = [shards[x.parameter] if x.parameter else bound[x.value.index] for x in self.calls.sources]
        with torch.enable_grad():
            (term,) = lower(self.calls, shardings, homes, prices, Surroundings(uneven, group))(*sources)
        gradients = torch.autograd.grad(term, list(shards.values()), materialize_grads=True)
        terms = [
            cuts[name].pad(gradient, me) if name in cuts else gradient / (group.size if homes.get(name) == FULL else 1)
            for name, gradient in zip(shards, gradients, strict=True)
        ]
        got = uneven.all_reduce(self._flat(term, terms, group.size))
        torch.testing.assert_close(got, self.expected, rtol=1e-9, atol=1e-9, msg=lambda text: f"{label}\n{text}")

    def _flat(self, loss, gradients, copies=1):
        buffers = [buffer.double() / copies for buffer in self.buffers()]
        return torch.cat([tensor.detach().flatten() for tensor in [loss, *gradients, *buffers]])

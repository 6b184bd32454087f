"""Random small graphs, each under random valid programs: all are exact."""

import random

import pytest
import torch
import torch.nn.functional as F

from oddfleet.comm.connect import connect
from oddfleet.config.options import SPMD
from oddfleet.layouts.spmd.cost import Weight, cost_model
from oddfleet.layouts.spmd.planning import Planning
from oddfleet.layouts.spmd.problem import AXES, moves
from tests.layouts.spmd.running import Subject, prices_for
from tests.ranks import on_ranks

ROWS, LENGTH, WIDTH = 5, 3, 8
GRAPHS, PROGRAMS = 10, 3


class Clipped(torch.autograd.Function):
    """Its backward is not linear."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.3, 0.3)


def attention(x, _, fused):
    q, k, v = (part.view(ROWS, LENGTH, 4, 2).transpose(1, 2) for part in F.linear(x, fused).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).contiguous().view(x.shape)


def gated(x, _, up, down):
    gate, value = (x @ up).chunk(2, -1)
    return torch.addmm(down[0], (F.silu(gate) * value).flatten(0, 1), down).view(x.shape)


def assigned(x, other):
    """Writes through a view, so the tensor is pinned."""
    y = x * 2
    before = y + 1
    y[:, 0] = other[:, 1]
    return y + before


def hooked(x, _):
    (y := x * 2).register_hook(lambda gradient: gradient.clamp(-0.3, 0.3))
    return y.cos()


def straight_through(x, _):
    y = x * 3
    with torch.no_grad():
        y.round_()
    return y


# Each takes two earlier tensors, and weights of these shapes.
LAYERS = [
    (lambda x, _, w, b: F.linear(x, w, b).tanh(), (WIDTH, WIDTH), (WIDTH,)),
    (lambda x, y, w: F.linear(x, w) / 3 + F.linear(y, w.T) / 3, (WIDTH, WIDTH)),
    (attention, (3 * WIDTH, WIDTH)),
    (gated, (WIDTH, 12), (6, WIDTH)),
    (lambda x, _, w, b: F.layer_norm(x, (WIDTH,), w, b), (WIDTH,), (WIDTH,)),
    (lambda x, _, w: F.conv1d(x.mT, w, padding=1).mT / 4, (WIDTH, WIDTH, 3)),
    (lambda x, y, w: (x * w).add_(y).relu_(), (1, LENGTH, 1)),
    (lambda x, y: x - y.mean(0) + y.sum(-1, keepdim=True) / 8,),
    (lambda x, y: (x @ y.mT).softmax(-1) @ y,),
    (lambda x, y: torch.cat([x[..., :4], -y[..., 4:]], -1),),
    (lambda x, y, table: F.embedding(y.argmax(-1), table) + x, (WIDTH, WIDTH)),
    (lambda x, y: x * F.cross_entropy(y.flatten(0, 1), x.argmax(-1).flatten()) / 2,),
    (lambda x, _: Clipped.apply(x),),
    (assigned,),
    (hooked,),
    (straight_through,),
]


def random_subject(draw):
    layers = [LAYERS[0], *draw.sample(LAYERS, 5)]
    others = [draw.randint(min(number, 1), number) for number in range(len(layers))]

    def function(x, *weights):
        tensors, waiting = [x], iter(weights)
        for (layer, *shapes), other in zip(layers, others, strict=True):
            tensors.append(layer(tensors[-1], tensors[other], *(next(waiting) for _ in shapes)))
        return tensors[-1]

    rows = torch.randn(ROWS, LENGTH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return Subject(function, [shape for _, *shapes in layers for shape in shapes], rows)


def check_all():
    """Returns the moves that occurred."""
    seen = set()
    with connect() as group, group.call("a test"):
        for seed in range(GRAPHS):
            subject = random_subject(draw := random.Random(seed))
            weights = {
                name: Weight(p.shape, p.nbytes, True, 2 * p.nbytes, True) for name, p in subject.named_parameters()
            }
            priced = cost_model(
                subject.calls, Planning(SPMD(), weights, False).shardings(subject.calls, ROWS), weights, SPMD()
            )
            for _ in range(PROGRAMS):
                picks = tuple(draw.randrange(len(choice.options)) for choice in priced.problem.choices)
                ratios = {axis: draw.choice([(3, 1, 0), (0, 0, 1), (1, 2, 2)]) for axis in AXES}
                shardings, homes = priced.chosen(picks), priced.placements(picks)
                prices = prices_for(ratios, draw.choice(["padded", "exact"]))
                subject.check(
                    group, shardings, homes, prices, f"{seed}: {[(c.label, str(w)) for c, w in shardings.items()]}"
                )
                made = {
                    y.tensor: at
                    for call, sharding in shardings.items()
                    for y, at in zip(call.outputs, sharding.outputs, strict=True)
                }
                for call, sharding in shardings.items():
                    for x, at in zip(call.inputs, sharding.inputs, strict=True):
                        seen |= {move for move, _, _ in moves(made.get(x.tensor, at), at)}
    return seen


@pytest.mark.thorough
def test_any_valid_program_is_exact():
    assert len(on_ranks(3, check_all)[0]) == 9

"""`MoE` and `Routing` in one process, against the formulas written out token by token."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import oddfleet
from oddfleet.nn import MoE, Routing
from tests import toy


def layer(experts=4, k=2, **options):
    torch.manual_seed(0)
    modules = [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2 + e), nn.Linear(2 + e, 3)) for e in range(experts)]
    return MoE(modules, 3, k, **options).double()


def tokens(*shape):
    return torch.randn(*shape, 3, dtype=torch.float64, requires_grad=True)


def by_hand(moe, x, mask):
    """The output, the loss of the router, and the fraction of the choices that is dropped."""
    logits, live = moe.router(x), mask.nonzero().flatten().tolist()
    experts, probabilities = len(moe.experts), logits.softmax(1)
    room = math.ceil(moe.capacity * moe.k * len(live) / experts) if moe.capacity else math.inf
    out, loads = [torch.zeros(3, dtype=x.dtype)] * len(x), [0] * experts
    for choice in range(moe.k):
        for token in live:
            weights, chosen = probabilities[token].topk(moe.k)
            loads[expert := int(chosen[choice])] += 1
            if loads[expert] <= room:
                weight = weights[choice] / (weights.sum() if moe.k > 1 else 1)
                out[token] = out[token] + weight * moe.experts[expert](x[token].clone())
    balance = experts * sum(load / sum(loads) * probabilities[live, e].mean() for e, load in enumerate(loads))
    loss = moe.balance * balance + moe.z_loss * logits[live].logsumexp(1).square().mean()
    return torch.stack(out), loss, sum(max(load - room, 0) for load in loads) / sum(loads)


def gradients(moe, x, out, loss):
    return torch.autograd.grad(out.sin().sum() + loss, [x, *moe.parameters()], allow_unused=True)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(1, 5), st.sampled_from([None, 0.25, 1, 1.5]), st.lists(st.booleans(), max_size=9))
def test_it_follows_the_formulas(experts, k, capacity, mask):
    moe, mask = layer(experts, min(k, experts), capacity=capacity, z_loss=0.1), torch.tensor([True, *mask])
    x = tokens(len(mask))
    with Routing(moe) as routing:
        out = moe(x, mask)
    expected, loss, dropped = by_hand(moe, x, mask)
    toy.assert_close((out, routing.loss, routing.metrics["dropped"]), (expected, loss, dropped))
    # An expert that got no token has no gradient.
    toy.assert_close(gradients(moe, x, out, routing.loss), gradients(moe, x, expected, loss))


def test_the_metrics_give_each_experts_load():
    model = nn.Sequential(layer(), layer(2, k=1))
    with torch.no_grad():
        model[0].router.weight.copy_(torch.tensor([3.0, 0, 2, 1])[:, None])
    with Routing(model) as routing:
        assert model(tokens(2, 5).abs()).shape == (2, 5, 3)
    assert [routing.metrics[f"load/0/{expert}"] for expert in range(4)] == [0.5, 0, 0.5, 0]
    assert routing.metrics["load/1/0"] + routing.metrics["load/1/1"] == pytest.approx(1)
    assert routing.metrics["balance"] > 1
    copy.deepcopy(model)  # No graph stays behind on the layers.


def test_the_balance_loss_evens_out_the_load():
    moe, x = layer(k=1, balance=1), tokens(256).detach() + 2
    optimizer, busiest = torch.optim.Adam(moe.router.parameters(), 0.03), []
    for _ in range(60):
        optimizer.zero_grad()
        with Routing(moe) as routing:
            moe(x)
        routing.loss.backward()
        optimizer.step()
        busiest.append(max(routing.metrics[f"load/moe/{expert}"] for expert in range(4)))
    assert busiest[0] > 0.5
    assert busiest[-1] < 0.35


def test_nothing_is_dropped_in_eval_mode():
    x = tokens(9)
    toy.assert_close(layer(capacity=0.1).eval()(x), layer().eval()(x))


def test_padding_may_hold_anything_and_be_everything():
    moe = layer()
    with Routing(moe) as routing:
        out = moe(tokens(2) * math.nan, torch.zeros(2))
    (out.sum() + routing.loss).backward()
    assert not any(each.any() for each in (out, routing.loss, moe.router.weight.grad))


def test_experts_may_change_the_width():
    assert MoE([nn.Linear(3, 5)], 3, 1, balance=0, out_width=5)(torch.ones(2, 3)).shape == (2, 5)


def test_it_keeps_the_inputs_dtype_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(balance=0).float()(torch.ones(2, 3)).dtype == torch.float32


def test_a_checkpoint_keeps_the_balance_loss_or_says_that_it_cannot():
    moe, x, found = layer(capacity=1), tokens(7), []
    for run in (moe, lambda x: checkpoint(moe, x, use_reentrant=False)):
        with Routing(moe) as routing:
            out = run(x)
        found.append(gradients(moe, x, out, routing.loss))
    toy.assert_close(*found)
    with Routing(moe) as routing:
        checkpoint(moe, x, use_reentrant=True)
    with pytest.raises(oddfleet.Error, match="use_reentrant=False"):
        _ = routing.loss


class _WithLoss(nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.moe = moe

    def forward(self, x):
        with Routing(self) as routing:
            out = self.moe(x)
        return out, routing.loss


def test_a_captured_graph_serves_any_routing():
    model, x = _WithLoss(layer(capacity=1)), tokens(6)
    graph = torch.export.export(model, (tokens(6),), strict=False).module()
    toy.assert_close(graph(x), model(x))


def test_training_without_the_balance_loss_warns():
    with pytest.warns(UserWarning, match="routing.loss"):
        layer()(tokens(2))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: MoE([], 3), "no experts"),
        (lambda: MoE(8, 3), "no experts"),
        (lambda: layer(2, k=3), "k is 3, above its number of experts, 2"),
        (lambda: layer(k=0), "k must be"),
        (lambda: layer(capacity=0), "capacity must be"),
        (lambda: layer(balance=-1), "balance"),
        (lambda: layer(balance=0)(torch.ones(3, 2)), r"x \[..., 3\]"),
        (lambda: layer(balance=0)(tokens(2), torch.ones(3)), "mask"),
        (lambda: MoE([nn.Linear(3, 5)], 3, 1, balance=0)(torch.ones(2, 3)), "out_width"),
        (lambda: Routing(nn.Linear(1, 1)), "no experts in this Linear"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(oddfleet.Error, match=words):
        mistake()

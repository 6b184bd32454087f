"""A graph, run whole, gives the loss and the gradients that the loss itself gives."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import oddfleet
from oddfleet.data.batch import read_batch
from oddfleet.data.loss import DefaultLoss, Objective, as_loss
from oddfleet.graph import tracer
from oddfleet.graph.capture import capture
from oddfleet.graph.ir import Replay
from tests import toy
from tests.exactness.table import JOBS

CPU = torch.device("cpu")


def captured(model, loss, batch, dtype=None, seed=0):
    rows = read_batch(batch)
    return capture(Objective(model, loss or DefaultLoss(), CPU, dtype), rows, range(rows.samples), seed)


def replayed(graph, model, batch):
    rows, parameters = read_batch(batch), dict(model.named_parameters())
    tensors = graph.bind(rows, range(rows.samples), CPU)
    tensors |= {v.index: parameters[v.source.name] for v in graph.sources if v.source.kind == "parameter"}
    Replay(graph.nodes, graph.results, CPU)(tensors, {})
    return tensors[graph.result.mean.index]


def with_gradients(model, mean):
    model.zero_grad()
    mean.backward()
    return mean.detach(), {name: p.grad for name, p in model.named_parameters()}


def assert_same(model, loss, batch, dtype=None, tolerance=1e-12):
    got = with_gradients(model, replayed(captured(model, loss, batch, dtype), model, batch))
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        mean = as_loss((loss or DefaultLoss())(model, batch)).mean
    toy.assert_close(got, with_gradients(model, mean), tolerance)


@pytest.mark.parametrize("name", ["gpt2", "llama with gradient checkpointing", "masked bert", "t5", "vit"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_models_of_transformers(name, dtype):
    job = JOBS[name]
    assert_same(job.model(), None, job.batch(1) | _pixels(job), dtype, 2e-2 if dtype else 1e-5)


def _pixels(job):
    return {key: value.float() for key, value in job.batch(1).items() if value.is_floating_point()}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


reverse = Reversal.apply


class Inherited(Reversal):
    pass


class Halved(Reversal):
    @classmethod
    def apply(cls, x):
        return super().apply(x / 2, 0.5)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(x, weight, slope=3.0):
        return x.mul_(2), reverse(weight, 1.0)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])
        ctx.save_for_backward(inputs[1])
        ctx.slope = inputs[2]

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.slope, second * ctx.saved_tensors[0], None


def doubled(model, batch, **options):
    output = model(batch[0])
    _, bias = Doubling.apply(output, model[2].bias, **options)
    return F.mse_loss(output + bias, batch[1])


@torch.library.custom_op("oddfleet_tests::steep", mutates_args=())
def steep(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


steep.register_fake(torch.empty_like)
steep.register_autograd(lambda _, gradient: gradient * 5)


def passed_through(model, batch):
    hidden, bias = checkpoint(lambda *given: given, model[0](batch[0]), model[0].bias, use_reentrant=True)
    return model[2](hidden * bias).mean()


def filled_in_place(model, batch):
    out = torch.zeros(len(batch[0]), 4, dtype=torch.float64)
    left = out[:, :2]
    left += model(batch[0] * 2).relu_()
    out[:, 2:] = model(batch[0])
    return out.unsqueeze_(1).transpose_(0, 2)[1:].square().mean()


def hooked(model, batch):
    output = model(batch[0])
    output.register_hook(lambda gradient: gradient * 3)
    return F.mse_loss(output, batch[1])


def without_gradient(model, batch):
    with torch.no_grad():
        target = model(-batch[0])
    return F.mse_loss(model(batch[0]), target + model[0].weight.data.sum() + model(batch[0]).detach())


LOSSES = {
    "an autograd function": lambda m, b: F.mse_loss(m[2](reverse(m[1](m[0](b[0])), 0.5)), b[1]),
    "one that inherits": lambda m, b: Inherited.apply(m(b[0]), 2.0).exp().mean() + reverse(m(b[0]), 3.0).mean(),
    "one with its own apply": lambda m, b: F.mse_loss(Halved.apply(m(b[0])), b[1]),
    "one in place, with setup_context": doubled,
    "one in a checkpoint": lambda m, b: checkpoint(doubled, m, b, use_reentrant=False),
    "one that decides a branch": lambda m, b: m(b[0]).mean() * (2 if reverse(b[1], 1.0).sum() > 0 else 3),
    "a forward that is merely called": lambda m, b: Reversal.forward(SimpleNamespace(), m(b[0]), 2.0).mean(),
    "a custom operator": lambda m, b: F.mse_loss(steep(m(b[0])), b[1]),
    "a checkpoint that returns its arguments": passed_through,
    "writes in place": filled_in_place,
    "a hook": hooked,
    "no_grad, detach and .data": without_gradient,
    "rows picked by the batch": lambda m, b: m(b[0])[b[1][:, 0] > 0].square().mean(),
    "a branch on the batch": lambda m, b: m(b[0]).mean() * (2 if b[1].sum() > 0 else 3) / int((b[1] > 0).sum()),
    "lists and arrays of the batch": lambda m, b: m(b[0]).mean() * b[1].tolist()[0][0] * float(b[1].numpy().max()),
    "new tensors": lambda m, b: (m(b[0]) * torch.tensor([1.0, 2.0]).add_(1) + torch.arange(2)).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_what_losses_do(name):
    assert_same(toy.model(), LOSSES[name], toy.batch())


def test_an_autograd_function_with_a_keyword():
    def loss(model, batch):
        return doubled(model, batch, slope=7.0)

    try:
        loss(toy.model(), toy.batch())
    except TypeError as error:
        if "keyword" not in str(error):
            raise
        pytest.skip("this torch's autograd functions take no keywords")
    assert_same(toy.model(), loss, toy.batch())


def test_a_torch_that_hides_its_autograd_functions_is_refused(monkeypatch):
    monkeypatch.setattr(tracer, "BackwardCFunction", type("NeverMade", (), {}))
    with pytest.raises(oddfleet.Error, match=r"under torch 2.*data or sharded"):
        captured(toy.model(), toy.loss, toy.batch())


def test_a_graph_that_read_the_rows_says_so():
    assert captured(toy.model(), LOSSES["a branch on the batch"], toy.batch()).of_these_samples
    assert not captured(toy.model(), LOSSES["new tensors"], toy.batch()).of_these_samples


def test_the_key_follows_python_values_and_shapes():
    model, settings = toy.model(), {"weight": 1.0}

    def graph(rows=12, step=0):
        return captured(model, lambda m, b: toy.loss(m, b) * settings["weight"], toy.batch(step, rows))

    first, shorter = graph(), graph(rows=5)
    assert first.key == graph(step=1).key != shorter.key
    settings["weight"] = 2.0
    assert first.key != graph().key


def test_what_decides_a_branch_is_drawn_once_and_from_the_seed():
    def loss(model, batch):
        drawn = torch.rand([], dtype=torch.float64)
        return model(batch[0]).mean() * 0 + (drawn if drawn < 0.5 else -drawn) + 0 * random.random()

    model, batch = toy.model(), toy.batch()
    means = [replayed(captured(model, loss, batch, seed=seed % 8), model, batch).item() for seed in range(16)]
    assert means[:8] == means[8:]
    assert len(set(means)) == 8
    assert all(0 <= mean < 0.5 or mean <= -0.5 for mean in means)


def test_a_random_mask_differs_between_the_parts_of_a_batch():
    objective = Objective(toy.model(), lambda m, b: m(b[0])[torch.rand(len(b[0])) < 0.5].mean(), CPU, None)
    graphs = [capture(objective, read_batch(toy.batch(rows=24)), rows, 0) for rows in (range(12), range(12, 24))]
    assert graphs[0].of_these_samples
    assert not torch.equal(*(tensor for graph in graphs for tensor in graph.tensors.values()))


class Caching(nn.Linear):
    mask = None

    def __init__(self):
        super().__init__(4, 2, dtype=torch.float64)
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if self.mask is None:
            self.mask, self.table = torch.ones(4).cumsum(0), torch.arange(2.0).exp()
        return super().forward(x * self.mask) * self.table


def test_a_table_that_the_model_caches_serves_later_captures_and_real_calls():
    model = Caching()
    captured(model, toy.loss, toy.batch())
    assert_same(model, toy.loss, toy.batch())


def test_checkpointed_regions_are_marked():
    for name in ("llama with gradient checkpointing", "lora with reentrant checkpointing"):
        graph = captured(JOBS[name].model(), None, JOBS[name].batch(0))
        inside = {node.region is not None for node in graph.nodes if ".mlp" in node.module}
        assert inside == {True}
        assert graph.nodes[-1].region is None


def branching(model, batch):
    output = model(batch[0])
    return output.mean() if output.sum() > 0 else output.max()


def packing(model, batch):
    return nn.utils.rnn.pack_padded_sequence(model(batch[0])[..., None], [2] * 6 + [1] * 6, True).data.mean()


def clamping(model, batch):
    model[0].weight.data.clamp_(-1, 1)
    return toy.loss(model, batch)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (branching, r"(?s)depends on the model's parameters.*test_trace.py.*if output.sum\(\) > 0.*data and sharded"),
        (lambda m, b: (y := m(b[0]))[y > 0].mean(), "decides a shape"),
        (lambda m, b: oddfleet.Loss(y := toy.loss(m, b), metrics={"it": y.item()}), r"without .item\(\)"),
        (JOBS["batch norm under a gradient penalty"].loss, "takes a gradient itself.*torch.autograd.grad"),
        (packing, r"(?s)packs sequences.*pack_padded_sequence.*padded rows.*data and sharded"),
        (clamping, "changes the parameter 0.weight"),
    ],
)
def test_what_cannot_be_captured_is_refused_and_leaves_no_trace(loss, words):
    model = toy.model()
    before = toy.snapshot(model)
    with pytest.raises(oddfleet.Error, match=words):
        captured(model, loss, toy.batch())
    toy.assert_close(model.state_dict(), before, 0)
    assert_same(model, toy.loss, toy.batch())

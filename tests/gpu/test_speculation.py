"""A pipeline on GPUs runs the last step's graph while it captures this step's, and is exact all the same."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from oddfleet.layouts.pipeline.runtime import ScheduleRunner
from tests import toy
from tests.ranks import distributed, rank

LAYOUT = "pipeline:stages=captured,microbatches=4"
STEPS = 8
CHANGE = 6


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def train(build, make_loss, batch_of, change, events):
    """Checks a run against one process. Returns for each step whether a pass began before the loss was called."""
    runs = []
    for is_plain in (True, False):
        model, settings = build(), SimpleNamespace(changed=False, scale=torch.ones((), dtype=torch.float64))
        optimizer, losses, were_ahead = sgd(model), [], []

        def loss(model, batch, inner=make_loss(settings)):  # noqa: B008
            events.append("loss")
            return inner(model, batch)

        trainer = None if is_plain else oddfleet.Trainer(model, optimizer, loss, layout=LAYOUT, shares=(1, 1))
        for step in range(STEPS):
            events.clear()
            if step == CHANGE:
                change(settings)
            if trainer:
                losses.append(trainer.step(batch_of(step)).loss)
            else:
                optimizer.zero_grad()
                (value := loss(model, batch_of(step))).backward()
                optimizer.step()
                losses.append(value.item())
            were_ahead.append(events[0] == "passes")
        if trainer:
            trainer.close()
        runs.append((losses, model.state_dict()))
    toy.assert_close(*runs)
    return were_ahead


def watch_passes():
    events, run = [], ScheduleRunner.__call__

    def watched(*args):
        events.append("passes")
        run(*args)

    ScheduleRunner.__call__ = watched
    return events


def flip(settings):
    settings.changed = True


def replace_scale(settings):
    settings.scale = settings.scale * 3


CHANGES = {
    "a number": (lambda s: lambda model, batch: toy.loss(model, batch) * (3 if s.changed else 1), flip),
    "a branch": (lambda s: lambda m, batch: (F.l1_loss if s.changed else F.mse_loss)(m(batch[0]), batch[1]), flip),
    "a shape": (lambda s: lambda m, batch: m(batch[0][:, None].expand(-1, 1 + s.changed, -1)).square().mean(), flip),
    "a constant": (lambda s: lambda model, batch: toy.loss(model, batch) * s.scale, replace_scale),
}


def assert_changes_take_effect_at_once(is_gpu):
    events = watch_passes()
    for name, (make_loss, change) in CHANGES.items():
        were_ahead = train(toy.model, make_loss, toy.batch, change, events)
        assert were_ahead[CHANGE - 1] == is_gpu, name
        assert not were_ahead[-1], name


@distributed("cuda:0,cuda:1")
def test_a_change_takes_effect_in_its_own_step():
    assert_changes_take_effect_at_once(is_gpu=True)


@distributed("cuda:0,cpu")
def test_a_change_takes_effect_where_only_one_stage_has_assumed_the_graph():
    assert_changes_take_effect_at_once(is_gpu=rank() == 0)


@distributed("cuda:0,cuda:1")
def test_a_stale_graph_never_gets_an_index_that_it_has_not_seen():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)).double()

    def make_loss(settings):
        return lambda model, ids: model(ids - 100 if settings.changed else ids).square().mean()

    def batch_of(step):
        return torch.arange(8) % 4 + 100 * (step >= CHANGE)

    were_ahead = train(build, make_loss, batch_of, flip, watch_passes())
    assert were_ahead[CHANGE - 1 : CHANGE + 1] == [True, False]


@distributed("cuda:0,cuda:1")
def test_a_graph_that_runs_the_users_code_is_never_assumed():
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def make_loss(_):
        return lambda model, batch: F.mse_loss(Identity.apply(model(batch[0])), batch[1])

    assert not any(train(toy.model, make_loss, toy.batch, flip, watch_passes()))

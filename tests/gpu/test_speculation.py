"""A pipeline on GPUs runs the last step's graph while it captures this step's, and is exact all the same."""

import itertools
from types import SimpleNamespace

import numpy
import torch
import torch.nn.functional as F
from torch import nn

from oddfleet.layouts.pipeline.runtime import ScheduleRunner
from tests import inside, toy
from tests.ranks import distributed, rank
from tests.sync import runs

LAYOUT = "pipeline:stages=captured,microbatches=4"
STEPS = 8
CHANGE = 6


def same_rows(step):
    return toy.batch()


def watch_passes():
    events, run = [], ScheduleRunner.__call__

    def watched(*args):
        events.append("passes")
        run(*args)

    ScheduleRunner.__call__ = watched
    return events


def train(inner, events, build=toy.model, batch_of=same_rows):
    """Checks a run against one process. Returns for each step whether a pass began before the loss was called.

    `inner(model, batch, settings)` is the loss, and `settings.changed` turns true in the step `CHANGE`.
    """
    settings = SimpleNamespace()

    def batches():
        settings.array = numpy.ones(2)
        for step in range(STEPS):
            settings.changed = step >= CHANGE
            events.clear()
            yield batch_of(step)

    def loss(model, batch):
        events.append("loss")
        return inner(model, batch, settings)

    reference = build()
    expected = toy.plain(reference, batches(), loss)
    model, losses, were_ahead = build(), [], []
    with toy.trainer(model, loss, layout=LAYOUT, shares=(1, 1)) as trainer:
        for batch in batches():
            losses.append(trainer.step(batch).loss)
            were_ahead.append(events[0] == "passes")
    toy.assert_close((losses, model.state_dict()), (expected, reference.state_dict()))
    return were_ahead


def with_a_number(model, batch, settings):
    return toy.loss(model, batch) * (3 if settings.changed else 1)


def with_a_branch(model, batch, settings):
    return (F.l1_loss if settings.changed else F.mse_loss)(model(batch[0]), batch[1])


def with_a_shape(model, batch, settings):
    return model(batch[0][:, None].expand(-1, 1 + settings.changed, -1)).square().mean()


def with_an_array(model, batch, settings):
    settings.array[:] = 3 if settings.changed else 1
    return F.mse_loss(model(batch[0]) * torch.from_numpy(settings.array).to(batch[0].device), batch[1])


def assert_changes_take_effect_at_once(is_gpu):
    events = watch_passes()
    for loss in (with_a_number, with_a_branch, with_a_shape, with_an_array):
        were_ahead = train(loss, events)
        assert were_ahead[CHANGE - 1] == is_gpu, loss
        assert not were_ahead[-1], loss


@distributed("cuda:0,cuda:1")
def test_a_change_takes_effect_in_its_own_step():
    assert_changes_take_effect_at_once(is_gpu=True)


@distributed("cuda:0,cpu")
def test_a_change_takes_effect_where_only_one_stage_has_assumed_the_graph():
    assert_changes_take_effect_at_once(is_gpu=rank() == 0)


@distributed("cuda:0,cpu")
def test_all_ranks_call_the_loss_equally_often_when_a_guess_is_wrong():
    calls, settings = itertools.count(), SimpleNamespace(changed=False)

    def loss(model, batch):
        if not inside.is_a_trial():
            next(calls)
        return with_a_shape(model, batch, settings)

    with toy.trainer(loss=loss, layout=LAYOUT, shares=(1, 1)) as trainer:
        for step in range(STEPS):
            settings.changed = step >= CHANGE
            trainer.step(toy.batch())
        first, second = runs.of_all_ranks(trainer, torch.tensor([next(calls)]))
    assert first == second


@distributed("cuda:0,cuda:1")
def test_a_change_between_two_calls_of_backward_leaves_the_first_as_it_was():
    settings = SimpleNamespace(changed=False)

    def loss(model, batch):
        return with_a_number(model, batch, settings)

    model, reference = toy.model(), toy.model()
    optimizer = toy.sgd(reference)
    with toy.trainer(model, loss, layout=LAYOUT, shares=(1, 1)) as trainer:
        for step in range(CHANGE + 1):
            optimizer.zero_grad()
            for call in range(2):
                settings.changed = step == CHANGE and call == 1
                trainer.backward(toy.batch())
                (loss(reference, toy.batch()) / 2).backward()
            trainer.update()
            optimizer.step()
    toy.assert_close(model.state_dict(), reference.state_dict())


@distributed("cuda:0,cuda:1")
def test_a_stale_graph_never_gets_a_number_that_it_has_not_seen():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)).double()

    def loss(model, ids, settings):
        return model(ids.long() - 100 * settings.changed).square().mean()

    events = watch_passes()
    for dtype in (torch.int64, torch.float64):
        ids = torch.arange(8, dtype=dtype) % 4
        were_ahead = train(loss, events, build, lambda step, ids=ids: ids + 100 * (step >= CHANGE))
        assert were_ahead[CHANGE - 1 : CHANGE + 1] == [True, False]


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@distributed("cuda:0,cuda:1")
def test_no_graph_is_assumed_that_runs_the_users_code_or_whose_batch_has_no_bounds():
    events = watch_passes()
    assert not any(train(lambda model, batch, _: F.mse_loss(Identity.apply(model(batch[0])), batch[1]), events))
    spectra = torch.ones(12, 2, dtype=torch.complex128)
    assert not any(train(with_a_number, events, batch_of=lambda _: (*toy.batch(), spectra)))

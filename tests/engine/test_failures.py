"""A failure at any phase of a step never applies an update twice or in part."""

import contextlib
import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
from torch import nn

import oddfleet
from oddfleet.comm.process_group import ProcessGroup
from oddfleet.state.update import Updater
from oddfleet.sync.exact import ExactSync
from oddfleet.timer import Timeline
from tests import toy
from tests.ranks import Failure, assert_refused, attempt, distributed, on_ranks, rank, succeeded

LAYOUTS = ("data", "sharded", "pipeline:microbatches=1")
BEFORE_THE_COMMIT = ("forward", "backward", "second forward", "second backward", "sync")
AFTER_IT = ("clip", "optimizer", "scheduler")


class Fault:
    """Raises once, on rank 1, at one place."""

    def __init__(self, place, error):
        self.place, self.error, self.is_armed = place, error, False

    def __call__(self, place):
        if self.is_armed and place == self.place and rank() == 1:
            self.is_armed = False
            raise self.error("injected")

    @contextlib.contextmanager
    def installed(self, trainer_of):
        """A captured loss doesn't run its Python on real tensors, so the passes are struck through their spans."""

        def striking(owner, method, place_of):
            real = getattr(owner, method)
            return mock.patch.object(owner, method, lambda *a, **k: (self(place_of(*a)), real(*a, **k))[1])

        def of_span(_, name):
            pending = trainer_of()._engine.pending
            kind = {"F": "forward", "B": "backward"}.get(name, name)
            return f"second {kind}" if pending and len(pending.results) == 1 else kind if pending else None

        with (
            striking(Timeline, "span", of_span),
            striking(ExactSync, "finish", lambda *_: "sync"),
            striking(Updater, "clip", lambda *_: "clip"),
            striking(Updater, "step_schedulers", lambda *_: "scheduler"),
        ):
            yield


def model():
    torch.manual_seed(1)
    return toy.model(nn.BatchNorm1d(8), nn.Linear(8, 8))


def expected(steps):
    net = model()
    optimizer = toy.sgd(net)
    for step in range(steps):
        optimizer.zero_grad()
        for half in (0, 1):
            (toy.loss(net, toy.batch(2 * step + half)) / 2).backward()
        optimizer.step()
    return net.state_dict()


def assert_trained(trainer, steps):
    state = trainer.state_dict()
    assert trainer.steps == steps
    if rank() == 0:
        toy.assert_close(state, expected(steps))


def one_step(trainer):
    x, y = toy.batch(2 * trainer.steps)
    trainer.backward((x, y))
    for tensor, values in zip((x, y), toy.batch(2 * trainer.steps + 1), strict=True):
        tensor.copy_(values)  # As a loader that fills one buffer does.
    trainer.backward((x, y), last=True)
    trainer.update()


def struck(layout, place, folder):
    net, fault = model(), Fault(place, RuntimeError)
    optimizers = [toy.sgd(nn.ModuleList(net[:2])), toy.sgd(nn.ModuleList(net[2:]))]
    optimizers[1].register_step_pre_hook(lambda *_: fault("optimizer"))
    with (
        fault.installed(lambda: trainer),
        oddfleet.Trainer(net, optimizers, toy.loss, layout=layout, shares=(1, 1)) as trainer,
    ):
        one_step(trainer)
        trainer.save(folder / f"{layout[:4]} {place}")
        fault.is_armed = True
        # A rank whose own update needs nothing more from the other hears of the failure in its next call.
        failure = attempt(one_step, trainer) or attempt(trainer.evaluate, [toy.batch()])
        assert "injected" in failure.message
        is_whole = place in BEFORE_THE_COMMIT or (place == "clip" and layout != "data")
        if not is_whole:
            for call in (trainer.state_dict, functools.partial(trainer.save, folder / "never")):
                assert_refused([attempt(call)], "only a part of the model", "trainer.load")
            assert isinstance(attempt(trainer.step, toy.batch()), Failure)
            trainer.load(folder / f"{layout[:4]} {place}")
        assert_trained(trainer, 1)
        one_step(trainer)
        assert_trained(trainer, 2)


def out_of_memory(layout, place, _):
    """Without BatchNorm, whose statistics would follow the smaller microbatches."""
    net, fault = toy.model(nn.Linear(8, 8)), Fault(place, torch.OutOfMemoryError)
    reference = copy.deepcopy(net)
    with fault.installed(lambda: trainer), toy.trainer(net, layout=layout, shares=(1, 1)) as trainer:
        for step in range(3):
            fault.is_armed = step == 1
            one_step(trainer)
            assert not (fault.is_armed and rank() == 1)
        state = trainer.state_dict()
    halves = [zip(toy.batch(2 * step), toy.batch(2 * step + 1), strict=True) for step in range(3)]
    toy.plain(reference, [tuple(map(torch.cat, pair)) for pair in halves])
    if rank() == 0:
        toy.assert_close(state, reference.state_dict())


CASES = [
    *((struck, place) for place in BEFORE_THE_COMMIT + AFTER_IT),
    *((out_of_memory, place) for place in BEFORE_THE_COMMIT[:4]),
]


def run_cases(layout, folder):
    return {(case.__name__, place): attempt(case, layout, place, folder) for case, place in CASES}


@pytest.fixture(scope="module", params=LAYOUTS)
def results(request, tmp_path_factory):
    return on_ranks(2, run_cases, request.param, tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.parametrize(("case", "place"), [(case.__name__, place) for case, place in CASES])
def test_an_update_happens_once_and_whole_or_not_at_all(results, case, place):
    for result in results:
        succeeded(result[case, place])


@distributed(2)
def test_a_replay_sees_the_modes_and_the_frozen_parameters_of_its_first_time():
    def cramped(net, batch):
        if rank() == 1 and len(batch[0]) > 3:
            raise torch.OutOfMemoryError
        return toy.loss(net, batch)

    def two_calls(net, backward):
        net.eval()
        net[0].requires_grad_(False)
        backward(toy.batch(0), toy.loss)
        net.train()
        net[0].requires_grad_(True)
        backward(toy.batch(1), cramped if net is ours else toy.loss)

    ours, reference = (toy.model(Doubling()) for _ in range(2))
    two_calls(reference, lambda batch, loss: loss(reference, batch).backward())
    toy.sgd(reference).step()
    with toy.trainer(ours, shares=(1, 1)) as trainer:
        two_calls(ours, lambda batch, loss: trainer.backward(batch, loss=loss))
        trainer.update()
        assert ours.training
        toy.assert_close(ours.state_dict(), reference.state_dict())


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x if self.training else x


@distributed(2)
def test_the_backend_is_about_ten_frames_below_a_step():
    depths = []
    real = ProcessGroup.all_reduce

    def all_reduce(process_group, tensor):
        depths.append([frame.function for frame in inspect.stack(0)].index("step"))
        return real(process_group, tensor)

    with toy.trainer(shares=(1, 1)) as trainer:
        trainer.step(toy.batch())
        with mock.patch.object(ProcessGroup, "all_reduce", all_reduce):
            trainer.step(toy.batch())
    assert 0 < max(depths) <= 11

"""A user's own reducer."""

import asyncio

import pytest
import torch

import oddfleet
from tests import toy
from tests.ranks import assert_refused, attempt, distributed, on_ranks, rank
from tests.sync import runs

PATH = f"{__name__}.Scaled"


class Scaled(oddfleet.Reducer):
    """Sends a part of each matrix, which shrinks with the calls that it has counted."""

    def __init__(self, part=1.0, shrinks=False):
        self.part, self.shrinks = part, shrinks

    async def reduce(self, matrices, step):
        calls = step.state["calls"] = step.state.get("calls", torch.tensor(0)) + 1
        step.diagnostics["calls"] = calls
        step.diagnostics["shared"] = torch.rand((), generator=step.shared_generator)
        step.diagnostics["own"] = torch.rand((), generator=step.own_generator)
        sent = [matrix * self.part / (calls if self.shrinks else 1) for matrix in matrices.values()]
        return dict(zip(matrices, zip(await step.mean(sent), sent, strict=True), strict=True))


class Keeping(oddfleet.Reducer):
    """Keeps its input and its output, and looks at them a step later."""

    async def reduce(self, matrices, step):
        for tensor, copy in step.state.get("kept", []):
            assert torch.equal(tensor, copy)
        means = await step.mean(matrices.values())
        step.state["kept"] = [(tensor, tensor.clone()) for tensor in [*means, *matrices.values()]]
        return {name: (mean, matrices[name]) for name, mean in zip(matrices, means, strict=True)}


def trained(sync, steps=4, **options):
    net = runs.model()
    with toy.trainer(net, sync=sync, shares=(2, 1), **options) as trainer:
        results = runs.train(trainer, steps)
    return runs.flat(net), results[-1].diagnostics


@distributed(2)
def test_an_object_its_options_and_its_path_all_serve():
    exact, _ = trained("exact")
    for sync in (Scaled(), oddfleet.Custom(reducer=Scaled(), exact_steps=1), PATH):
        toy.assert_close(trained(sync)[0], exact)

    halved, _ = trained(oddfleet.Custom(reducer=Scaled(0.5, shrinks=True), error_feedback=False))
    assert not torch.allclose(halved, trained(Scaled(0.5, shrinks=True))[0])
    runs.assert_equal(trained(f"{PATH}:part=0.5,error_feedback=false,shrinks=true")[0], halved)
    spaced = oddfleet.Custom(reducer=PATH, arguments="part = 0.5, shrinks = true", error_feedback=False)
    runs.assert_equal(trained(spaced)[0], halved)


@distributed(2)
def test_it_serves_inside_diloco():
    options = {"every": 2, "fragments": 1, "delay": 0}
    plain, _ = trained(oddfleet.DiLoCo(**options))
    toy.assert_close(trained(oddfleet.DiLoCo(**options, reducer=Scaled()))[0], plain)
    halved, figures = trained(oddfleet.DiLoCo(**options, reducer=oddfleet.Custom(reducer=Scaled(0.5))))
    assert (figures["calls"], figures["compression_error"]) == (2, pytest.approx(0.5))
    runs.assert_equal(trained(f"diloco:every=2,fragments=1,delay=0,reducer={PATH},part=0.5")[0], halved)


def test_one_generator_is_shared_and_the_other_is_not():
    (_, first), (_, second) = on_ranks(2, trained, Scaled())
    assert first["shared"] == second["shared"]
    assert first["own"] != second["own"]


@distributed(2)
def test_its_state_is_checkpointed(tmp_path):
    whole, _ = trained(Scaled(shrinks=True), 4)
    with toy.trainer(runs.model(), sync=Scaled(shrinks=True), shares=(2, 1)) as trainer:
        runs.train(trainer, 2)
        trainer.save(tmp_path / "saved")
    with toy.trainer(net := runs.model(seed=1), sync=Scaled(shrinks=True), shares=(2, 1)) as trainer:
        trainer.load(tmp_path / "saved")
        assert runs.train(trainer, [2, 3])[-1].diagnostics["calls"] == 4
    runs.assert_equal(runs.flat(net), whole)


@distributed(2)
def test_what_it_keeps_is_not_edited():
    toy.assert_close(trained(Keeping(), clip_norm=0.01)[0], trained("exact", clip_norm=0.01)[0])


class Blocking(oddfleet.Reducer):
    def reduce(self, matrices, step):
        return {}


class Mistaken(Scaled):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    async def reduce(self, matrices, step):
        reduced, first = await super().reduce(matrices, step), next(iter(matrices.values()))
        match self.mistake:
            case "no pair":
                return {name: mean for name, (mean, _) in reduced.items()}
            case "swapped":
                return {name: (sent, mean) for name, (mean, sent) in reduced.items()}
            case "bare tensor":
                await step.sum(first)
            case "unequal sizes":
                await step.gather([torch.ones(10 + rank())])
            case "one rank alone" if rank():
                await step.sum([first])
            case "foreign":
                await asyncio.sleep(0)
            case "diagnostic":
                step.diagnostics["all"] = first
            case "raises" if rank():
                raise oddfleet.Error("no luck")
        return reduced


MISTAKES = {
    "a class": (Scaled, "Scaled is a class"),
    "no coroutine": (Blocking(), "async def reduce"),
    "no module": ("nowhere.Reducer", "can't be imported"),
    "no such class": (f"{PATH}2", "can't be imported"),
    "no reducer": ("collections.Counter", "no instance of oddfleet.Reducer"),
    "an unknown argument": (f"{PATH}:size=2", "size"),
    "arguments for an object": (oddfleet.Custom(reducer=Scaled(), arguments="part=2"), "takes no arguments"),
    "no pair": (Mistaken("no pair"), "no (mean, sent)"),
    "swapped": (Mistaken("swapped"), "different means"),
    "bare tensor": (Mistaken("bare tensor"), "a list of tensors"),
    "unequal sizes": (Mistaken("unequal sizes"), "same shapes"),
    "one rank alone": (Mistaken("one rank alone"), "same collectives"),
    "foreign": (Mistaken("foreign"), "awaited something foreign"),
    "diagnostic": (Mistaken("diagnostic"), "one number"),
    "raises": (Mistaken("raises"), "no luck"),
}


def all_mistakes():
    return {name: attempt(trained, sync) for name, (sync, _) in MISTAKES.items()}


@pytest.fixture(scope="module")
def results():
    return on_ranks(2, all_mistakes)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_it_is_named_on_every_rank(results, name):
    assert_refused([result[name] for result in results], MISTAKES[name][1])

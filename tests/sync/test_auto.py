"""`sync="auto"`: what it chooses for which links, and a trainer that follows and resumes the choice."""

import dataclasses
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import oddfleet
from oddfleet.config.plan_file import read_plan
from oddfleet.engine import measured_search, planning
from oddfleet.planner.compression import METHODS
from tests import inside, toy
from tests.planner.fleets import fleet, survey, tower
from tests.planner.test_choice import plan
from tests.ranks import distributed
from tests.sync import runs


def choice(*arguments, **requested):
    found = plan(*arguments, sync="auto", **requested)
    return found.layout, found.sync, next((word for word in found.options.split(",") if "bits=" in word), "")


def test_it_stays_exact_where_that_hides_and_else_takes_the_mildest_method_that_does():
    assert choice(fleet()) == choice(fleet((1,))) == ("data", "exact", "")
    assert choice(fleet(mbit=120), layout="data", may_step_apart=False) == ("data", "half", "")
    assert choice(fleet(mbit=10)) == ("data", "sparseloco", "")
    assert choice(fleet(mbit=0.3)) == ("data", "sparseloco:saving=1000", "")
    assert choice(fleet((1,) * 4, mbit=10, hosts=(0, 0, 1, 1))) == ("data", "sparseloco:sites=0+1/2+3", "")


@settings(max_examples=8)
@given(st.floats(0.1, 3000), st.floats(0.2, 1))
def test_it_is_never_slower_than_exact_training(mbit, speed):
    on = fleet((1, speed), mbit)
    assert plan(on, sync="auto").predicted_seconds <= plan(on).predicted_seconds


def test_the_plan_says_what_it_chose_with_the_bytes_and_the_loss_to_expect():
    text = str(plan(fleet(mbit=10), sync="auto"))
    for words in ("sync sparseloco", "lossy", "kB a step from each replica", f"{METHODS[2].loss_rise:.1%} higher"):
        assert words in text
    assert "stays exact" in str(plan(fleet(), sync="auto"))


def test_a_model_too_large_for_one_site_crosses_only_the_slow_cut_in_few_bits():
    large = survey(lambda: tower(1024, 16), (32, 128, 1024))
    found = plan(fleet((20,) * 4, 60, gigabytes=1.5, hosts=(0, 0, 1, 1)), large, sync="auto")
    assert (found.layout, found.sync) == ("pipeline", "exact")
    assert "bits=" in found.options
    assert "bits_between=hosts" in found.options
    assert "across the cuts" in found.notes[0]


def test_it_keeps_to_a_named_layout_and_to_what_the_loss_allows():
    assert choice(fleet(mbit=10), layout="pipeline")[:2] == ("pipeline", "exact")
    assert choice(fleet(mbit=10), layout="pipeline")[2]
    assert "sparseloco" not in choice(fleet(mbit=10), may_step_apart=False)[1]
    assert "sparseloco" not in choice(fleet((1, 1, 1), mbit=10), layout="data:ranks=0/1")[1]


def slow_the_links():
    """The planner hears of 100 kbit/s."""
    choose = measured_search.best_of

    def slowed(found, *arguments):
        links = tuple(dataclasses.replace(link, bytes_per_second=12_500) for link in found.links)
        return choose(dataclasses.replace(found, links=links, collectives=(), uplinks=()), *arguments)

    measured_search.best_of = slowed
    planning._HIDDEN_SECONDS = -1


def wide():
    torch.manual_seed(0)
    return toy.model(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 8))


@distributed(2)
def test_a_trainer_follows_the_choice_and_a_resumed_one_or_a_plan_repeats_it(tmp_path):
    slow_the_links()
    with toy.trainer(net := wide(), sync="auto", shares=(2, 1), layout="auto") as trainer:
        assert not trainer.plan.sync
        runs.train(trainer, 4)
        assert trainer.plan.sync.startswith("sparseloco")
        trainer.save(tmp_path / "saved")
        trainer.plan.save(tmp_path / "plan.json")
        runs.train(trainer, range(4, 10))
    chosen = trainer.plan.sync
    planning.Planner.choose = None  # Nothing below may choose again.

    with warnings.catch_warnings(action="error"), toy.trainer(again := wide(), sync="auto", shares=(2, 1)) as trainer:
        trainer.load(tmp_path / "saved")
        runs.train(trainer, range(4, 10))
        assert trainer.plan.sync == chosen
    runs.assert_equal(runs.flat(again), runs.flat(net))

    for options in ({"sync": chosen, "shares": (2, 1)}, {"sync": "auto", "layout": tmp_path / "plan.json"}):
        with toy.trainer(again := wide(), **options) as trainer:
            runs.train(trainer, 10)
        toy.assert_close(runs.flat(again), runs.flat(net))

    with toy.trainer(again := wide(), layout=tmp_path / "plan.json") as trainer:  # Lossy only when asked.
        runs.train(trainer, 3)
        assert not trainer.plan.sync
    toy.plain(reference := wide(), map(toy.batch, range(3)))
    toy.assert_close(runs.flat(again), runs.flat(reference))


@pytest.mark.thorough
@distributed(2)
def test_a_checkpoint_from_before_the_choice_leaves_it_open_and_a_pipeline_gets_bits(tmp_path):
    slow_the_links()
    with toy.trainer(wide(), sync="auto") as trainer:
        trainer.save(tmp_path / "saved")
        trainer.load(tmp_path / "saved")
        trainer.step(toy.batch())
        assert inside.parallelism(trainer).sync.local
    with toy.trainer(wide(), sync="auto", layout="pipeline:cuts=3") as trainer:
        runs.train(trainer, 2)
        assert "bits=" in trainer.plan.options


@distributed(2)
def test_a_loss_that_couples_samples_stays_exact_on_any_link():
    def loss(model, batch):
        outputs = model(batch[0])
        return (outputs @ outputs.T).logsumexp(1).mean()

    slow_the_links()
    for layout in ("auto", "data"):
        with toy.trainer(net := wide(), loss, sync="auto", layout=layout) as trainer:
            runs.train(trainer, 2)
            assert trainer.plan.sync == "exact"
        toy.plain(reference := wide(), map(toy.batch, range(2)), loss)
        toy.assert_close(runs.flat(net), runs.flat(reference))


@pytest.mark.parametrize("sync", ["sparsloco", "auto", "os.path.Join"])
def test_a_plan_file_names_a_built_in_sync(sync, tmp_path):
    oddfleet.Plan(layout="data", shares=(1.0,), sync=sync).save(tmp_path / "plan.json")
    with pytest.raises(oddfleet.Error, match="sync"):
        read_plan(tmp_path / "plan.json")

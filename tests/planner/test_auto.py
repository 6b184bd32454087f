"""`auto` on real ranks. What it measures is made up here, so that its choice doesn't depend on the machine."""

import contextlib
import dataclasses
import functools
import itertools
import os
import warnings
from unittest import mock

import pytest
import torch

import oddfleet
from oddfleet.config.fleet import Collective
from oddfleet.config.plan import layout_text
from oddfleet.config.settings import parse_layout
from oddfleet.engine import measured_search, parallelism, planning
from oddfleet.layouts.pipeline import stages
from oddfleet.planner import balancer
from oddfleet.profiler import dry_run, profiler
from oddfleet.profiler.dry_run import Timing
from tests import inside, toy
from tests.planner.fleets import fleet, tower
from tests.ranks import distributed, rank


def model():
    torch.manual_seed(0)
    return tower(8, 4).double()


def loss(net, batch):
    return net(batch[0]).square().mean()


def batch(step=0):
    return (torch.randn(12, 8, generator=torch.Generator().manual_seed(step), dtype=torch.float64),)


def trainer(net=None, **options):
    return toy.trainer(net or model(), loss, **{"layout": "auto", **options})


@contextlib.contextmanager
def measured(mbit=10_000, sample_seconds=(0.1, 0.1), cache="off"):
    """Gives the stand-in for the probe."""
    with (
        mock.patch.dict(os.environ, ODDFLEET_PLAN_CACHE=cache),
        mock.patch.object(planning, "_SMALL_BYTES", 0),
        mock.patch.object(dry_run, "_time", lambda *args: len(args[3]) * sample_seconds[rank()]),
        mock.patch.object(
            measured_search, "time_rank", return_value=Timing(0.1, 1e-4, 1e-4, sample_seconds[rank()] / 0.1)
        ),
        mock.patch.object(profiler, "probe_fleet", return_value=fleet([1] * len(sample_seconds), mbit)) as probe,
    ):
        yield probe


@contextlib.contextmanager
def choosing(layout, ranks=2):
    def best_of(*args, real=measured_search.best_of):
        return parse_layout(layout), dataclasses.replace(real(*args)[1], layout=layout.partition(":")[0], options="")

    with measured(sample_seconds=[0.1] * ranks), mock.patch.object(measured_search, "best_of", best_of):
        yield


def assert_trains_like_one_process(fleet_trainer, reference=None, steps=range(3)):
    reference = reference or model()
    expected = toy.plain(reference, map(batch, range(steps.stop)), loss)
    toy.assert_close([fleet_trainer.step(batch(step)).loss for step in steps], expected[steps.start :])
    toy.assert_close(fleet_trainer.state_dict(), reference.state_dict() if rank() == 0 else {})


@distributed(2)
def test_the_choice_follows_the_links_and_the_result_does_not(tmp_path):
    for mbit, expected in [(10_000, "data"), (0.05, "pipeline"), (0.001, "data:ranks=1")]:
        with measured(mbit, (0.12, 0.1)), trainer() as fleet_trainer:
            assert_trains_like_one_process(fleet_trainer)
            plan = fleet_trainer.plan
        assert layout_text(plan).startswith(expected), plan
        assert plan.predicted_seconds
        assert plan.alternatives
        assert len(plan.predicted_bytes) == 2
        plan.save(file := tmp_path / f"{rank()}.json")
        with trainer(layout=file) as again:
            assert_trains_like_one_process(again)
            assert (layout_text(again.plan), again.plan.shares) == (layout_text(plan), pytest.approx(plan.shares))
    with pytest.raises(oddfleet.Error, match=r"another model: Sequential with 2,272"):
        toy.trainer(layout=plan)


@distributed(2)
def test_tensors_that_the_script_took_before_the_first_step_follow_the_training():
    with measured(0.05, (0.12, 0.1)):
        with trainer(net := model()) as fleet_trainer:
            kept = net.state_dict() if rank() == 1 else {}
            assert_trains_like_one_process(fleet_trainer, reference := model())
            toy.assert_close(kept, reference.state_dict() if rank() == 1 else {})
            assert "keeps tensors from .data" in str(fleet_trainer.plan)
        net = model()
        arrays = [weight.detach().numpy() for weight in net.parameters()]
        with trainer(net) as fleet_trainer:
            assert_trains_like_one_process(fleet_trainer, reference := model())
            toy.assert_close(list(map(torch.from_numpy, arrays)), list(reference.parameters()))
        output = loss(net := model(), batch())  # Its graph holds views of the weights, which the script can't reach.
        with trainer(net) as fleet_trainer:
            assert fleet_trainer.step(batch()).loss == pytest.approx(output.item())
            assert fleet_trainer.plan.layout == "pipeline"


@distributed(2)
def test_a_small_model_is_not_worth_weighing():
    with mock.patch.object(measured_search, "LayoutSearch", None), trainer() as fleet_trainer:
        assert_trains_like_one_process(fleet_trainer)
        assert fleet_trainer.plan.layout == "data"
        assert "no other layout was weighed" in str(fleet_trainer.plan)
    with measured(0.001) as probe, trainer(shares=(1, 2)) as fixed:
        assert_trains_like_one_process(fixed)
        assert (fixed.plan.layout, probe.call_count) == ("data", 0)


@distributed(2)
def test_what_came_before_the_first_step_survives_the_choice(tmp_path):
    with trainer(layout="data", ema=0.5) as first:
        first.step(batch())
        first.save(tmp_path)
        first.step(batch(1))
        average = first.state_dict(weights="ema")
    for layout in ("pipeline", "sharded", "spmd", "data:ranks=1"):
        with choosing(layout), trainer(ema=0.5) as resumed:
            resumed.load(tmp_path)
            before = resumed.evaluate([batch(1)]).loss
            assert_trains_like_one_process(resumed, steps=range(1, 2))
            assert layout_text(resumed.plan).startswith(layout)
            toy.assert_close(resumed.state_dict(weights="ema"), average)
            assert resumed.evaluate([batch(1)]).loss < before


@distributed(2)
def test_a_loss_that_can_no_longer_be_captured_gets_another_layout():
    def logging(net, rows):
        value = loss(net, rows)
        if fleet_trainer.steps == 1 and rank() == 1:
            value.item()
        return value

    for layout in ("pipeline:stages=captured", "spmd"):
        with choosing(layout), toy.trainer(model(), logging, layout="auto") as fleet_trainer:
            with pytest.warns(match="had to give way to") if rank() == 0 else contextlib.nullcontext():
                assert_trains_like_one_process(fleet_trainer)
            assert "value.item()" in fleet_trainer.plan.notes[0]


@distributed(2)
def test_batches_that_were_loaded_before_the_choice_serve_any_layout():
    rows = torch.utils.data.TensorDataset(torch.cat([batch(step)[0] for step in range(4)]))
    expected = toy.plain(model(), map(batch, range(4)), loss)
    for layout, workers in [("pipeline", 1), ("data:ranks=1", 0), ("data", 0)]:
        with choosing(layout), trainer() as fleet_trainer:
            held, losses = [], []
            for each in fleet_trainer.batches(rows, 12, shuffle=False, workers=workers):
                held.append(len(each.held))
                losses.append(fleet_trainer.step(each).loss)
        toy.assert_close(losses, expected)
    assert (held[0], held[-1]) == (12, max(each.split[rank()], 1))  # The shares are measured by then.


@distributed(2)
def test_a_lossy_sync_resumes_under_the_layout_that_holds_its_state(tmp_path):
    options = {"sync": "topk:fraction=0.1"}
    with trainer(layout="data", **options) as first:
        first.step(batch())
        first.save(tmp_path)
    with choosing("pipeline"), trainer(**options) as resumed:
        resumed.load(tmp_path)
        resumed.step(batch(1))
        assert resumed.plan.layout == "data"
    with choosing("data:ranks=0"), trainer(**options) as alone:  # Where it has no replicas, it loses nothing.
        assert_trains_like_one_process(alone)


@distributed(2)
def test_a_model_that_fits_no_rank_waits_for_its_plan():
    def large():
        torch.manual_seed(0)
        with torch.device("meta"):
            return tower(8, 16).double()

    with trainer(large(), layout="data") as whole:
        expected = [whole.evaluate([batch()]).loss, whole.step(batch()).loss, whole.step(batch(1)).loss]
    for evaluates in (False, True):
        with measured(), trainer(large(), memory=200_000) as split:
            assert not inside.state(split).sharded_state.shards
            losses = [split.evaluate([batch()]).loss] if evaluates else expected[:1]
            toy.assert_close([*losses, split.step(batch()).loss, split.step(batch(1)).loss], expected)
            assert split.plan.layout != "data"
    with pytest.raises(oddfleet.Error, match="does not fit"):
        trainer(large(), memory=50_000)


@distributed(2)
def test_a_second_start_takes_the_cached_plan_unless_the_fleet_or_the_loss_has_changed(tmp_path):
    def started(sample_seconds=(0.1, 0.1), function=loss):
        with measured(0.05, sample_seconds, cache="on") as probe, toy.trainer(model(), function, layout="auto") as each:
            each.step(batch())
            return each.plan.layout, probe.call_count

    @functools.wraps(loss)
    def peeking(net, rows):
        """It has no graph, and calls the model twice."""
        loss(net, rows).item()
        return loss(net, rows)

    with mock.patch.dict(os.environ, ODDFLEET_CACHE=str(tmp_path)):
        assert started() == ("pipeline", 1)
        assert started() == ("pipeline", 0)
        assert started(function=peeking) == ("data", 1)
        assert started((0.1, 0.3))[1] == 1


@pytest.mark.thorough
@distributed(2)
def test_a_plan_that_stays_far_slower_than_predicted_is_replaced():
    def run(seconds, holds_data=False):
        """`seconds` has what a step takes under each layout. Gives the layouts in force, and the last note."""
        real = balancer.SlowdownWatch.observe

        def observe(watch, _, rank_stats):
            return real(watch, seconds.get(layouts[-1], 50), rank_stats)

        net, layouts, losses = model(), ["data"], []
        with (
            measured(),
            mock.patch.object(balancer, "_STEPS", 2),
            mock.patch.object(balancer.SlowdownWatch, "observe", observe),
            warnings.catch_warnings(action="ignore"),
            trainer(net) as each,
        ):
            for step in range(12):
                losses.append(each.step(batch(step)).loss)
                layouts.append(layout_text(each.plan))
                if holds_data and rank() == 1 and not step:
                    seconds["held"] = next(net.parameters()).data
            notes = each.plan.notes
        toy.assert_close(losses, toy.plain(model(), map(batch, range(12)), loss))
        return [layout for layout, _ in itertools.groupby(layouts)], notes

    layouts, notes = run({"data": 9, "data:ranks=0": 1.3})
    assert (layouts[0], layouts[-1]) == ("data", "data:ranks=0")
    assert "gives way to data:ranks=0" in notes[0]
    layouts, _ = run({"data": 1.2})  # All others are slower still.
    assert layouts[0] == layouts[-1] == "data" != layouts[1]
    assert run({"data": 9}, holds_data=True)[0] == ["data"]


@distributed(2)
def test_a_coupled_loss_stays_on_one_rank_if_the_link_is_slow():
    def coupled(net, rows):
        return (net(rows[0]) @ net(rows[0]).T).softmax(1).diagonal().mean()

    expected = toy.plain(model(), map(batch, range(2)), coupled)
    for seconds, layout in [(0.01, "data"), (100, "data:ranks=1")]:
        with (
            measured(sample_seconds=(0.2, 0.1)),
            mock.patch.object(parallelism, "SMALLEST_BYTES", 0),
            mock.patch.object(parallelism, "probe_all_reduce", return_value=Collective("all_reduce", seconds, 1e9)),
            toy.trainer(model(), coupled, layout="auto") as each,
        ):
            toy.assert_close([each.step(batch(step)).loss for step in range(2)], expected)
            assert layout_text(each.plan) == layout


@distributed(2)
def test_tokens_that_are_sorted_by_experts_and_put_back_are_still_split():
    def routed(net, rows):
        x = net[0](rows[0])
        order = (x[:, 0] > 0).long().sort().indices
        served = net[1](x[order])
        return torch.empty_like(served).index_copy_(0, order, served).square().mean()

    expected = toy.plain(model(), map(batch, range(2)), routed)
    with (
        warnings.catch_warnings(action="error"),
        toy.trainer(model(), routed, layout="pipeline", shares=(1, 1)) as each,
    ):
        toy.assert_close([each.step(batch(step)).loss for step in range(2)], expected)


@distributed(3)
def test_a_pipeline_may_turn_round_the_order_that_the_planner_chose_but_not_the_users():
    def backwards(chain, ranks):
        return [tuple(sorted(ranks, reverse=True))]

    layout = "pipeline:order=0+1/2"
    with (
        choosing(layout, 3),
        mock.patch.object(stages, "_orders", backwards),
    ):
        for wished, order in (("auto", "order=2/0+1"), (layout, "order=0+1/2")):
            with trainer(layout=wished) as fleet_trainer:
                assert_trains_like_one_process(fleet_trainer)
                assert order in fleet_trainer.plan.options

"""Unequal replicas, and stages of several ranks, with the rest of the trainer. `test_exactness.py` has the table."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.config.settings import parse_layout
from oddfleet.layouts.pipeline.routing import Member, route_passes
from oddfleet.layouts.pipeline.schedule import PassCosts
from oddfleet.layouts.pipeline.schedule_search import make_schedule
from tests import toy
from tests.layouts.pipeline import models
from tests.ranks import assert_refused, attempt, distributed, rank

GROUPS = "pipeline:order=0+2/1"
UNEQUAL = "pipeline:order=1:2/0"


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def trainer(layout, model=None, **options):
    return toy.trainer(model or models.deep(), optimizer=adam, layout=layout, **options)


def losses(each, steps):
    return [each.step(toy.batch(step)).loss for step in steps]


@distributed(3)
def test_a_run_goes_from_plan_to_plan_and_all_calls_equal_one_process(tmp_path):
    reference = models.deep()
    expected = toy.plain(reference, map(toy.batch, range(8)), optimizer=adam)
    got = []
    for number, layout in enumerate(["data", UNEQUAL, GROUPS, "pipeline:order=0+1:2"]):
        with trainer(layout, model := models.deep(), shares=(1, 2, 3), ema=0.5) as each:
            if number:
                each.load(tmp_path / "checkpoint")
            got += losses(each, [2 * number])
            with each.gathered():
                assert all(parameter.isfinite().all() for parameter in model.parameters())
            got += losses(each, [2 * number + 1])
            each.save(tmp_path / "checkpoint")
            state = each.state_dict()
            evaluated = each.evaluate([toy.batch(9)]).loss
            predicted = each.predict(toy.batch(9)[0])
        same = models.deep()
        toy.plain(same, map(toy.batch, range(2 * number + 2)), optimizer=adam)
        toy.assert_close([evaluated, predicted], [toy.loss(same, toy.batch(9)).item(), same(toy.batch(9)[0]).detach()])
        toy.assert_close(model.state_dict(), same.state_dict())
    toy.assert_close([got, state], [expected, {} if rank() else reference.state_dict()])


@pytest.mark.thorough
@distributed(3)
def test_a_plan_prints_its_shape_and_repeats_from_a_file(tmp_path):
    from oddfleet.report.page.plan import picture_of, timeline_card

    expected = toy.plain(models.deep(), map(toy.batch, range(6)), optimizer=adam)
    for layout, words in [(GROUPS, ["0 + 2"]), (UNEQUAL, ["Replica 0", "Replica 1"])]:
        with trainer(layout) as measured:
            toy.assert_close(losses(measured, range(6)), expected)
            plan = measured.plan
        assert all(word in str(plan) for word in [layout.partition(":")[2], *words]), plan
        assert sum(plan.shares) == pytest.approx(1)
        assert [bool(segments) for segments in picture_of(plan).by_place] == [True] * 3
        assert all(f"rank {each}" in timeline_card(plan) for each in range(3))
        plan.save(file := tmp_path / f"{rank()}.json")
        with trainer(file) as again:
            toy.assert_close(losses(again, range(6)), expected)
            assert parse_layout(f"pipeline:{again.plan.options}").order == parse_layout(layout).order


@pytest.mark.thorough
@distributed(3)
def test_any_sync_joins_unequal_replicas_wherever_they_are_cut(tmp_path):
    for sync in ("topk:fraction=0.3", "diloco:every=2,fragments=1,delay=0", "gossip"):
        shape = {"layout": "pipeline:order=0:1/2", "shares": (2, 1, 1), "sync": sync}
        with trainer(**shape) as whole_run:
            first = losses(whole_run, range(3))
            whole_run.save(tmp_path / sync[:3])
            second = losses(whole_run, range(3, 6))
            state = whole_run.state_dict()
        with trainer(**shape) as resumed:
            resumed.load(tmp_path / sync[:3])
            toy.assert_close([losses(resumed, range(3, 6)), resumed.state_dict()], [second, state])
        with trainer("pipeline:order=0:1/2,cuts=:5", shares=(2, 1, 1), sync=sync) as cut_elsewhere:
            toy.assert_close([losses(cut_elsewhere, range(6)), cut_elsewhere.state_dict()], [first + second, state])
        exact = models.deep()
        toy.plain(exact, map(toy.batch, range(6)), optimizer=adam)
        assert (
            rank()
            or 0 < max(float((state[key] - value).abs().max()) for key, value in exact.state_dict().items()) < 0.1
        )


@pytest.mark.thorough
@distributed(4)
def test_a_sync_acts_on_the_ranks_of_a_stage():
    expected = toy.plain(models.deep(), map(toy.batch, range(4)), optimizer=adam)
    shape = {"layout": "pipeline:order=0+1/2+3", "shares": (3, 1, 1, 1)}
    with trainer(**shape, sync="topk:fraction=1") as lossless:
        toy.assert_close(losses(lossless, range(4)), expected, 1e-6)
    with warnings.catch_warnings(action="ignore"), trainer(**shape, sync="diloco:every=2") as one_replica:
        toy.assert_close(losses(one_replica, range(4)), expected)
    states = []
    for layout in ("pipeline:order=0+1:2+3", "pipeline:replicas=2"):
        with trainer(layout, shares=(3, 1, 1, 1), sync="diloco:every=2,fragments=1,delay=0") as each:
            states.append([losses(each, range(4)), each.state_dict()])
    toy.assert_close(*states)
    with trainer("pipeline:order=0+1/2:3", shares=(1, 1, 1, 1), sync="gossip") as uneven:
        assert_refused([attempt(losses, uneven, [0])], "equally many ranks")


@distributed(3)
def test_a_wrong_shape_or_schedule_is_refused():
    for options, words in {
        "order=0:1": ["3 ranks work", "order=0:1/2"],
        "order=0:1/1/2": ["each once"],
        "order=0+1": ["list all ranks"],
        "order=0:1/2,replicas=3": ["leave out replicas"],
        "order=0:1/2,cuts=2": ["2 replicas", "colons"],
        "schedule=FBW/FBW": ["2 stages", "pipeline 3"],
        "schedule=FFBWBW/FBW/FBW": ["Stage 1", "one F, one B and one W"],
        "schedule=FBWFBW/FFBWBW/FBWFBW": ["deadlocks", "device 0 waits"],
        "schedule=FBW/FBW/FBW,microbatches=2": ["1 microbatch"],
        "schedule=F1B0W0": ["in order"],
        "schedule=zb": ["zb-h1", "oddfleet schedule"],
    }.items():
        assert_refused([attempt(trainer, f"pipeline:{options}")], *words)


_MEMBERS = st.lists(st.builds(Member, st.floats(1, 5), st.sampled_from([1, 2.5, 99])), min_size=1, max_size=3)


@settings(max_examples=60)
@given(
    st.lists(_MEMBERS, min_size=1, max_size=4),
    st.integers(1, 9),
    st.floats(0, 3),
    st.sampled_from(["", "zb-h1", "zb-v"]),
)
def test_routes_run_every_pass_once_in_order_and_after_its_input(stages, count, delay, kind):
    chunks = len(stages) * (2 if kind == "zb-v" else 1)
    costs = PassCosts.uniform(len(stages), delay=delay, occupied=delay / 2, chunks=chunks)
    timeline = route_passes(stages, count, costs, make_schedule(kind, len(stages), count, costs) if kind else None)
    passes = {each.action: each for own in timeline.passes for each in own}
    assert len(passes) == sum(map(len, timeline.passes)) == 3 * chunks * count
    assert timeline.fits or kind
    for (letter, chunk, microbatch), each in passes.items():
        needs = {
            "F": ("F", chunk - 1),
            "B": ("B", chunk + 1) if chunk + 1 < chunks else ("F", chunk),
            "W": ("B", chunk),
        }
        assert chunk + (letter != "F") == 0 or passes[(*needs[letter], microbatch)].end <= each.start
    for own in timeline.passes:
        actions = [each.action for each in own]
        assert sorted(actions, key=lambda action: action[:2]) == sorted(actions)  # A stable sort.

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import oddfleet
from oddfleet.config.plan import layout_text
from oddfleet.config.settings import parse_layout, parse_sync
from oddfleet.planner.search import NothingFits, PlanOptions, choose_plan
from tests.planner import fleets
from tests.planner.fleets import fleet, survey, tower

TOWER = functools.cache(survey)


def plan(on, model=None, layout="auto", sync="exact", **requested):
    return choose_plan(on, model or TOWER(), PlanOptions(parse_layout(layout), parse_sync(sync), **requested))


def reasons(found):
    return {other.layout: other.reason for other in found.alternatives if other.predicted_seconds is None}


def test_fast_links_get_data_with_rows_by_speed():
    found = plan(fleet((1, 1 / 3)))
    assert layout_text(found) == "data"
    assert found.shares == pytest.approx((0.75, 0.25), abs=0.04)
    assert "computing" in found.bottleneck
    assert reasons(found)["experts"] == "The model has no experts."


def test_a_slow_link_gets_a_pipeline_and_advice_that_is_not_taken():
    found = plan(fleet(mbit=60))
    assert found.layout == "pipeline"
    assert "microbatches=" in found.options
    assert "stage" in found.details
    assert plan(fleet(mbit=60), sync="powersgd").layout == "data"
    assert any("sync=powersgd" in note for note in plan(fleet(mbit=20)).notes)


def test_a_very_slow_link_leaves_the_slower_rank_idle_and_says_so():
    found = plan(fleet((0.5, 1), mbit=2))
    assert (layout_text(found), found.shares) == ("data:ranks=1", (0, 1))
    assert found.notes[0].startswith("Rank 0 stays idle")
    assert found.predicted_bytes[0] < found.predicted_bytes[1]
    assert plan(fleet((0.5, 1), mbit=2), needs_main_rank=True).shares[0] > 0
    assert plan(fleet((1, 1.05), mbit=2)).shares == (1, 0)


def test_ranks_of_one_host_work_together_and_a_far_one_stays_out():
    assert plan(fleet((1, 1, 1), mbit=2, hosts=(0, 1, 1))).shares == (0, 0.5, 0.5)


def test_a_local_sync_keeps_all_its_replicas():
    found = plan(fleet(mbit=0.1), sync="diloco")
    assert (found.layout, found.shares) == ("data", (0.5, 0.5))


def test_a_wide_head_on_few_rows_is_not_sent():
    def build():
        return nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 8))

    found = plan(fleet(mbit=1000), survey(build, (256, 64)))
    data = next(other for other in found.alternatives if layout_text(other) == "data")
    assert found.layout in ("spmd", "pipeline")
    assert found.predicted_seconds < 0.6 * data.predicted_seconds


def test_experts_stay_where_they_are():
    def build():
        experts = [nn.Sequential(nn.Linear(128, 2048), nn.ReLU(), nn.Linear(2048, 128)) for _ in range(16)]
        return oddfleet.nn.MoE(experts, 128, k=1, balance=0)

    assert plan(fleet(mbit=1000), survey(build, (32, 128, 128))).layout == "experts"


def test_a_model_that_fits_no_device_is_split_within_the_memory():
    large = survey(functools.partial(tower, 2048, 16), (8, 16, 2048))  # 8.6 GB with AdamW
    found = plan(fleet(gigabytes=(9, 4)), large)
    assert found.layout != "data"
    assert found.predicted_bytes[0] <= 9e9
    assert found.predicted_bytes[1] <= 4e9
    assert "would need" in reasons(found)["data"]
    with pytest.raises(NothingFits, match=r"needs 8.59 GB(.|\n)*sharded: "):
        plan(fleet(gigabytes=3), large)


def test_activations_are_recomputed_only_where_a_row_does_not_fit_otherwise():
    long = survey(functools.partial(tower, 64, 32), (2, 40_000, 64))
    assert layout_text(plan(fleet((1,), gigabytes=3), long)) == "data:activations=recompute"
    assert layout_text(plan(fleet((1,), gigabytes=30), long)) == "data"


def test_batch_norm_keeps_the_statistics_of_the_whole_batch():
    found = plan(fleet(mbit=60), survey(functools.partial(tower, norm=lambda _: nn.BatchNorm1d(128))))
    assert found.layout != "pipeline"


def test_a_layout_that_cannot_take_the_loss_or_the_optimizer_is_passed_over():
    def peeking(model, batch):
        loss = fleets.squares(model, batch)
        return loss * 2 if loss.item() > 1 else loss

    def only_in_training(model, batch):
        return fleets.squares(model, batch) if model.training else peeking(model, batch)

    for loss in (peeking, only_in_training):
        passed_over = reasons(plan(fleet(mbit=60), survey(loss=loss)))
        assert "can't be captured" in passed_over["pipeline"]
        assert "can't be captured" in passed_over["spmd"]

    class Normalised(torch.optim.SGD):
        def step(self):
            parameters = self.param_groups[0]["params"]
            nn.utils.clip_grad_norm_(parameters, 1e-3)
            super().step()

    passed_over = reasons(plan(fleet(mbit=60), survey(optimizer=Normalised)))
    assert "different tensors" in passed_over["pipeline"]
    assert "different tensors" in passed_over["sharded"]


def test_a_named_layout_is_only_estimated():
    found = plan(fleet((1, 1, 1, 1)), layout="pipeline:replicas=2,microbatches=4")
    assert {"replicas=2", "microbatches=4"} <= set(found.options.split(","))
    assert sum(found.shares) == pytest.approx(1)


@settings(max_examples=15)
@given(
    st.lists(st.floats(0.05, 2), min_size=1, max_size=3),
    st.floats(0.05, 2),
    st.sampled_from([1, 30, 300, 10_000]),
)
def test_another_machine_never_slows_the_plan_down(speeds, more, mbit):
    small = _without_search()
    before, after = plan(fleet(speeds, mbit), small), plan(fleet([*speeds, more], mbit), small)
    alone = min(plan(fleet([speed]), small).predicted_seconds for speed in (*speeds, more))
    assert after.predicted_seconds <= 1.15 * min(before.predicted_seconds, alone)
    assert sum(after.shares) == pytest.approx(1)
    assert parse_layout(layout_text(after)).working_ranks(len(after.shares))


@functools.cache
def _without_search():
    found = survey(functools.partial(tower, depth=4))
    found._estimators["spmd"] = oddfleet.Error("It takes a while.")
    return found

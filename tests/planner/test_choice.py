import dataclasses
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import oddfleet
from oddfleet.config.fleet import Uplink
from oddfleet.config.fleet_file import fleet_from_toml
from oddfleet.config.plan import layout_text
from oddfleet.config.settings import MemoryBudget, parse_layout, parse_sync
from oddfleet.planner.search import HEADROOM, NothingFits, PlanOptions, choose_plan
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
    assert any("sync=auto" in note for note in plan(fleet(mbit=20)).notes)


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


def two_sites(mbit, uplink_mbit=None):
    """Of two hosts each. The second site's are half as fast."""
    sites = fleet((1, 1, 0.5, 0.5), mbit=1000)
    links = [
        link if link.source // 2 == link.target // 2 else dataclasses.replace(link, bytes_per_second=mbit * 1e6 / 8)
        for link in sites.links
    ]
    uplinks = [Uplink(site, uplink_mbit * 1e6 / 8) for site in ((0, 1), (2, 3))] if uplink_mbit else []
    return dataclasses.replace(sites, links=tuple(links), uplinks=tuple(uplinks))


def test_each_site_becomes_a_stage_and_pairs_that_share_a_link_get_a_part_of_it():
    found = plan(two_sites(100))
    assert sorted(parse_layout(layout_text(found)).listed_groups()[0]) == [(0, 1), (2, 3)]
    assert found.shares[0] == pytest.approx(found.shares[1])
    assert "0 + 1" in found.details
    shared, measured, apart = (
        plan(two_sites(20, uplink), layout="sharded:replicas=2").predicted_seconds for uplink in (None, 20, 40)
    )
    assert shared == pytest.approx(measured)
    assert shared == pytest.approx(2 * apart, rel=0.2)


@pytest.mark.parametrize("large", range(3))
def test_a_large_rank_holds_the_model_alone_and_two_small_ones_hold_another_copy(large):
    model = survey(functools.partial(tower, 512), shape=(96, 64, 512))
    rooms = [MemoryBudget(int(model.demands.stored_bytes * (3 if rank == large else 1.1))) for rank in range(3)]
    odd = fleet([1 if rank == large else 0.5 for rank in range(3)], mbit=1000)
    found = choose_plan(odd, model, PlanOptions(rooms=rooms))
    uniform = choose_plan(odd, model, PlanOptions(parse_layout("pipeline"), rooms=rooms))
    unequal = f"pipeline:order={large}:{'/'.join(str(rank) for rank in range(3) if rank != large)}"
    priced = choose_plan(odd, model, PlanOptions(parse_layout(unequal), rooms=rooms))
    assert all(found.shares)
    assert found.predicted_seconds <= 1.001 * min(priced.predicted_seconds, uniform.predicted_seconds)
    assert priced.shares[large] == pytest.approx(0.5, abs=0.06)
    assert all(needed <= room.budget_bytes for needed, room in zip(priced.predicted_bytes, rooms, strict=True))


def test_a_plan_leaves_headroom_unless_nothing_else_fits():
    stored = TOWER().demands.stored_bytes
    for factor, most in [(3, 1 - HEADROOM), (1.38, 1)]:
        rooms = [MemoryBudget(int(factor * stored))]
        assert 0.7 < plan(fleet((1,)), rooms=rooms).predicted_bytes[0] / rooms[0].budget_bytes <= most


def test_a_refusal_that_is_not_about_memory_does_not_speak_of_it():
    with pytest.raises(NothingFits, match=r"^The layout spmd can't train it here. Programs are searched for up to 8"):
        plan(fleet([1] * 9), layout="spmd")


def test_a_written_collective_replaces_what_the_links_would_give():
    def seconds(layout, collectives=""):
        text = f'network = "1 Gbit/s"\n[[hosts]]\ncount = 4\ndevices = "T4"\n[collectives]\n{collectives}'
        return plan(fleet_from_toml(text, "fleet.toml"), layout=layout).predicted_seconds

    gradient_bytes = TOWER().demands.gradient_bytes
    assert seconds("data", 'all_reduce = "1 MB/s"') == pytest.approx(gradient_bytes / 1e6, rel=0.01)
    assert seconds("sharded", 'all_reduce = "1 MB/s"') == seconds("sharded")
    slow = seconds("sharded:keep=all", 'all_gather = "1 MB/s"\nreduce_scatter = "2 MB/s"')
    assert slow == pytest.approx(1.5 * gradient_bytes / 1e6, rel=0.02)


def test_no_program_is_searched_for_where_its_collectives_alone_would_lose():
    wide = survey(functools.partial(tower, 1024, 4), (32, 16, 1024))
    assert "takes too long on these links" in reasons(plan(fleet(mbit=3), wide))["spmd"]

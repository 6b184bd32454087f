"""The layout's decisions, which need no ranks: units, storage and the prefetch order."""

import math
import random

import pytest

from oddfleet.config.options import Sharded
from oddfleet.config.settings import MemoryBudget, parse_layout
from oddfleet.config.shares import normalise
from oddfleet.layouts.sharded.cost import Needs, best_keep, deal_rows, storage_shares
from oddfleet.layouts.sharded.rounds import MEET, Access, PrefetchOrder, crossing
from oddfleet.layouts.sharded.unsharded import find_units
from oddfleet.recipes.models.language import GPT
from tests import hf_models


def names(model, least=None):
    units = find_units(model, least)
    assert sorted(kept.name for unit in units for kept in unit.parameters) == sorted(dict(model.named_parameters()))
    return [unit.name for unit in units]


def test_units_are_the_blocks_and_what_is_large_beside_them():
    assert names(GPT(8, 8, layers=2, heads=2, width=16)) == ["blocks.0", "blocks.1", "the rest"]
    assert names(GPT(500, 8, layers=2, heads=2, width=16)) == ["tokens", "blocks.0", "blocks.1", "head", "the rest"]
    assert names(GPT(8, 8, layers=1, heads=2, width=16), 1000) == [
        "blocks.0.up",
        "blocks.0.down",
        "blocks.0",
        "the rest",
    ]
    assert names(hf_models.gpt2(), 500)[0] == "transformer.wte.weight"


def test_options_survive_printing():
    options = Sharded(keep="none", storage=(3, 1), unit=1e6, offload=True)
    assert parse_layout(str(options)) == options == parse_layout("sharded:keep=none,storage=3:1,unit=1e6,offload=on")


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_dealt_in_proportion_however_coarse_the_tensors(seed):
    rng = random.Random(seed)
    shares = normalise([rng.choice([0, 1, 1, 2.5]) for _ in range(rng.randint(1, 4))] + [1])
    tensors = {str(n): (rows := rng.choice([1, 1, 2, 7, 64]), rows * rng.randint(1, 100)) for n in range(40)}
    dealt = deal_rows(tensors, shares)
    assert all(sum(dealt[name]) == rows for name, (rows, _) in tensors.items())
    for rank, share in enumerate(shares):
        size = sum(dealt[name][rank] * size / rows for name, (rows, size) in tensors.items())
        assert size == pytest.approx(share * sum(size for _, size in tensors.values()), abs=200 * bool(share))


@pytest.mark.parametrize("seed", range(20))
def test_storage_fits_the_budgets_whenever_any_can(seed):
    rng = random.Random(seed)
    rooms = [MemoryBudget(rng.randint(1000, 6000), rng.randint(0, 400)) for _ in range(rng.randint(2, 4))]
    needs = Needs(8000, 2000, [rng.randint(20, 100) for _ in range(20)], 10, 0, len(rooms))
    shares = storage_shares(needs, rooms, "none")
    fits = all(needs.shortfall(room, share, "none") <= 0.01 for room, share in zip(rooms, shares, strict=True))
    assert sum(shares) == pytest.approx(1)
    assert fits == (sum(needs.largest_share(room, "none", 0) for room in rooms) >= 1)


def test_offloaded_shards_follow_the_hosts_memory():
    needs = Needs(8000, 2000, [100] * 20, 0, 0, 2)
    rooms = [MemoryBudget(3000, host_bytes=30_000), MemoryBudget(9000, host_bytes=10_000)]
    assert storage_shares(needs, rooms, "none") == pytest.approx((0.75, 0.25))


def test_the_default_keep_sends_least():
    assert best_keep({"all": 1, "forward": 1, "none": 1}, False) == "all"
    assert best_keep({"all": math.inf, "forward": 1, "none": 1}, False) == "forward"
    assert best_keep({"all": 8, "forward": 4, "none": 1}, False) == "none"
    assert best_keep({"all": 2, "forward": 2, "none": 1}, True) == "none"
    assert best_keep(dict.fromkeys(("all", "forward", "none"), math.inf), False) == "none"


@pytest.mark.parametrize("seed", range(20))
def test_an_prefetch_order_holds_every_pass_that_it_has_learnt(seed):
    rng, prefetch_order = random.Random(seed), PrefetchOrder()

    def trace():
        units = [unit for unit in range(6) if rng.random() < 0.6]
        return [
            *(Access("gather", unit) for unit in units),
            MEET,
            *(Access("reduce", unit) for unit in reversed(units)),
        ]

    traces = [trace() for _ in range(6)]
    prefetch_order.learn(traces[:3])
    prefetch_order.learn(traces[3:])
    assert crossing(traces) is None
    assert prefetch_order.stops.count(MEET) == 1
    for each in traces:
        ahead = iter(prefetch_order.stops)
        assert all(stop in ahead for stop in each)

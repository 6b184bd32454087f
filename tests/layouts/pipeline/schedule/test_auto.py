import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet import Error
from oddfleet.layouts.pipeline.schedule import STRAIGHT_KINDS, PassCosts, simulate
from oddfleet.layouts.pipeline.schedule_search import make_schedule

SECONDS = st.sampled_from([0, 0.1, 0.7, 1, 1.3, 3, 11])
AMOUNTS = st.sampled_from([0, 0.1, 0.432, 1, 2.5])
WARMUPS = st.none() | st.integers(1, 14)


@st.composite
def fleets(draw, chunks_each=1):
    stages = draw(st.integers(1, 5))
    chunks = stages * chunks_each
    passes = [draw(st.tuples(*[SECONDS] * count)) for count in (chunks, chunks, chunks, chunks - 1, chunks - 1)]
    held, kept = (draw(st.tuples(*[AMOUNTS] * chunks)) for _ in range(2))
    room = draw(st.tuples(*[st.sampled_from([0, 0.3, 1, 4, 9, math.inf])] * stages))
    return PassCosts(*passes, held, kept, tuple(max(held[s], kept[s]) + room[s] for s in range(stages)))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(fleets(), st.integers(1, 12), WARMUPS)
def test_auto_never_deadlocks_nor_exceeds_its_memory_nor_loses_to_a_named_schedule(costs, microbatches, warmup):
    stages = len(costs.memory)
    if warmup:
        costs = replace(costs, memory=(costs.memory[0] + (warmup - 1) * costs.held[0], *costs.memory[1:]))
    auto = simulate(make_schedule("auto", stages, microbatches, costs, warmup), costs)
    assert all(peak <= memory + 1e-6 for peak, memory in zip(auto.peaks, costs.memory, strict=True))
    for kind in STRAIGHT_KINDS:
        named = simulate(make_schedule(kind, stages, microbatches, costs, warmup), costs)
        assert not named.fits or auto.seconds <= named.seconds + 1e-6


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(fleets(chunks_each=2), st.integers(1, 12), WARMUPS)
def test_zb_v_never_deadlocks(costs, microbatches, warmup):
    timeline = simulate(make_schedule("zb-v", len(costs.memory), microbatches, costs, warmup), costs)
    assert {len(passes) for passes in timeline.passes} == {6 * microbatches}


@pytest.mark.parametrize("paces", [(1, 3), (3, 1), (1, 3, 1), (2, 1, 1, 3)])
def test_the_slowest_device_never_waits_once_it_has_begun_even_behind_a_slow_link(paces):
    costs = replace(PassCosts.uniform(len(paces), delay=2.5, occupied=2), forward=paces, backward=paces, weight=paces)
    timeline = simulate(make_schedule("auto", len(paces), 16, costs), costs)
    slowest = timeline.passes[paces.index(3)]
    assert timeline.seconds == slowest[-1].end == slowest[0].start + 16 * 9


def test_a_link_that_is_the_bottleneck_never_rests():
    costs = PassCosts.uniform(2, delay=5, occupied=5)
    assert simulate(make_schedule("auto", 2, 16, costs), costs).seconds == 1 + 16 * 5 + 2 + 5 + 2


def test_too_little_memory_is_refused():
    with pytest.raises(Error, match=r"Stage 1 needs 1 of memory for one microbatch, and may hold 0\.5"):
        make_schedule("auto", 2, 4, replace(PassCosts.uniform(2), memory=(4, 0.5)))
    with pytest.raises(Error, match="needs 3 of memory for a warm-up of 3"):
        make_schedule("auto", 2, 4, PassCosts.uniform(2, memory=2), warmup=3)

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.data.stats import StepStats
from oddfleet.layouts.rebalancing import SampleBalancer

PACES = st.lists(st.floats(1, 6), min_size=2, max_size=4)


def run(balance, paces, steps, *, noise=0.0, leads=None, seed=0, rows=96):
    """The shares after each step. The batches' size swings, and now and then a rank stalls."""
    draw, history = random.Random(seed), []
    for _ in range(steps):
        growth = draw.uniform(0.5, 2) if noise else 1
        rank_stats = []
        for rank, count in enumerate(balance.split(rows)):
            slowdown = draw.lognormvariate(0, noise) * (5 if noise and draw.random() < 0.01 else 1)
            busy = count * paces[rank] * growth**1.3 * slowdown
            rank_stats.append(
                StepStats(samples=count, busy_seconds=busy, growth=growth, lead_seconds=leads[rank] if leads else 0)
            )
        balance.observe(rank_stats)
        history.append(balance.shares)
    return history


def ideal(paces):
    return [1 / pace / sum(1 / each for each in paces) for pace in paces]


@given(PACES)
def test_shares_settle_by_the_fourth_step(paces):
    assert run(SampleBalancer(len(paces), None), paces, 3)[-1] == pytest.approx(ideal(paces))


def some_paces(seed):
    draw = random.Random(seed)
    return [draw.uniform(1, 6) for _ in range(draw.randint(2, 4))]


# What holds only with high probability gets fixed seeds, since hypothesis's examples vary with the modules loaded.
@pytest.mark.parametrize("seed", range(12))
def test_noise_does_not_make_shares_flap(seed):
    paces = some_paces(seed)
    history = run(SampleBalancer(len(paces), None), paces, 300, noise=0.07, seed=seed)
    assert len(set(history[4:])) <= 3
    assert history[-1] == pytest.approx(ideal(paces), abs=0.05)


@pytest.mark.parametrize("seed", range(12))
def test_a_device_that_throttles_sheds_rows_within_ten_steps(seed):
    paces, slowdown = some_paces(seed), 1.6 + 0.3 * seed
    balance = SampleBalancer(len(paces), None)
    run(balance, paces, 30, noise=0.02, seed=seed)
    throttled = [paces[0] * slowdown, *paces[1:]]
    assert run(balance, throttled, 10, seed=seed)[-1] == pytest.approx(ideal(throttled), abs=0.04)


def test_a_slow_optimizer_costs_rows():
    assert run(SampleBalancer(2, None), [1, 1], 4, leads=[0, 24])[-1] == pytest.approx((60 / 96, 36 / 96))


def test_an_idle_rank_is_tried_now_and_then_and_comes_back():
    balance = SampleBalancer(2, None)
    assert run(balance, [1, 150], 20)[-1] == (1, 0)
    assert run(balance, [1, 1], 40)[-1] == pytest.approx((0.5, 0.5))


def test_fixed_shares_stay_and_an_idle_rank_is_never_tried():
    balance = SampleBalancer(2, (1.0, 0.0))
    assert set(run(balance, [9, 1], 600)) == {(1, 0)}
    assert balance.split(96) == (96, 0)


def test_equal_ranks_settle_on_equal_shares_on_a_noisy_machine():
    balance = SampleBalancer(2, None)
    for seconds in [(0.72, 0.77), (1.02, 0.66), (0.69, 1.3), (0.95, 0.86)]:
        balance.observe([StepStats(samples=16, busy_seconds=each) for each in seconds])
    assert balance.shares == (0.5, 0.5)


def test_a_rank_that_was_slowed_all_through_the_first_steps_gets_its_rows_back_at_once():
    balance = SampleBalancer(2, None)
    assert run(balance, [1, 1.6], 4)[-1] == pytest.approx(ideal([1, 1.6]))
    assert run(balance, [1, 1], 1)[-1] == (0.5, 0.5)


@pytest.mark.parametrize("start", range(1, 9))
def test_a_device_that_throttles_early_sheds_rows_for_good(start):
    balance = SampleBalancer(2, None)
    run(balance, [1, 1], start)
    assert all(shares == pytest.approx((0.25, 0.75)) for shares in run(balance, [3, 1], 20)[6:])

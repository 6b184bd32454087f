"""When experts move under measured speeds, on made-up timings."""

from oddfleet.config.options import Experts
from oddfleet.layouts.experts.placement import ExpertCosts, ExpertPlacement

EVEN = [1000] * 6


def expert_placement(bytes_per_second):
    """Six experts. A token takes a millisecond at a pace of 1, and an expert's move 4 bytes."""
    options, costs = Experts(rebalance=1, lend=False), ExpertCosts([1] * 6, [1] * 6, [4] * 6)
    return ExpertPlacement(options, [costs], [1, 1], [10**6] * 2, 0, bytes_per_second, measured=True)


def step(seats, loads, paces=(1, 1)):
    work = [sum(load for load, owner in zip(loads, seats.owners[0], strict=True) if owner == r) for r in range(2)]
    seats.time([{"work": each, "seconds": each * pace / 1000} for each, pace in zip(work, paces, strict=True)], paces)
    return bool(seats.revise([[loads]], 1))


def test_a_rank_that_slows_down_gives_up_experts_and_gets_them_back():
    seats = expert_placement(100)
    for paces, held in (((1, 1), 3), ((1, 2), 2), ((1, 50), 0), ((1, 1), 3)):
        for _ in range(8):
            step(seats, EVEN, paces)
        assert seats.owners[0].count(1) == held


def test_on_a_slow_link_experts_move_only_for_a_load_that_lasts():
    seats = expert_placement(1)
    drifted = [2000 if owner == 0 else 500 for owner in seats.owners[0]]
    assert not any(step(seats, loads) for loads in [drifted, EVEN] * 10)
    assert [step(seats, drifted) for _ in range(6)].count(True) == 1

"""Placing, moving and lending experts, as pure functions."""

from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.layouts.experts.placement import Demand, busy_seconds, improve, lend, place

PLENTY = [1e9] * 4
WORK = st.lists(st.integers(0, 50), min_size=1, max_size=10)
PACES = st.lists(st.sampled_from([1, 1.5, 2, 10]), min_size=1, max_size=4)


def alike(work):
    return Demand(work, [1] * len(work))


def test_a_rank_twice_as_fast_gets_twice_the_experts():
    (owners,) = place([alike([1] * 9)], [1, 2], PLENTY[:2])
    assert (owners.count(0), owners.count(1)) == (6, 3)


def test_a_fast_rank_that_is_short_of_memory_gets_some_of_every_layer():
    assert [owners.count(0) for owners in place([alike([1] * 8)] * 3, [1, 9], [6, 99])] == [2, 2, 2]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(WORK, min_size=1, max_size=3), PACES, st.lists(st.integers(0, 12), min_size=4, max_size=4))
def test_experts_are_placed_whenever_they_fit(layers, paces, rooms):
    rooms = rooms[: len(paces)]
    placed = place(list(map(alike, layers)), paces, rooms)
    assert (placed is not None) == (sum(map(len, layers)) <= sum(rooms))
    assert all(sum(owners.count(rank) for owners in placed or ()) <= room for rank, room in enumerate(rooms))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(WORK, PACES, st.integers(0, 3))
def test_moves_never_slow_a_layer_or_overfill_a_rank(work, paces, free):
    owners = tuple(expert % len(paces) for expert in range(len(work)))
    better = improve(owners, alike(work), paces, [free] * len(paces))
    assert max(busy_seconds(better, work, paces)) <= max(busy_seconds(owners, work, paces))
    assert all(better.count(rank) <= owners.count(rank) + free for rank in range(len(paces)))
    assert (
        improve(better, alike(work), paces, [free + owners.count(r) - better.count(r) for r in range(len(paces))])
        == better
    )


def test_two_busy_experts_are_parted_by_one_move():
    assert improve((0, 0, 1, 1), alike([50, 50, 1, 1]), [1, 1], PLENTY[:2]) == (1, 0, 1, 1)


def test_an_expert_is_lent_only_where_the_link_and_the_memory_allow():
    def loans(free_bytes=20, bytes_per_second=1e9, token_bytes=0):
        loads, layer = [[200, 200], [100, 100]], Demand([1, 1], [10, 10])
        return lend((0, 0), loads, layer, [1, 2], [0, free_bytes], bytes_per_second, token_bytes)[0]

    assert loans() == {(1, 0): [99, 100]}  # The borrower's own tokens first. Each rank then needs about 400 seconds.
    assert loans(token_bytes=1e9) == {(1, 0): [0, 100]}
    assert loans(free_bytes=19) == loans(bytes_per_second=0.05) == {}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(WORK, PACES, st.sampled_from([0.1, 10, 1e9]))
def test_loans_serve_no_choice_twice_and_never_slow_a_layer(work, paces, bytes_per_second):
    owners, loads = tuple(e % len(paces) for e in range(len(work))), [work] * len(paces)
    loans, seconds = lend(owners, loads, alike([1] * len(work)), paces, PLENTY[: len(paces)], bytes_per_second)
    assert max(seconds) <= max(busy_seconds(owners, [len(paces) * each for each in work], paces))
    for expert, load in enumerate(work):
        served = [counts for (rank, lent), counts in loans.items() if lent == expert and rank != owners[expert]]
        assert all(sum(column) <= load for column in zip(*served, strict=True))

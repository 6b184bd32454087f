"""The search on small made-up problems, against trying every program."""

import itertools
import math
import random

import pytest

from oddfleet.config.fleet import Collective
from oddfleet.config.shares import normalise
from oddfleet.layouts.spmd import search as choosing
from oddfleet.layouts.spmd.cost import ideal_collectives
from oddfleet.layouts.spmd.problem import (
    AXES,
    PARTIAL,
    WHOLE,
    Choice,
    Cost,
    Extent,
    FleetFigures,
    Load,
    Option,
    Prices,
    Problem,
    TensorPlacement,
    TransferCost,
    Units,
    costs,
)
from oddfleet.layouts.spmd.search import balanced, choose, search

ROWS, FEATURES = Units("rows", 600), Units("weights", 1200)
BY_ROWS, BY_FEATURES = TensorPlacement("S", 0, 1, ROWS), TensorPlacement("S", 1, 1, FEATURES)


def fleet(speeds, mbit=1000, memory=None, **more):
    return FleetFigures(speeds, memory or (math.inf,) * len(speeds), ideal_collectives(len(speeds), mbit, 1e-4), **more)


def by_speed(figures):
    return dict.fromkeys(AXES, normalise(figures.flops_per_second))


def random_problem(seed):
    draw = random.Random(seed)
    choices, tensors = [], {}
    for number in range(6):
        inputs = tuple(draw.randrange(number) for _ in range(draw.randint(1, 2) if number else 0))
        options = []
        for index in range(3):
            placements = [draw.choice([WHOLE, PARTIAL, BY_ROWS, BY_FEATURES]) for _ in range(len(inputs) + 1)]
            work, memory = (Load(draw.uniform(0, top), placements[-1].units) for top in (1e9, 1e6))
            cost = Cost((work,), (work,), memory=(memory,), summed_bytes=draw.uniform(0, 4e6) * (index == 0))
            options.append(Option(tuple(placements[:-1]), (placements[-1],), cost))
        choices.append(Choice(inputs, (number,), tuple(options)))
        tensors[number] = Extent(draw.randrange(1, 2_000_000), draw.random() < 0.8)
    return Problem(choices, tensors)


def judged(problem, picks, prices):
    spent = list(costs(problem, picks))
    seconds = sum(map(prices.seconds, spent)) + prices.exposed_seconds(sum(cost.summed_bytes for cost in spent))
    missing = prices.missing_bytes(spent).sum()
    return missing, 0 if missing else seconds


@pytest.mark.parametrize("seed", range(4))
def test_the_integer_program_finds_what_brute_force_finds(seed):
    problem = random_problem(seed)
    memory = [None, (3e6, 2e6, 1.5e6), (2e6, 1.5e6, 1e6), (1e5, 1e5, 1e5)][seed % 4]
    figures = fleet((4e10, 2e10, 1e10), memory=memory, hidden_seconds=0.02)
    prices = Prices(figures, by_speed(figures))
    picks, timed_out = choose(problem, prices, 0.1, 60)
    best = min(judged(problem, each, prices) for each in itertools.product(range(3), repeat=6))
    assert not timed_out
    assert judged(problem, picks, prices) == pytest.approx(best, rel=1e-5)


def test_the_search_is_deterministic_and_no_worse_than_where_it_starts():
    figures = fleet((4e10, 2e10, 1e10))
    for problem in map(random_problem, range(4)):
        found = search(problem, figures, by_speed(figures), AXES, (0,) * 6, 60)
        assert found == search(problem, figures, by_speed(figures), AXES, (0,) * 6, 60)
        assert found.seconds <= balanced(problem, (0,) * 6, Prices(figures, by_speed(figures)), AXES).seconds


def test_a_search_without_time_keeps_the_plain_program():
    figures = fleet((2e10, 1e10))
    found = search(random_problem(0), figures, by_speed(figures), AXES, (0,) * 6, 0)
    assert found.timed_out
    assert found.picks == (0,) * 6


def test_repeated_blocks_pick_alike_and_cost_the_same(monkeypatch):
    def block(number):
        split = Option((BY_ROWS,), (BY_ROWS,), Cost((Load(1e9, ROWS),)))
        return Choice((number - 1,), (number,), (Option((WHOLE,), (WHOLE,), Cost((Load(1e9),))), split), "block")

    choices = [Choice((), (0,), (Option((), (WHOLE,), Cost()),)), *map(block, range(1, 6))]
    problem = Problem(
        [*choices, Choice((5,), (), (Option((WHOLE,), (), Cost()),))], dict.fromkeys(range(6), Extent(6_000_000, True))
    )
    figures = fleet((1e10, 1e10))
    prices = Prices(figures, by_speed(figures))
    unfolded = choose(problem, prices, 0.1, 60)
    monkeypatch.setattr(choosing, "_FOLD_FROM", 0)
    assert choose(problem, prices, 0.1, 60) == unfolded == ((0, 1, 1, 1, 1, 1, 0), False)


def only(*spent):
    return Problem([Choice((), (), (Option((), (), cost),)) for cost in spent], {}), (0,) * len(spent)


def test_ratios_make_up_for_work_that_every_rank_does():
    figures = fleet((3e10, 1e10))
    found = balanced(*only(Cost((Load(3e10, ROWS), Load(1e9)))), Prices(figures, by_speed(figures)), AXES)
    # (30 r + 1) / 3 = 30 (1 − r) + 1
    assert found.ratios["rows"][0] == pytest.approx(92 / 120, abs=1e-5)
    assert found.seconds == pytest.approx(0.8)


def test_rows_and_weights_get_ratios_of_their_own_where_memory_is_short():
    figures = fleet((3e10, 1e10), memory=(4e8, 1e10))
    wait = (TransferCost("all_reduce", 4),)
    program = only(
        Cost((Load(1e10, ROWS),), transfers=wait), Cost((Load(1e10, FEATURES),), memory=(Load(1e9, FEATURES),))
    )
    found = balanced(*program, Prices(figures, by_speed(figures)), AXES)
    assert found.ratios["rows"][0] == pytest.approx(0.75)
    assert found.ratios["weights"][0] == pytest.approx(0.4)
    assert not any(found.missing_bytes)


def test_padding_pulls_the_ratios_toward_even_ones():
    program = only(Cost((Load(1e9, ROWS),), transfers=(TransferCost("all_gather", 1e7, ROWS),)))
    for padding, expected in [("padded", 0.5), ("exact", 0.75)]:
        figures = fleet((3e10, 1e10), padding=padding)
        assert balanced(*program, Prices(figures, by_speed(figures)), AXES).ratios["rows"][0] == pytest.approx(expected)


def test_a_collective_is_padded_only_where_that_is_cheaper():
    collectives = ideal_collectives(2, 1000, 0) | {"padded_all_gather": Collective("padded_all_gather", 0, 3e8)}
    figures = FleetFigures((1e10, 1e10), (math.inf,) * 2, collectives)
    gather = TransferCost("all_gather", 1e6, ROWS, backward=False)
    assert Prices(figures, {"rows": (0.52, 0.48)}).padded(gather)
    assert not Prices(figures, {"rows": (0.8, 0.2)}).padded(gather)

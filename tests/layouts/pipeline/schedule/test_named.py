import pytest

from oddfleet import Error
from oddfleet.config.options import SCHEDULES
from oddfleet.layouts.pipeline.schedule import PassCosts, chunk_devices, simulate
from oddfleet.layouts.pipeline.schedule_search import make_schedule

# Qi et al., 2024, on 8 stages: microbatches; F, B, W and a transfer; memory from B to W; the bubble rates.
PAPER = [
    (24, (18.522, 18.086, 9.337, 0.601), 0.366, (0.2431, 0.1585, 0.1083, 0.0433)),
    (32, (18.513, 18.086, 9.331, 0.626), 0.366, (0.1985, 0.1242, 0.0837, 0.0039)),
    (64, (18.546, 18.097, 9.321, 0.762), 0.366, (0.1240, 0.0674, 0.0444, 0.0026)),
    (24, (29.718, 29.444, 19.927, 0.527), 0.432, (0.2347, 0.1323, 0.0698, 0.0029)),
    (32, (29.802, 29.428, 19.530, 0.577), 0.432, (0.1898, 0.1045, 0.0559, 0.0022)),
    (64, (29.935, 29.621, 19.388, 0.535), 0.432, (0.1091, 0.0554, 0.0294, 0.0010)),
]


def equal_stages(kind, stages, **figures):
    return PassCosts.uniform(stages, chunks=len(chunk_devices(kind, stages)), **figures)


def letters(kind, stages, microbatches, warmup=None):
    return make_schedule(kind, stages, microbatches, equal_stages(kind, stages), warmup).letters


@pytest.mark.parametrize(("microbatches", "seconds", "kept", "rates"), PAPER)
def test_bubble_rates_are_the_papers(microbatches, seconds, kept, rates):
    costs = PassCosts.uniform(8, *seconds, kept=kept, memory=16)
    *named, auto = (
        simulate(make_schedule(kind, 8, microbatches, costs), costs) for kind in ("1f1b", "zb-h1", "zb-h2", "auto")
    )
    assert [round(timeline.bubble, 4) for timeline in named] == list(rates[:3])
    assert round(auto.bubble, 4) <= rates[3]
    assert max(auto.peaks) <= 16


def test_orders_follow_the_rule():
    assert letters("zb-h1", 4, 8) == [
        "FFFFBWFBWFBWFBWFBWBWBWBW",
        "FFFBFBWFBWFBWFBWFBWBWBWW",
        "FFBFBFBWFBWFBWFBWFBWBWWW",
        "FBFBFBFBWFBWFBWFBWFBWWWW",
    ]
    assert letters("gpipe", 2, 3) == ["FFFBWBWBW"] * 2
    assert letters("1f1b", 2, 3) == ["FFBWFBWBW", "FBWFBWFBW"]
    assert letters("zb-h2", 2, 4) == ["FFFBWFBWBWBW", "FBFBFBWFBWWW"]


@pytest.mark.parametrize("stages", [1, 2, 3, 5])
def test_zb_v_has_no_bubble_in_the_memory_of_1f1b(stages):
    costs = equal_stages("zb-v", stages, kept=1)
    schedule = make_schedule("zb-v", stages, 3 * stages, costs)
    timeline = simulate(schedule, costs)
    assert schedule.devices == (*range(stages), *reversed(range(stages)))
    assert timeline.bubble == 0
    assert max(timeline.peaks) == stages


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("warmup", [1, 2, 6, 7])
def test_the_warm_up_is_the_forwards_of_the_first_chunk_before_its_first_b(kind, warmup):
    schedule = make_schedule(kind, 3, 9, equal_stages(kind, 3), warmup)
    assert [action.kind for action in schedule.orders[0] if action.chunk == 0].index("B") == warmup


@pytest.mark.parametrize("kind", ["1f1b", "zb-h1", "zb-h2", "zb-v"])
def test_a_deeper_warm_up_hides_a_slow_link(kind):
    costs = equal_stages(kind, 3, delay=3)
    usual, deep = (simulate(make_schedule(kind, 3, 32, costs, warmup), costs).seconds for warmup in (None, 16))
    assert deep < 0.8 * usual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("zb", 2, 4, None), "Unknown schedule 'zb'. The schedules are auto, gpipe"),
        (("1f1b", 0, 4, None), "stages must be"),
        (("auto", 2, 0, None), "microbatches must be"),
        (("zb-v", 2, 4, 0), "warmup must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    *counts, warmup = arguments
    with pytest.raises(Error, match=message):
        make_schedule(*counts, PassCosts.uniform(2), warmup)

from dataclasses import replace

import pytest

from oddfleet import Error
from oddfleet.layouts.pipeline.schedule import Action, PassCosts, Schedule, simulate
from oddfleet.layouts.pipeline.schedule_search import make_schedule


def written(*orders, joined=False):
    """From orders such as "F0 B0 W0", one chunk a device."""
    actions = tuple(tuple(Action(word[0], s, int(word[1])) for word in text.split()) for s, text in enumerate(orders))
    return Schedule("own", actions, tuple(range(len(orders))), 2, joined)


def starts(timeline, device):
    return [each.start for each in timeline.passes[device]]


BY_TURNS, DEEP = "F0 B0 W0 F1 B1 W1", "F0 F1 B0 W0 B1 W1"


def test_a_joined_gradient_leaves_after_w():
    costs = PassCosts.uniform(2, 1, 2, 4, delay=0.5)
    assert starts(simulate(written(DEEP, BY_TURNS), costs), 0) == [0, 1, 5, 7, 12, 14]
    joined = simulate(written(DEEP, BY_TURNS, joined=True), costs)
    assert starts(joined, 0) == [0, 1, 9, 11, 16, 18]
    assert (joined.seconds, joined.bubble) == (22, 1 - 14 / 22)


def test_transfers_queue_in_each_direction_apart():
    timeline = simulate(written(DEEP, BY_TURNS), PassCosts.uniform(2, delay=6, occupied=5))
    assert starts(timeline, 1) == [7, 8, 9, 12, 13, 14]
    assert starts(timeline, 0) == [0, 1, 15, 16, 20, 21]


def test_the_turn_of_a_v_crosses_no_link():
    costs = PassCosts.uniform(2, 2, 2, 2, delay=10, chunks=4)
    assert starts(simulate(make_schedule("zb-v", 2, 1, costs), costs), 1)[:2] == [11, 12]


def test_memory_is_held_from_f_to_b_and_kept_until_w():
    costs = PassCosts.uniform(2, held=3, kept=1, memory=5)
    timeline = simulate(written(DEEP, "F0 B0 F1 B1 W0 W1"), costs)
    assert (timeline.peaks, timeline.fits) == ((6, 4), False)
    assert simulate(written(DEEP, BY_TURNS), replace(costs, memory=(6, 3))).fits


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (written(BY_TURNS, DEEP), "deadlocks: device 0 waits to run B of chunk 0 for microbatch 0; device 1 waits"),
        (written(DEEP, "F0 W0 B0 F1 B1 W1"), "deadlocks"),
        (written(DEEP, "F0 B0 W0 F1 B1"), "Chunk 1 must run W once"),
        (written(DEEP + " B1", BY_TURNS), "Chunk 0 must run B once"),
        (written("F1 F0 B0 W0 B1 W1", BY_TURNS), "in order"),
        (written(DEEP, "F0 B0 F1 W0 B1 W1", joined=True), "joins B and W"),
        (replace(written(DEEP, BY_TURNS), devices=(1, 0)), "doesn't hold it"),
        (written(DEEP, ""), "nothing to do"),
    ],
)
def test_a_broken_schedule_is_refused(schedule, message):
    with pytest.raises(Error, match=message):
        simulate(schedule, PassCosts.uniform(2))

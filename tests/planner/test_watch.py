import pytest

from oddfleet.data.stats import StepStats
from oddfleet.planner.balancer import SlowdownWatch


def messages(seconds, busy, leads=(0, 0), rows=None):
    watch = SlowdownWatch(1.0, ["0 (a)", "1 (b)"])
    said = [
        watch.observe(
            each,
            [StepStats(samples=count, busy_seconds=b, lead_seconds=lead) for b, lead in zip(busy, leads, strict=True)],
        )
        for each, count in zip(seconds, rows or [8] * len(seconds), strict=True)
    ]
    return list(filter(None, said))


@pytest.mark.parametrize(
    ("busy", "leads", "words"),
    [
        ((0.9, 2.9), (0, 0), "Rank 1 (b) computes for 2.90 s"),
        ((0.9, 0.9), (0, 2), "Rank 1 (b) spends 2.00 s between"),
        ((0.9, 0.9), (0, 0), "goes to transfers"),
    ],
)
def test_steps_that_stay_slow_are_explained_once(busy, leads, words):
    (message,) = messages([3] * 60, busy, leads)
    assert message.startswith("Steps take 3.00 s, and the plan predicted 1.00 s.")
    assert words in message


def test_slow_spells_and_larger_batches_are_no_news():
    assert not messages(([3] * 15 + [1]) * 4, (0.9, 0.9))
    assert not messages([1] + [3] * 40, (2.9, 2.9), rows=[8] + [24] * 40)

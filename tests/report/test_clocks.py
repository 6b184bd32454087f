import random

import pytest

from oddfleet.engine.tracing import offset_between


def visits(latency, ahead, rng):
    """Of two ranks that go through exchanges, with messages that are now and then held up."""
    main, other, entered = [], [], (0.0, rng.random())
    for _ in range(12):
        left = [max(entered[me], entered[1 - me] + latency * rng.choice([1, 1, 9])) + 1e-6 for me in (0, 1)]
        main.append((entered[0], left[0]))
        other.append((entered[1] + ahead, left[1] + ahead))
        entered = left
    return main, other


@pytest.mark.parametrize("latency", [1e-4, 0.05])
@pytest.mark.parametrize("ahead", [-86_400.25, 0, 3.5])
def test_an_offset_is_found_to_within_the_latency(latency, ahead):
    for seed in range(20):
        offset = offset_between(*visits(latency, ahead, random.Random(seed)))
        assert abs(offset.seconds - ahead) <= offset.error_seconds <= 1.1 * latency
        assert ahead or offset.seconds == 0

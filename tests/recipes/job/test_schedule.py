import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.recipes.job.config import Config
from oddfleet.recipes.job.optimizers import rate_factor, total_steps, with_schedule_defaults


def factors(config):
    return [rate_factor(config, 2, step) for step in range(total_steps(config, 2))]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "cosine", "steps": 5, "warmup": 2}, [0.5, 1, 1, 0.75, 0.25]),
        ({"schedule": "linear", "steps": 6, "warmup": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "constant", "epochs": 2}, [1, 1, 1, 1]),
        ({"schedule": "step", "steps": 4}, [1, 1, 0.1, 0.01]),
        ({"schedule": "step", "epochs": 3, "decay_epochs": "0.5,2", "decay_factor": 0.5}, [1, *[0.5] * 3, 0.25, 0.25]),
    ],
)
def test_the_rate_follows_the_schedule(settings, expected):
    assert factors(Config(**settings)) == pytest.approx(expected)


@given(st.sampled_from(["cosine", "linear", "step", "constant"]), st.integers(1, 200), st.none() | st.integers(0, 300))
def test_every_step_has_a_rate_above_zero_that_never_rises_after_the_warm_up(schedule, steps, warmup):
    config = with_schedule_defaults(Config(schedule=schedule, steps=steps, warmup=warmup), 2)
    rates = factors(config)
    assert all(0 < rate <= 1 for rate in rates)
    assert rates[config.warmup :] == sorted(rates[config.warmup :], reverse=True)

import pytest

from oddfleet.bench.comparison import Comparison, summarize


def test_the_limit_adds_up_the_speeds_and_medians_ignore_an_outlier():
    fast = {"alone": [1.0, 9.0, 1.0], "ddp": [1.4, 1.5, 7.0]}
    slow = {"alone": [3.0, 3.0, 0.1], "ddp": [1.4, 1.5, 7.0]}
    assert summarize([slow, fast]) == pytest.approx({"ddp": 1.5, "alone": 1.0, "limit": 0.75})


def test_the_table_gives_each_part_of_the_limit():
    seconds = {"ddp": 1.5, "alone": 1.0, "limit": 0.75}
    assert str(Comparison("gpt", 1234, 32, 128, "gloo", ("cpu", "cpu"), seconds)).splitlines() == [
        "gpt, 1,234 parameters, 32 rows of 128 tokens, on cpu, cpu (gloo)",
        "",
        "contender  step    of the limit",
        "ddp        1.50 s  50%",
        "alone      1.00 s  75%",
        "limit      750 ms  100%",
    ]

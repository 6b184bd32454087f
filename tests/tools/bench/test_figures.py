import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.tools.bench.figures import (
    Comparison,
    Figures,
    RankRecord,
    StepWork,
    Turn,
    Variation,
    format_comparison,
    limit_seconds,
    summarize,
)
from oddfleet.tools.bench.options import Setup

WORK = StepWork(rows=32, length=100, flops=6e12)
CPUS = [False, False]


def record(*turns, measured=None, together=None):
    """Each turn is a list of steps, of which half is forward."""
    memory = {"peak": {"allocated": None, "reserved": 5_000_000, "host": 9_000_000}}
    turns = [
        Turn(
            seconds=together or sum(steps),
            step_seconds=steps,
            phase_seconds={"forward": sum(steps) / 2},
            counted_bytes=1000 * len(steps),
            measured_bytes=measured,
            skipped=0,
        )
        for steps in turns
    ]
    return RankRecord(0.1, 0.2, 0.3, memory, turns)


def test_the_limit_adds_up_the_speeds_and_medians_ignore_an_outlier():
    records = {0: record([3.0], [3.0], [0.1]), 1: record([1.0], [9.0], [1.0])}
    alone = summarize(records, WORK, CPUS, ours=False, apart=True)
    assert (alone.seconds, alone.tflops_per_device, alone.bytes_source) == (1.0, 6.0, None)
    assert limit_seconds(list(records.values())) == pytest.approx(0.75)


def test_a_step_takes_as_long_as_its_slowest_rank():
    records = {0: record([1.0, 1.0], together=6), 1: record([2.0, 4.0])}
    figures = summarize(records, WORK, CPUS, ours=False, apart=False)
    assert (figures.over_steps, figures.over_ranks) == (Variation(3, 3, 1), Variation(2, 2, 1))
    assert (figures.seconds, figures.tflops_per_device) == (3, 1)
    assert figures.tokens_per_second == pytest.approx(3200 / 3)
    assert [rank.phases["wait"] for rank in figures.ranks] == pytest.approx([2 / 3, 0])


@pytest.mark.parametrize(
    ("measured", "ours", "expected"),
    [(1500, True, (1500, "measured")), (None, True, (1000, "counted")), (None, False, (1000, "derived"))],
)
def test_bytes_say_where_they_come_from(measured, ours, expected):
    records = {0: record([1.0], measured=1500), 1: record([1.0], measured=measured)}
    figures = summarize(records, WORK, CPUS, ours=ours, apart=False)
    assert (figures.bytes_sent, figures.bytes_source) == expected


@given(st.lists(st.lists(st.floats(1e-3, 1e3), min_size=2, max_size=2), min_size=1, max_size=4))
def test_the_phases_make_up_the_step(steps_by_rank):
    together = max(map(sum, steps_by_rank))
    records = {rank: record(steps, together=together) for rank, steps in enumerate(steps_by_rank)}
    phases = summarize(records, WORK, [False] * len(records), ours=True, apart=False).phases
    assert sum(phases.values()) == pytest.approx(1)
    assert min(phases.values()) >= 0


def comparison():
    ddp = summarize({0: record([1.5]), 1: record([1.5])}, WORK, [True, True], ours=False, apart=False)
    contenders = {"ddp": ddp, "fsdp2": Figures("failed", 'Rank 1: A "reason", at length.')}
    seconds = {"ddp": 1.5, "limit": 0.75}
    return Comparison("gpt", 1234, 32, 100, "nccl", ("cuda:0", "cuda:1"), seconds, 6.0, (1, 1), Setup(), contenders)


def test_the_table_starts_with_the_result():
    assert format_comparison(comparison()).splitlines()[:6] == [
        "gpt, 1,234 parameters, 32 rows of 100 tokens, adamw, 6 TFLOP a step, on cuda:0, cuda:1 (nccl)",
        "",
        "contender  step    tokens/s  TFLOP/s a device  sent a rank   peak memory  of the limit",
        "ddp        1.50 s  2,133     2                 1 kB derived  5 MB         50%",
        'fsdp2      failed: Rank 1: A "reason", at length.',
        "limit      750 ms  4,267     -                 -             -            100%",
    ]


def test_csv_has_a_line_for_each_rank_and_for_each_failure():
    _, second, failed = csv.DictReader(io.StringIO(comparison().to_csv()))
    wanted = ("contender", "rank", "device", "seconds", "over_steps_median", "rank_memory_peak_host", "limit_seconds")
    assert [second[name] for name in wanted] == ["ddp", "1", "cuda:1", "1.5", "1.5", "9000000", "0.75"]
    assert (failed["status"], failed["reason"], failed["seconds"]) == (
        "failed",
        'Rank 1: A "reason", at length.',
        "",
    )

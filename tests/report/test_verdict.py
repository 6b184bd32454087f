"""What limits a run, from timings that are given."""

import pytest

from oddfleet.report.run import rank_times, read_run, verdict
from tests.report.folders import RELEASED, entry, lines, write

SLOW = {"bytes_per_second": 1.25e6}
CASES = {
    "computing": (entry(waits=(0.1, 0.1)), {}, ["Computing", "90%"]),
    "one device": (entry(waits=(0,), sent=0), {}, ["Computing", "its one device"]),
    "an idle rank": (entry(waits=(0, 0.95)), {"shares": (1, 0)}, ["Computing", "the one rank that has work"]),
    "a slow rank": (entry(waits=(0.6, 0, 0.7)), {}, ["rank 1 (cpu on box)", "others wait for 65%"]),
    "a slow rank behind a hidden transfer": (entry(waits=(0.7, 0.01)), SLOW, ["One rank", "rank 1"]),
    "a slow link": (entry(waits=(0.6, 0.7)), SLOW, ["network", "1 MB a step over 10 Mbit/s", "60%", "lossy"]),
    "short steps": (entry(3e-4, (2e-4, 2e-4), sent=10), {}, ["network", "each message"]),
    "a bubble": (entry(waits=(0.4, 0.45)), {"layout": "pipeline"}, ["bubble", "40%"]),
    "turns": (entry(waits=(0.4, 0.4), common=0), SLOW, ["by turns", "40%"]),
    "a slow loader": (entry(waits=(0.6, 0), between=(0, 0.6)), {}, ["rank 1", "60%", "loading data"]),
}


@pytest.mark.parametrize(("times", "options", "words"), CASES.values(), ids=CASES)
def test_it_names_the_limit(tmp_path, times, options, words):
    size = len(times["seconds"])
    records = lines(12, size=size, ranks=times, seconds=times["seconds"][0])
    sentence = verdict(read_run(write(tmp_path, records, size, **options)))
    assert all(word in sentence for word in words), sentence
    assert ". " not in sentence


def test_only_the_wait_that_all_share_and_the_link_explains_is_sending(tmp_path):
    run = read_run(write(tmp_path, lines(12, ranks=entry(waits=(0.5, 0.3))), bytes_per_second=5e6))
    link = 1e6 / 5e6 + 2 * 1e-4
    assert rank_times(run) == [pytest.approx((1 - wait, link, wait - link, 0)) for wait in (0.5, 0.3)]


def test_pauses_are_told_from_a_slow_loader(tmp_path):
    records = lines(25, ranks=entry(waits=(0, 0), between=(0.5, 0.5)))
    records[20]["between_seconds"] = 10
    assert "evaluate or save" in verdict(read_run(write(tmp_path, records)))


def test_the_first_steps_of_each_start_and_an_earlier_fleet_do_not_count(tmp_path):
    def stretch(first, size, wait):
        records = lines(12, first, size, ranks=entry(waits=(wait,) * size))
        return [r | {"seconds": 9, "ranks": entry(9, (8,) * size)} for r in records[:4]] + records[4:]

    run = read_run(write(tmp_path, stretch(1, 3, 0.9) + stretch(13, 2, 0.1) + stretch(25, 2, 0.2)))
    assert run.per_step("seconds") == 1
    assert [time.computing for time in rank_times(run)] == pytest.approx([0.85, 0.85])


def test_a_run_that_diverged_or_never_stepped_says_so(tmp_path):
    assert "no longer learns" in verdict(read_run(write(tmp_path, lines(5) + lines(5, 6, loss=None, skipped=True))))
    assert "not finished a step" in verdict(read_run(write(tmp_path, [])))


def test_a_released_folder_claims_no_more_than_rank_0_knew():
    assert "rank 0, the only one on record" in verdict(read_run(RELEASED))

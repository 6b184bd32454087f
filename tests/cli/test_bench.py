import json

import pytest

TINY = ["--model", "gpt", "--batch-size", "4", "--length", "8", "--rounds", "1"]


def test_two_ranks_time_every_contender(oddfleet):
    names = ["oddfleet", "ddp", "ddp-1mb", "ddp-fp16", "ddp-powersgd", "oddfleet=data+powersgd:rank=16"]
    status, out, err = oddfleet("bench", *names, *TINY, "--devices", "cpu,cpu", "--json")
    assert status == 0, err
    figures = json.loads(out)
    assert list(figures["seconds"]) == [*names, "alone", "limit"]
    assert 0 < figures["seconds"]["limit"] < figures["seconds"]["alone"]
    assert (figures["devices"], figures["rows"]) == (["cpu", "cpu"], 4)
    assert err.count("Round 1 of 1") == 1


def test_one_rank_is_its_own_limit(oddfleet):
    status, out, _ = oddfleet("bench", "oddfleet=data+exact:bucket_mb=1", "ddp", *TINY, "--devices", "cpu")
    rows = [line.split() for line in out.splitlines()[3:]]
    assert status == 0
    assert [row[0] for row in rows] == ["oddfleet=data+exact:bucket_mb=1", "ddp", "alone", "limit"]
    assert rows[2][-1] == "100%"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model gtp", "Unknown model 'gtp'. The known ones: gpt,"),
        ("dpp", "Unknown contender 'dpp'. The known ones: ddp,"),
        ("oddfleet=dta", "Unknown layout 'dta'"),
        ("oddfleet=data+exakt", "Unknown sync 'exakt'"),
        ("--model gpt-1t", "Choose a smaller model"),
    ],
)
def test_bad_input_is_refused_before_any_step(oddfleet, line, message):
    status, out, err = oddfleet("bench", "--devices", "cpu", *line.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err

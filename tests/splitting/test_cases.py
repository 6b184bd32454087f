"""Every case ends as in one process, under every layout, or is refused before a wrong update."""

import functools

import pytest

from tests.ranks import attempt, on_ranks, succeeded
from tests.splitting.cases import CASES
from tests.splitting.scripts import compared

FLEETS = {
    "data": ("data", (5, 3), {}),
    "sharded": ("sharded:storage=2:1", (5, 3), {}),
    "pipeline": ("pipeline", (5, 3), {}),
    "data in microbatches, with an idle rank": ("data", (0, 2, 1), {"microbatch_size": 2}),
    "sharded in microbatches, with an idle rank": ("sharded:keep=none", (2, 0, 1), {"microbatch_size": 2}),
    "spmd": ("spmd:gflops=0.002/0.001", (1, 1), {}),
    "auto": ("auto", None, {}),
    "replicas of a pipeline": ("pipeline:replicas=2", (3, 3, 1, 1), {}),
}
QUICK = ["data"]
_IN_A_PART = 25


def names_for(fleet):
    """Microbatches that the user asks for have statistics of their own."""
    return [name for name in CASES if "microbatches" not in fleet or "batch norm" not in name or "critic" in name]


def all_cases(fleet, names):
    layout, shares, options = FLEETS[fleet]
    return {name: attempt(compared, CASES[name].make, layout, shares, **options) for name in names}


@functools.cache
def results(fleet, part):
    """Of a part of the cases, so that no set of ranks comes near the time limit."""
    names = names_for(fleet)[part * _IN_A_PART :][:_IN_A_PART]
    return on_ranks(len(FLEETS[fleet][1] or (1, 1)), all_cases, fleet, names)


@pytest.mark.parametrize(
    ("fleet", "name"),
    [
        pytest.param(
            fleet, name, marks=[pytest.mark.xdist_group(fleet), *[pytest.mark.thorough] * (fleet not in QUICK)]
        )
        for fleet in FLEETS
        for name in names_for(fleet)
    ],
)
def test_a_script_gets_what_one_process_gets(fleet, name):
    case = CASES[name]
    layout = FLEETS[fleet][0].partition(":")[0].replace("auto", "data")
    verdicts = [succeeded(result[name]) for result in results(fleet, names_for(fleet).index(name) // _IN_A_PART)]
    for verdict in verdicts:
        assert not verdict.problem
        assert not verdict.refusal or layout in case.refused_by.split(), verdict.refusal
    notices = [notice for notice in verdicts[0].notices if "is not split" in notice]
    if layout in case.split_by.split():
        assert not notices
    assert len(notices) <= 1
    assert all("split='always'" in notice for notice in notices)

import json
import sys
from pathlib import Path

import pytest

TINY = ["--model", "gpt", "--batch-size", "4", "--length", "8", "--rounds", "1"]
FAULT = "oddfleet=data+tests.tools.bench.faults.Fault:kind="


@pytest.mark.thorough
def test_two_ranks_time_every_contender_and_outlive_those_that_fail(oddfleet):
    names = ["oddfleet=data+powersgd:rank=16", "fsdp2:keep=forward,activations=recompute"]
    failures = {
        FAULT + "kill": ("does not fit", "Rank 1: It was killed by SIGKILL"),
        FAULT + "hoard": ("does not fit", "the budget is 400 MB"),
        FAULT + "raise": ("failed", "Rank 1: ValueError: a bug"),
    }
    flags = ["--devices", "cpu,cpu", "--warmup", "1", "--memory", "2GB,400MB", "--shares", "1,1"]
    flags += ["--profile", "traces", "--json"]
    path = ":".join([str(Path(__file__).parents[2]), *sys.path])
    status, out, err = oddfleet("bench", *failures, *names, *TINY, *flags, PYTHONPATH=path)
    assert status == 0, err
    figures = json.loads(out)
    assert list(figures["seconds"]) == [*names, "alone", "limit"]
    assert 0 < figures["seconds"]["limit"] < figures["seconds"]["alone"]
    assert (figures["devices"], figures["rows"], figures["parameters"]) == (["cpu", "cpu"], 4, 463_360)

    contenders = figures["contenders"]
    for name, (outcome, words) in failures.items():
        assert contenders[name]["status"] == outcome
        assert words in contenders[name]["reason"]
    assert contenders[names[1]]["bytes_sent"] == pytest.approx(1.5 * 4 * figures["parameters"], rel=0.02)
    assert contenders[names[1]]["tflop_per_step"] > 1.25 * figures["tflop_per_step"]
    for name in names:
        events = json.loads(Path(contenders[name]["trace"]).read_text())["traceEvents"]
        working = {event["pid"] for event in events if event["name"] == "forward"}
        assert working == {event["pid"] for event in events if event["name"] == "aten::addmm"} == {0, 1}
        phases = ["start", "build", "wrap", "forward", "backward", "optimizer", "peak"]
        assert phases in [list(rank["memory"]) for rank in contenders[name]["ranks"]]
        for rank in contenders[name]["ranks"]:
            # What an earlier contender hoarded doesn't count.
            assert 0 < rank["memory"]["peak"]["host"] - rank["memory"]["start"]["host"] < 300e6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model gtp!", "Unknown model 'gtp!'. The known ones: gpt,"),
        ("dpp", "Unknown contender 'dpp'. The known ones: ddp,"),
        ("fsdp2:kep=none", "Unknown option 'kep' of the contender fsdp2"),
        ("oddfleet=dta", "Unknown layout 'dta'"),
        ("oddfleet=data+exakt", "Unknown sync 'exakt'"),
        ("--memory lots", "memory must be a number of bytes"),
        ("--shares 3:1", "--shares takes a number for each rank"),
        ("--shares 3,1", "2 entries for 1 rank"),
        ("--json --csv", "Give one of them"),
        ("--profile /dev/null/traces", "Cannot write traces"),
    ],
)
def test_bad_input_is_refused_before_any_step(oddfleet, line, message):
    status, out, err = oddfleet("bench", "--devices", "cpu", *line.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.thorough
def test_ones_own_model_is_timed_beside_the_peers_that_can_take_it(oddfleet):
    model = f"{Path(__file__).parents[2] / 'examples' / 'own_model.py'}:build"
    names = ["oddfleet=pipeline:order=0+1+exact", "ddp", "1f1b"]
    flags = ["--devices", "cpu,cpu", "--warmup", "1", "--rounds", "1", "--json"]
    status, out, err = oddfleet("bench", *names, "--model", model, *flags)
    assert status == 0, err
    figures = json.loads(out)
    assert (list(figures["seconds"]), figures["rows"]) == ([*names[:2], "alone", "limit"], 12)
    assert "stages that are written for the model" in figures["contenders"]["1f1b"]["reason"]

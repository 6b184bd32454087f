import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet import Error, Plan
from oddfleet.config.plan import Alternative, mark_model, plan_to_json
from oddfleet.config.plan_file import check_plan, plan_from_json, read_plan
from oddfleet.config.shares import normalise

RELEASED = Path(__file__).parents[1] / "released" / "1" / "run" / "plan.json"
MODEL = mark_model("Net", {"weight": (3, 4), "bias": (3,)})
PLAN = Plan(
    layout="pipeline",
    options="microbatches=8",
    shares=(0.75, 0.25),
    predicted_seconds=1.5,
    devices=("cuda:0 on desk", "cuda:1 on desk"),
    hardware=("RTX 4090", "A100 80GB"),
    predicted_bytes=(20_000_000_000, 9_000_000_000),
    bottleneck="Rank 1 computes for longest.",
    notes=("powersgd would send less.",),
    alternatives=(
        Alternative(layout="data", shares=(1, 0), predicted_seconds=2.0, measured_seconds=2.1),
        Alternative(layout="experts", reason="The model has no experts."),
    ),
    model=MODEL,
    decisions={"cuts": [3], "kept_bytes": "all"},
)
REAL = ("cuda:0 on gpu-7", "cuda:1 on gpu-7"), ("NVIDIA GeForce RTX 4090", "NVIDIA A100-SXM4-80GB")


def edited(**changes):
    fields = json.loads(plan_to_json(PLAN)) | changes
    return plan_from_json(json.dumps({key: value for key, value in fields.items() if value is not ...}), "p.json")


def test_a_plan_prints_its_choice_predictions_and_runners_up():
    assert str(PLAN).splitlines() == [
        "Layout pipeline:microbatches=8, predicted: 1.50 s a step",
        "rank  device          kind       share  predicted memory",
        "0     cuda:0 on desk  RTX 4090   75.0%  20 GB",
        "1     cuda:1 on desk  A100 80GB  25.0%  9 GB",
        "Rank 1 computes for longest.",
        "powersgd would send less.",
        "",
        "runner-up  ranks at work  predicted  measured",
        "data       1 of 2         2.00 s     2.10 s",
        "Passed over experts: The model has no experts.",
    ]


def test_a_saved_plan_comes_back_whole(tmp_path):
    PLAN.save(tmp_path / "p.json")
    plan = read_plan(tmp_path / "p.json")
    assert (plan, plan.decisions, hash(plan)) == (PLAN, PLAN.decisions, hash(PLAN))
    assert [path.name for path in tmp_path.iterdir()] == ["p.json"]


@settings(max_examples=20)
@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=9).filter(any))
def test_shares_come_back_to_the_bit(shares):
    plan = Plan(layout="data", shares=normalise(shares), predicted_seconds=1.0)
    assert plan_from_json(plan_to_json(plan), "p.json") == plan


def test_a_released_plan_opens_and_suits_any_model_on_its_fleet():
    plan = read_plan(RELEASED)
    assert (plan.layout, plan.shares) == ("data", (2 / 3, 1 / 3))
    check_plan(plan, MODEL, ["cpu on another"] * 2, ["Xeon, 1 thread"] * 2)


@pytest.mark.parametrize(
    ("changes", "choice"),
    [
        ({"shares": [1, 3]}, ("pipeline", "microbatches=8", (0.25, 0.75))),
        ({"layout": "sharded:keep=all", "options": ""}, ("sharded", "keep=all", (0.75, 0.25))),
    ],
)
def test_an_edited_choice_drops_what_followed_from_the_old_one(changes, choice):
    plan = edited(**changes)
    assert (plan.layout, plan.options, plan.shares) == choice
    assert (plan.predicted_seconds, plan.predicted_bytes, plan.decisions, plan.model) == (None, (), {}, MODEL)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shares": ..., "share": [1, 1]}, "unknown key `share`. Did you mean `shares`?"),
        ({"shares": ...}, "`shares` is missing. Add it, as a list"),
        ({"shares": "3,1"}, '`shares` is "3,1". Write a list'),
        ({"shares": [1, "half"]}, '`shares[1]` is "half". Write a number'),
        ({"shares": [0, 0]}, "one at least above 0"),
        ({"shares": [2, -1]}, "0 or more"),
        ({"shares": []}, "for each rank"),
        ({"shares": [1]}, "`shares` has 1 entries and `devices` has 2"),
        ({"layout": "pipelin"}, "Did you mean `pipeline`?"),
        ({"layout": "data"}, '`options` is "microbatches=8". Unknown option'),
        ({"options": "replicas=3"}, "there are 2 in all"),
        ({"options": {"microbatches": 4}}, "Write text in quotes"),
        ({"model": {"name": "Net"}}, "`model.parameters` is missing"),
        ({"predicted_seconds": "3 GB"}, "30 ms"),
        ({"version": 2}, "Upgrade"),
        ({"version": ...}, "`version` is missing"),
        ({"format": "oddfleet-fleet"}, "Check the path"),
    ],
)
def test_a_mistake_gets_the_file_the_key_and_the_fix(changes, words):
    with pytest.raises(Error, match=r"^p\.json") as raised:
        edited(**changes)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "No such file"),
        (b"", "is not JSON"),
        (b"\x80\x02tensor", "not text"),
        (plan_to_json(PLAN)[:90].encode(), "is whole"),
        (plan_to_json(PLAN).replace("0.25", "0.25,").encode(), "commas"),
        (plan_to_json(PLAN).replace('"details"', '"layout"').encode(), "`layout` is given twice"),
    ],
)
def test_a_file_that_cant_be_read_is_named(tmp_path, data, words):
    if data is not None:
        (tmp_path / "p.json").write_bytes(data)
    with pytest.raises(Error, match=rf"p\.json.*{words}"):
        read_plan(tmp_path / "p.json")


def test_saving_where_no_file_can_be_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "p.json"):
        with pytest.raises(Error, match="Can't save the plan"):
            PLAN.save(path)


def test_a_plan_for_a_described_fleet_suits_the_real_machines():
    check_plan(PLAN, MODEL, *REAL)
    check_plan(replace(PLAN, hardware=("new card (as described)", "A100 40GB")), MODEL, *REAL)
    laptops = replace(PLAN, devices=("cpu on a", "cpu on b"), hardware=("CPU", "Xeon, 8 threads"))
    check_plan(laptops, MODEL, ["cpu on vm"] * 2, ["Apple M2, 4 threads", "Xeon, 1 thread"])


@pytest.mark.parametrize(
    ("model", "devices", "hardware", "words"),
    [
        (mark_model("Other", {"weight": (9,)}), *REAL, "model: Net with 15 parameters. This one is Other with 9"),
        (mark_model("Net", {"weight": (4, 3), "bias": (3,)}), *REAL, "in other shapes"),
        (MODEL, ["cpu on a"], [], r"fleet: 2 ranks \(cuda:0 on desk, cuda:1 on desk\). This one has 1 rank \(cpu on a"),
        (MODEL, ["cuda:0 on a", "cpu on a"], [], "rank 1 is cuda:1 on desk, and here that is cpu on a"),
        (MODEL, REAL[0], ["Tesla T4", "A100"], "rank 0 is RTX 4090, and here that is Tesla T4"),
        (MODEL, REAL[0], ["RTX 4090", "NVIDIA A100-SXM4-40GB"], "rank 1 is A100 80GB"),
        (MODEL, REAL[0], REAL[1][::-1], "in another order"),
        (MODEL, ["cuda:0 on a", "cuda:0 on b"], REAL[1], "share the host desk, and here they are on a and b"),
    ],
)
def test_a_plan_for_another_model_or_fleet_is_refused_by_name(model, devices, hardware, words):
    with pytest.raises(Error, match=rf"The plan in p\.json was made for another .*{words}"):
        check_plan(edited(), model, devices, hardware)

"""Scripts end on a fleet with the weights and the logs that they get from the plain trainer in one process."""

import functools
import tempfile
from pathlib import Path

import pytest
import torch

import oddfleet
from tests.ranks import attempt, on_ranks, succeeded

FLEETS = {
    "data": {"layout": "data", "shares": (3, 1)},
    "sharded": {"layout": "sharded", "shares": (2, 1, 1)},
    "data on three": {"layout": "data", "shares": (1, 1, 2)},
    "sharded on two": {"layout": "sharded", "shares": (1, 2)},
    "auto": {},
    "pipeline": {"layout": "pipeline", "shares": (1, 1)},
}
NAMES = [
    "classification",
    "class weights, in small batches",
    "class weights",
    "the best model",
    "only the best model",
    "translation",
    "sft",
    "sft with lora, in small batches",
    "sft with packing and lora",
    "sft without padding",
    "dpo",
    "dpo with adapters",
    "dpo in small batches",
]
QUICK = {"data": ["classification", "translation", "sft with lora, in small batches", "dpo"]}


def on_a_fleet(options):
    return lambda kind: functools.partial(oddfleet.hf.wrap(kind), fleet=options)


def run(names, options, folder, resume=False, **changes):
    from tests.hf.scripts import outcome

    use = (lambda kind: kind) if options is None else on_a_fleet(options)
    if options is not None:
        import oddfleet.hf  # noqa: F401
    return {
        name: attempt(outcome, name, use, folder / name, resume and str(folder / name / resume), **changes)
        for name in names
    }


def ranks_of(options):
    return len((options or {}).get("shares", (1, 1))) if options is not None else 1


@functools.cache
def results(fleet, names):
    options = FLEETS.get(fleet)
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(ranks_of(options), run, names, options, Path(folder))


def assert_same(actual, expected):
    # transformers takes losses and norms in float32, whatever the model's type.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6, check_dtype=False)


def cases():
    quick = tuple(name for names in QUICK.values() for name in names)
    for fleet in FLEETS:
        # With adapters, DPO calls the model twice, and its loss has no graph.
        listed = [name for name in NAMES if (fleet, name) != ("pipeline", "dpo with adapters")]
        for name in listed:
            if name in QUICK.get(fleet, ()):
                yield pytest.param(
                    fleet, name, tuple(QUICK[fleet]), quick, marks=pytest.mark.xdist_group("hf"), id=f"{fleet}-{name}"
                )
            else:
                rest = tuple(each for each in listed if each not in QUICK.get(fleet, ()))
                marks = [pytest.mark.thorough, pytest.mark.xdist_group(f"hf {fleet}")]
                yield pytest.param(fleet, name, rest, tuple(NAMES), marks=marks, id=f"{fleet}-{name}")


@pytest.mark.parametrize(("fleet", "name", "beside", "references"), list(cases()))
def test_a_script_gets_what_one_process_gets(fleet, name, beside, references):
    expected, _ = succeeded(results(None, references)[0][name])
    for result in results(fleet, beside):
        actual, notices = succeeded(result[name])
        assert_same(actual, expected)
        assert not notices


@pytest.mark.thorough
@pytest.mark.parametrize(("first", "second"), [("sharded", "data"), ("data", "sharded"), (None, "sharded on two")])
def test_a_run_resumes_on_another_fleet(tmp_path, first, second):
    names = ["classification", "translation", "sft with lora, in small batches", "dpo"]
    saving = {"save_strategy": "steps", "save_steps": 1}
    options = FLEETS.get(first)
    whole = on_ranks(ranks_of(options), functools.partial(run, **saving), names, options, tmp_path)[0]
    options = FLEETS[second]
    for resumed in on_ranks(ranks_of(options), run, names, options, tmp_path, "checkpoint-2"):
        for name in names:
            actual, expected = succeeded(resumed[name])[0], succeeded(whole[name])[0]
            assert_same(actual["weights"], expected["weights"])
            assert_same(*([line["loss"] for line in each["logs"] if "loss" in line] for each in (actual, expected)))

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from oddfleet import Trainer
from oddfleet.config.plan_file import read_plan
from oddfleet.profiler.survey import mark_of
from oddfleet.tools.bench.options import Setup
from oddfleet.tools.bench.workload import loss, make_workload
from tests import hf_models
from tests.ranks import attempt, on_ranks, rank

EXAMPLES = Path(__file__).parents[2] / "examples" / "fleets"
LAPTOPS = (
    'network = "10 Mbit/s"\n[[hosts]]\ndevices = "cpu"\n[[hosts]]\ndevices = { name = "cpu", flops = "70 GFLOP/s" }'
)
SMALL = Setup(model="gpt", rows=4, length=8, optimizer="sgd", dtype="float64")


@pytest.fixture
def plan(oddfleet, tmp_path):
    (tmp_path / "laptops.toml").write_text(LAPTOPS)
    return lambda *flags, fleet="laptops.toml", model="gpt": oddfleet(
        "plan", "--fleet", fleet, "--model", model, *flags
    )


def test_it_says_what_limits_a_step_and_what_would_help(plan):
    status, out, _ = plan("--layout", "data", "--json")
    advice = json.loads(out)
    card, links, lossy = advice["what_ifs"]
    assert (status, advice["fits"], advice["length"]) == (0, True, 64)
    assert "gradients" in advice["bottleneck"]
    assert (card["change"], card["fits"]) == ("one more CPU in another host1", True)
    assert "100 Mbit/s, not 10 Mbit/s" in links["change"]
    assert card["speedup"] < 1 < 2 < links["speedup"] < 10
    assert lossy["speedup"] > 2
    assert "sparseloco" in lossy["layout"]


def test_figures_are_labelled_as_predictions_and_a_slow_machine_stays_idle(plan):
    status, out, _ = plan(model="MLP")
    assert status == 0
    for words in ("All figures are predictions", "Fits:       yes", "images/s, with data on 1 of 2 devices", "none"):
        assert words in out


def test_a_model_that_does_not_fit_is_an_answer_but_no_plan(plan):
    status, out, _ = plan("--memory", "401MB", "--layout", "data", "--json")
    assert (status, json.loads(out)["fits"], json.loads(out)["plan"]) == (0, False, None)
    status, out, err = plan("--memory", "1MB", "--layout", "data", "--out", "plan.json")
    assert (status, "Nothing was saved" in err, Path("plan.json").exists()) == (2, True, False)
    assert "at least 6 more CPU" in out


def test_a_hugging_face_model_is_planned_from_its_configuration_under_its_own_name(plan):
    model = hf_models.llama()
    model.config.save_pretrained("llama")
    Path("old.toml").write_text('devices = "T4"')
    status, out, _ = plan("--precision", "bf16", "--out", "plan.json", fleet="old.toml", model="./llama")
    assert (status, read_plan("plan.json").model) == (0, mark_of(model))
    assert "no fast bf16 on T4" in out
    assert "rough guess" not in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fleet", "absent.toml"], "Can't read the fleet file absent.toml"),
        (["--layout", "pipeline:replicas=3"], "there are 2 in all"),
        (["--sync", "zip"], "Unknown sync"),
        (["--memory", "1GB,2GB,3GB"], "3 entries for 2 ranks"),
        (["--out", "absent/plan.json"], "a folder that exists"),
        (["--out", "laptops.toml"], "would overwrite the fleet"),
        (["--classes", "3"], "is a language model"),
    ],
)
def test_mistakes_get_one_message(plan, flags, words):
    status, out, err = plan(*flags)
    assert (status, out) == (2, "")
    assert words in err


def _losses(layout, setup=SMALL):
    workload = make_workload(setup)
    model = workload.model()
    with Trainer(model, workload.optimizer(model.parameters()), loss, layout=layout) as trainer:
        return trainer.plan.layout, [trainer.step(workload.batch(step)).loss for step in range(2)]


def _with_files_on_the_main_rank(folder, files):
    os.chdir(folder / "elsewhere" if rank() else folder)
    refusals = [attempt(_losses, files[0], Setup(model="mlp")), attempt(_losses, Path("absent.json"))]
    return [_losses(file) for file in files], refusals


def test_a_plan_for_a_described_fleet_trains_on_real_ranks(plan, tmp_path):
    layouts = {"data:ranks=1": "data.json", "pipeline": "pipeline.json"}
    for layout, file in layouts.items():
        sizes = ["--batch-size", 4, "--length", 8, "--optimizer", "sgd", "--dtype", "float64"]
        assert plan(*sizes, "--layout", layout, "--sync", "exact", "--out", file).status == 0
    (tmp_path / "elsewhere").mkdir()

    workload, expected = make_workload(SMALL), []
    model = workload.model()
    optimizer = workload.optimizer(model.parameters())
    for step in range(2):
        optimizer.zero_grad()
        (value := loss(model, workload.batch(step))).backward()
        optimizer.step()
        expected.append(value.item())

    for runs, (other_model, absent) in on_ranks(2, _with_files_on_the_main_rank, tmp_path, list(layouts.values())):
        assert [layout for layout, _ in runs] == ["data", "pipeline"]
        torch.testing.assert_close([losses for _, losses in runs], [expected] * 2, rtol=1e-9, atol=0)
        assert other_model.ours
        assert "data.json was made for another model: GPT with" in other_model.message
        assert absent.ours
        assert "Can't read the plan file absent.json" in absent.message
    assert "pipeline.json was made for another fleet: 2 ranks" in attempt(_losses, "pipeline.json").message


@pytest.mark.thorough
def test_175_billion_parameters_are_planned_for_64_gpus_in_little_memory():
    flags = ["--model", "gpt-175b", "--batch-size", "512", "--length", "2048", "--precision", "bf16", "--json"]
    command = [sys.executable, "-m", "oddfleet", "plan", "--fleet", EXAMPLES / "cluster.toml", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        advice, (_, _, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
    assert advice["fits"]
    assert sum(advice["plan"]["predicted_bytes"]) > 16 * advice["parameters"]
    assert usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) < 2e9


@pytest.mark.thorough
def test_qlora_fits_two_cards_that_plain_lora_does_not(plan, tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "vocab_size": 152064}
    hf_models.hf.Qwen2Config(**sizes, num_attention_heads=40, num_key_value_heads=8).save_pretrained(tmp_path / "large")
    (tmp_path / "home.toml").write_text(
        'network = "1 Gbit/s"\n[[hosts]]\ndevices = "RTX 4090"\n[[hosts]]\ndevices = "RTX 3060"'
    )
    flags = ["--lora", "16", "--length", "512", "--batch-size", "8", "--json"]
    plain, packed = (
        json.loads(plan(*flags, *more, fleet="home.toml", model="./large")[1]) for more in ([], ["--quantize", "nf4"])
    )
    assert (plain["fits"], packed["fits"], packed["plan"]["layout"]) == (False, True, "pipeline")
    assert "stages=eager" in packed["plan"]["options"]
    assert 20e9 < packed["state_bytes"] < 23e9
    assert "--lora 16" in plan("--quantize", "nf4")[2]


def test_ones_own_model_is_planned_from_its_function(plan, tmp_path):
    status, out, err = plan("--json", model=f"{EXAMPLES.parent / 'own_model.py'}:build")
    advice = json.loads(out)
    assert (status, advice["rows"], advice["parameters"], advice["fits"]) == (0, 12, 100_416, True), err
    (tmp_path / "net.py").write_text("import torch\ndef model():\n    return torch.nn.Linear(2, 2)\n")
    for model, flags, words in [
        ("missing.py:build", [], "There is no file missing.py"),
        ("net.py", [], "--model net.py:model"),
        ("net.py:build", [], "no function 'build'"),
        ("net.py:model", [], "returned Linear. Return a model"),
        ("net.py:model", ["--batch-size", "5"], "--batch-size can't apply"),
    ]:
        status, _, err = plan(*flags, model=model)
        assert (status, words in err) == (2, True), err

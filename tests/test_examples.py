"""The examples and the README's code run as they stand, with no warning."""

import contextlib
import io
import os
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest

from oddfleet.launch.local import run_local
from tests.ranks import on_ranks

ROOT = Path(__file__).parent.parent
OTHERS = sorted(
    {path.stem for path in ROOT.glob("examples/*.py")} - {"quickstart", "pipeline", "fine_tune", "own_model"}
)
SETUP = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(24, 4), 8, shuffle=True)
def loss(model, batch):
    return model(batch).square().mean()
"""


def printed_by(name, folder, *arguments):
    os.chdir(folder)
    sys.argv = [str(ROOT / "examples" / f"{name}.py"), *arguments]
    warnings.filterwarnings("error", category=UserWarning)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


def run(name, folder, ranks=2):
    return "".join(on_ranks(ranks, printed_by, name, folder))


def test_the_quickstart_learns(tmp_path):
    assert float(re.search(r"accuracy ([\d.]+)%", run("quickstart", tmp_path))[1]) > 90
    assert (tmp_path / "runs/rings/model/model.safetensors").exists()


@pytest.mark.thorough
def test_the_pipeline_learns_in_the_order_of_zb_h1(tmp_path):
    output = run("pipeline", tmp_path, ranks=4)
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 90
    assert re.findall(r"ran (\w+)", output) == [
        "FFFFBWFBWFBWFBWFBWBWBWBW",
        "FFFBFBWFBWFBWFBWFBWBWBWW",
        "FFBFBFBWFBWFBWFBWFBWBWWW",
        "FBFBFBFBWFBWFBWFBWFBWWWW",
    ]


@pytest.mark.parametrize("name", OTHERS)
def test_an_example_runs_and_shows_its_figures(name, tmp_path):
    assert re.search(r"\d\.\d{3}", run(name, tmp_path))


def fine_tuned(folder):
    from tests.hf import scripts

    model = folder / os.environ["RANK"]
    scripts.causal_model().float().save_pretrained(model)
    scripts.tokenizer().save_pretrained(model)
    return printed_by("fine_tune", folder, str(model))


def test_the_trl_script_trains_and_saves_its_adapter(tmp_path):
    main, other = on_ranks(2, fine_tuned, tmp_path)
    assert ("eval_loss" in main, "eval_loss" in other) == (True, False)
    assert (tmp_path / "runs/sums/adapter_model.safetensors").exists()


def twice(name, folder):
    printed_by(name, folder)
    warnings.filterwarnings("ignore", "The checkpoint had come to the end")
    runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["quickstart", "large_model", "resumable"])
def test_an_example_that_writes_files_runs_twice_in_a_row(name, tmp_path):
    on_ranks(1, twice, name, tmp_path)
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_the_readmes_loop_gives_every_rank_the_same_losses(tmp_path, capfd):
    """In new interpreters, as a user starts it."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "loop.py").write_text(SETUP + code)
    outcome = run_local([str(tmp_path / "loop.py")], ["cpu", "cpu"])
    output, errors = capfd.readouterr()
    assert (outcome.failure, errors) == (None, "")
    losses = re.findall(r"\d\.\d{4}", output)
    assert (len(losses), len(set(losses))) == (6, 3)

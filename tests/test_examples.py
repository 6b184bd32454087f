"""The examples and the README's code run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SETUP = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(24, 4), 8, shuffle=True)
def loss(model, batch):
    return model(batch).square().mean()
"""


def run(script, folder, ranks=2):
    command = [sys.executable, "-m", "oddfleet", "run", "--devices", ",".join(["cpu"] * ranks), str(script)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_quickstart_learns(tmp_path):
    assert float(re.search(r"accuracy ([\d.]+)%", run(ROOT / "examples/quickstart.py", tmp_path))[1]) > 90
    assert (tmp_path / "runs/rings/model/model.safetensors").exists()


def test_the_pipeline_learns_in_the_order_of_zb_h1(tmp_path):
    output = run(ROOT / "examples/pipeline.py", tmp_path, ranks=4)
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 90
    assert re.findall(r"ran (\w+)", output) == [
        "FFFFBWFBWFBWFBWFBWBWBWBW",
        "FFFBFBWFBWFBWFBWFBWBWBWW",
        "FFBFBFBWFBWFBWFBWFBWBWWW",
        "FBFBFBFBWFBWFBWFBWFBWWWW",
    ]


def test_the_other_examples_run(tmp_path):
    """In one set of ranks, since starting them takes most of the time."""
    paths = sorted(str(path) for path in ROOT.glob("examples/*.py") if path.stem not in ("quickstart", "pipeline"))
    script = (
        f"import runpy\nfor path in {paths}:\n    runpy.run_path(path, run_name='__main__')\n    print('ran', path)"
    )
    (tmp_path / "all.py").write_text(script)
    output = run(tmp_path / "all.py", tmp_path)
    assert all(path in output for path in paths)


def test_the_readmes_loop_gives_every_rank_the_same_losses(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "loop.py").write_text(SETUP + code)
    losses = re.findall(r"\d\.\d{4}", run(tmp_path / "loop.py", tmp_path))
    assert (len(losses), len(set(losses))) == (6, 3)

"""Makes the files that a release leaves for these tests. It uses only the public interface, so any release can run it.

With that release installed, from the project's root: `python -m tests.released.record tests/released/VERSION`.
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet

# A name, with its layout and sync. Shares are fixed, so the layout's decisions and the sync's state are resumed too.
RUNS = {
    "sharded": ("sharded", "exact"),
    "pipeline": ("pipeline:microbatches=2", "exact"),
    "experts": ("experts", "exact"),
    "spmd": ("spmd:gflops=10,mbit=1000", "exact"),
    "powersgd": ("data", "powersgd:rank=1"),
    "choco": ("data", "choco"),
    "spare": ("data:ranks=1", "exact"),
}
COMMANDS = ("train", "run", "export", "probe", "plan", "schedule", "bench", "verify", "report", "emulate")
WORDS = " ".join(f"w{number * number % 11}" for number in range(300))
TRAIN = "train --model base --tokens bytes --data words.txt --length 8 --batch-size 4 --steps 4 --save-every 2"


def loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def trainer(name, layout=None, **options):
    torch.manual_seed(0)
    middle = oddfleet.nn.MoE([nn.Linear(6, 6) for _ in range(2)], 6, k=1) if name == "experts" else nn.Tanh()
    model = nn.Sequential(nn.Linear(4, 6), middle, nn.Linear(6, 2)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    shares = None if layout else (0, 1) if name == "spare" else (2, 1)
    return oddfleet.Trainer(
        model, optimizer, loss, layout=layout or RUNS[name][0], sync=RUNS[name][1], shares=shares, **options
    )


def losses(trainer, steps):
    """Of so many more steps, from wherever its batches stand."""
    columns = torch.arange(90 * 6, dtype=torch.float64).mul(0.37).sin().view(90, 6).split([4, 2], dim=1)
    batches = trainer.batches(torch.utils.data.TensorDataset(*columns), 12)
    return [trainer.step(batch).loss for _, batch in zip(range(steps), batches, strict=False)]


def store_runs(folder):
    """On two ranks. A checkpoint's `extra` is the losses of the whole run, of which it has seen three."""
    for name in RUNS:
        with trainer(name) as ahead, trainer(name, run_dir=folder / name / "run") as saved:
            whole = losses(ahead, 6)
            losses(saved, 3)
            saved.save(folder / name / "checkpoint", whole)
            saved.plan.save(folder / name / "plan.json")


def command(*words, **options):
    arguments = [sys.executable, "-m", "oddfleet", *map(str, words)]
    return subprocess.run(arguments, check=True, capture_output=True, text=True, **options).stdout


def store_job(folder):
    """A run of `oddfleet train`, as if it had been killed after its fourth step, with a checkpoint of its second."""
    import transformers

    sizes = {"vocab_size": 256, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "base")
    (folder / "words.txt").write_text(WORDS)
    command(*TRAIN.split(), "--out", "run", cwd=folder)
    settings = folder / "run" / "config.toml"
    settings.write_text(settings.read_text().replace(str(folder), "FOLDER"))
    for later in (folder / "run" / "model", *folder.glob("run/checkpoints/*4"), *folder.glob("run/checkpoints/best")):
        shutil.rmtree(later)


def parameters(function):
    """Each one's kind and default."""
    return {
        name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    }


def python_interface():
    """The parameters of everything that can be called, and None for the other names."""
    found = {}
    for module in (oddfleet, oddfleet.nn):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            found[path] = parameters(thing) if callable(thing) and not is_error else None
            if dataclasses.is_dataclass(thing):
                found |= {f"{path}.{field.name}": None for field in dataclasses.fields(thing)}
            for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                if not member.startswith("_") and isinstance(value, property):
                    found[f"{path}.{member}"] = None
                elif not member.startswith("_") and inspect.isfunction(value):
                    found[f"{path}.{member}"] = parameters(value)
    return found


def flags_in(text):
    return sorted(set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z\d](?![\w-])", text)))


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    wide = os.environ | {"COLUMNS": "400"}
    flags = {name: flags_in(command(name, "--help", env=wide)) for name in COMMANDS}
    (folder / "interface.json").write_text(json.dumps({"python": python_interface(), "flags": flags}) + "\n")
    command("run", "--ranks", 2, __file__, folder / "layouts")
    store_job(folder / "job")
    for page in folder.rglob("report.html"):
        page.unlink()


if __name__ == "__main__":
    (store_runs if "RANK" in os.environ else record)(Path(sys.argv[1]).absolute())

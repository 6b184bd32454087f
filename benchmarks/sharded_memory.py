"""Each rank's peak resident memory while a GPT trains with AdamW. It makes a table of docs/benchmarks.md.

python benchmarks/sharded_memory.py plain                            # one process, without oddfleet
oddfleet run --ranks 4 benchmarks/sharded_memory.py sharded:keep=none
oddfleet run --ranks 2 benchmarks/sharded_memory.py sharded --memory 7.5GB,2.5GB --files
"""

import argparse
import json
import os
import resource
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oddfleet
from oddfleet.recipes.models.presets import LANGUAGE_MODELS


def loss(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) // 10**6


parser = argparse.ArgumentParser()
parser.add_argument("layout")
parser.add_argument("--model", default="gpt-medium")
parser.add_argument("--vocabulary", type=int, default=50257)
parser.add_argument("--memory")
parser.add_argument("--files", action="store_true", help="also save, load and export")
arguments = parser.parse_args()

torch.manual_seed(0)
batches = torch.randint(arguments.vocabulary, (3, 4, 17))  # steps, rows, tokens
with torch.device("cpu" if arguments.layout == "plain" else "meta"):
    model = LANGUAGE_MODELS[arguments.model](arguments.vocabulary, 16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
peaks, losses = {}, []
if arguments.layout == "plain":
    for ids in batches:
        optimizer.zero_grad()
        (value := loss(model, ids)).backward()
        optimizer.step()
        losses.append(value.item())
    peaks["steps"] = peak_megabytes()
else:
    with oddfleet.Trainer(model, optimizer, loss, layout=arguments.layout, memory=arguments.memory) as trainer:
        peaks["filling"] = peak_megabytes()
        losses = [trainer.step(ids).loss for ids in batches]
        peaks["steps"] = peak_megabytes()
        if trainer.is_main:
            print(trainer.plan)
        with tempfile.TemporaryDirectory() as folder:
            for action in (trainer.save, trainer.load, trainer.export) if arguments.files else ():
                action(Path(folder) / ("weights" if action == trainer.export else "checkpoint"))
                peaks[action.__name__] = peak_megabytes()
print(json.dumps({"rank": int(os.environ.get("RANK", 0)), "peak MB after": peaks, "last loss": round(losses[-1], 4)}))

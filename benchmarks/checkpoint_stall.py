"""How long a checkpoint holds up training, blocking and in the background. It makes a table of docs/benchmarks.md.

python benchmarks/checkpoint_stall.py
oddfleet run --ranks 2 benchmarks/checkpoint_stall.py --layout sharded --apart

A round is a save and as many steps as a background save needs to end. Rounds with no save, a blocking one and a
background one take turns. `call` is the time inside `save`, and `lost` is what the round took beyond one with no save.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oddfleet
from oddfleet.recipes.models.presets import LANGUAGE_MODELS


def loss(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


parser = argparse.ArgumentParser()
parser.add_argument("--layout", default="data")
parser.add_argument("--model", default="gpt-mini")
parser.add_argument("--vocabulary", type=int, default=8192)
parser.add_argument("--steps", type=int, default=10, help="in a round")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--folder", default=".", help="on the disk to measure")
parser.add_argument("--apart", action="store_true", help="a folder for each rank, as without a shared disk")
arguments = parser.parse_args()

torch.manual_seed(0)
ids = torch.randint(arguments.vocabulary, (2, 17))  # rows, tokens
model = LANGUAGE_MODELS[arguments.model](arguments.vocabulary, 16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
shares = [1] * int(os.environ.get("WORLD_SIZE", 1))
calls: dict[str, list[float]] = {"none": [], "blocking": [], "background": []}
rounds: dict[str, list[float]] = {kind: [] for kind in calls}

with (
    tempfile.TemporaryDirectory(dir=arguments.folder) as own,
    oddfleet.Trainer(model, optimizer, loss, layout=arguments.layout, shares=shares) as trainer,
):
    folder = Path(own)
    trainer.step(ids)
    if not arguments.apart:  # The main rank's folder, by way of a checkpoint's `extra`.
        trainer.save(folder, own)
        folder = Path(trainer.load(folder))
    for _ in range(1 + arguments.rounds):
        for kind in calls:
            start = time.perf_counter()
            if kind != "none":
                trainer.save(folder / "latest", background=kind == "background")
            calls[kind].append(time.perf_counter() - start)
            for _ in range(arguments.steps):
                trainer.step(ids)
            trainer.checkpoints(folder / "none")  # Waits for what is left of a background save.
            rounds[kind].append(time.perf_counter() - start)

    if trainer.is_main:
        figures = {
            "checkpoint MB": math.ceil(sum(path.stat().st_size for path in (folder / "latest").iterdir()) / 1e6),
            "step": statistics.median(rounds["none"][1:]) / arguments.steps,
            "first background call": calls["background"][0],
        }
        for kind in ("blocking", "background"):
            figures[f"{kind} call"] = statistics.median(calls[kind][1:])
            beyond = [saved - plain for saved, plain in zip(rounds[kind], rounds["none"], strict=True)]
            figures[f"{kind} lost"] = statistics.median(beyond[1:])
        for figure in ("call", "lost"):
            figures[f"{figure} ratio"] = figures[f"background {figure}"] / figures[f"blocking {figure}"]
        print(json.dumps({name: round(value, 3) for name, value in figures.items()}))

"""A user's script that trains one model under `data` and one under `sharded`, and resumes both when it restarts.

It holds still where the test is to act, so the outcome doesn't depend on any speed.
"""

import json
import os
import socket
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import oddfleet

LAYOUTS = ("data", "sharded")
KILL_AT, RETURN_AT, STEPS = 5, 9, 12


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
    return model, torch.optim.AdamW(model.parameters(), lr=0.02), torch.randn(STEPS, 11, 7, dtype=torch.float64)


def loss(model, batch):
    return (model(batch[:, 1:]) - batch[:, :1]).square().mean()


def undisturbed():
    model, optimizer, batches = build()
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return model.state_dict()


def hold_still(shared, step):
    everyone = os.environ["GROUP_WORLD_SIZE"] == "3"
    if step == KILL_AT and not (shared / "killed").exists():
        if everyone and socket.gethostname() != os.environ["VICTIM"]:
            return  # To wait for the victim inside a step.
        if everyone:
            (shared / "kill").touch()
        time.sleep(600)
    if step == RETURN_AT and not everyone:
        (shared / "return").touch()
        time.sleep(600)


def main(shared):
    trainers = {}
    for layout in LAYOUTS:
        model, optimizer, batches = build()
        shares = range(1, int(os.environ["WORLD_SIZE"]) + 1)
        trainers[layout] = trainer = oddfleet.Trainer(model, optimizer, loss, layout=layout, shares=list(shares))
        if found := trainer.checkpoints(layout):
            trainer.save(found[-1], trainer.load(found[-1]), background=True)
    first = min(trainer.steps for trainer in trainers.values())
    if trainer.is_main:
        print("began", json.dumps([int(os.environ["WORLD_SIZE"]), first]))
    for step in range(first, STEPS):
        hold_still(shared, step)
        for layout, trainer in trainers.items():
            if trainer.steps == step:
                trainer.step(batches[step])
                if trainer.steps % 2 == 0:
                    trainer.save(layout, background=True)
    for layout, trainer in trainers.items():
        if state := trainer.state_dict():
            save_file(state, shared / f"{layout}.safetensors")
        trainer.close()


if __name__ == "__main__":
    main(Path(os.environ["SHARED"]))

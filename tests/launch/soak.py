"""Switches hosts off at random moments of one `oddfleet train`, and compares its weights with an undisturbed run's.

    sudo .venv/bin/python -m tests.launch.soak --seed 0 --kills 20

Any of the three hosts may go, with its disk, and every other kill waits for a save to be under way. The layout changes
between `data` and `sharded` from round to round.
"""

import argparse
import random
import shutil
import signal
import sys
import time

from safetensors.numpy import load_file

from oddfleet.recipes.job.folder import saved_steps
from tests.launch.hosts import emulated_hosts, lack
from tests.launch.scripts import ODDFLEET

TOLERANCE = 1e-9
SETTINGS = "--length 8 --batch-size 7 --lr 1e-3 --schedule constant --warmup 0"
TRAIN = """
import os, sys, time
import torch
import oddfleet
from oddfleet.cli import main

torch.set_default_dtype(torch.float64)
if round_ := os.environ.get("ODDFLEET_ROUND"):
    step = oddfleet.Trainer.step
    oddfleet.Trainer.step = lambda *arguments: time.sleep(0.2) or step(*arguments)  # To leave the cores to restarts.
main(["train", "--layout", ("data", "sharded")[int(round_ or 0) % 2], *sys.argv[1:]])
"""


def copies(hosts):
    """The steps that each host has whole."""
    return [saved_steps(hosts.disk(host) / "run") for host in range(hosts.count)]


def safe_step(hosts):
    """The newest that would survive any one loss."""
    steps = [step for own in copies(hosts) for step in own]
    return max((step for step in steps if steps.count(step) > 1), default=0)


def is_writing(files):
    """Whether a checkpoint among a disk's files has tensors and no manifest."""
    return any(
        "checkpoints" in path.parts and path.suffix == ".safetensors" and path.with_name("manifest.json") not in files
        for path in files
    )


def writers(hosts):
    try:
        return [host for host in range(hosts.count) if is_writing(set(hosts.disk(host).glob("run/checkpoints/*/*")))]
    except FileNotFoundError:  # An old one was removed meanwhile.
        return []


def soak(hosts, kills, chance):
    script, data = hosts.shared / "train.py", shutil.copy(random.__file__, hosts.shared / "text.txt")
    script.write_text(TRAIN)
    flags = [script, "--data", data, *SETTINGS.split()]

    def start(host, steps=10**6):
        fleet = ["--nodes", "2:3", "--join", hosts.shared / "meet", "--trusted-network", "--max-restarts", 10 * kills]
        return hosts.start(host, *ODDFLEET, "run", *fleet, *flags, "--out", "run", "--save-every", 2, "--steps", steps)

    launchers, reached = [start(host) for host in range(3)], 0
    for kill in range(1, kills + 1):
        hosts.wait_until(lambda reached=reached: safe_step(hosts) > reached, *launchers)
        time.sleep(chance.uniform(0, 3))
        victim, pick = chance.randrange(3), chance.randrange(6)
        if kill % 2:
            writing = hosts.wait_until(lambda: writers(hosts), *launchers)
            victim = writing[pick % len(writing)]
        reached = safe_step(hosts)
        moment = ", in a save" * is_writing(set(hosts.switch_off(victim)))
        print(f"Kill {kill}: host {victim}, after step {reached}{moment}", flush=True)
        time.sleep(chance.uniform(0, 6))
        assert max(map(max, filter(None, copies(hosts)))) >= reached, "A checkpoint was lost."
        hosts.switch_on(victim)
        launchers[victim] = start(victim)

    hosts.wait_until(lambda: safe_step(hosts) > reached, *launchers)
    for launcher in launchers:
        launcher.send_signal(signal.SIGTERM)
    hosts.wait_until(lambda: all(launcher.poll() is not None for launcher in launchers))
    steps = max(map(max, filter(None, copies(hosts)))) + 4
    alone = hosts.start(0, sys.executable, *flags, "--out", "alone", "--ranks", 1, "--steps", steps)
    hosts.finish(alone, *(start(host, steps) for host in range(3)))

    (result,) = hosts.root.glob("disk?/run/model/model.safetensors")
    weights, expected = load_file(result), load_file(hosts.disk(0) / "alone/model/model.safetensors")
    assert len((result.parents[1] / "metrics.jsonl").read_text().splitlines()) == steps, "The metrics have gaps."
    difference = max(abs(weights[name] - expected[name]).max() for name in expected)
    print(f"After {steps} steps, the weights differ from an undisturbed run's by {difference:.1e} at most.")
    return difference <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    if reason := lack():
        sys.exit(f"This {reason}.")
    with emulated_hosts(3, ODDFLEET_SILENCE_SECONDS="3") as hosts:
        sys.exit(not soak(hosts, options.kills, random.Random(options.seed)))


if __name__ == "__main__":
    main()

"""Every sync on GPUs: it resumes to the bit, and gives what it gives on CPUs, unless it draws on the device."""

import functools
import re

import pytest
import torch
from torch import nn

from tests import toy
from tests.ranks import attempt, needs_gpus, on_ranks, succeeded
from tests.sync import runs

SYNCS = ["exact", *runs.REDUCERS, *runs.GOSSIP, *runs.DILOCO]
# Devices, layout, and torch's default device.
FLEETS = {
    "2 GPUs": ("cuda:0,cuda:1", "data", "cuda"),
    "2 GPUs and a CPU": ("cuda:0,cuda:1,cpu", "data", "cpu"),
    "offloaded": ("cuda:0,cuda:1", "sharded:replicas=2,offload=true", "cpu"),
    "4 GPUs in 2 replicas": ("cuda:0,cuda:1,cuda:2,cuda:3", "sharded:replicas=2", "cpu"),
    "MPS and a CPU": ("mps,cpu", "data", "cpu"),
}
_DRAWS = re.compile("atomo|qsgd|natural|intsgd|hintquant|moniqua")
_QUICK_ON_ALL = re.compile("powersgd:rank=2|gossip:gamma|reducer=intsgd")


def is_quick(fleet, sync):
    if fleet == "2 GPUs":
        return sync in SYNCS[::3] or bool(_QUICK_ON_ALL.search(sync))
    return not fleet.startswith("4") and sync == "powersgd:rank=2"


def run_with(fleet, sync):
    """The syncs that share a set of ranks with this one: ten at most, so that they end within a test's time."""
    alike = [each for each in SYNCS if is_quick(fleet, each) == is_quick(fleet, sync)]
    return tuple(alike[alike.index(sync) // 10 * 10 :][:10])


def train(sync, layout, shares, default_device, folder):
    """The weights after six steps, and after resuming from the third."""
    batches = [tuple(part.float() for part in toy.batch(step)) for step in range(6)]
    states = []
    for net in [runs.model(nn.BatchNorm1d(8)).float() for _ in range(2)]:
        options = {"layout": layout, "sync": sync, "shares": shares}
        with (
            torch.device(default_device),
            toy.trainer(net, optimizer=runs.fitting(sync, runs.bare_sgd), **options) as trainer,
        ):
            if states:
                trainer.load(folder)
            else:
                runs.train(trainer, 3, batches.__getitem__)
                trainer.save(folder)
            assert not any(result.skipped for result in runs.train(trainer, range(3, 6), batches.__getitem__))
            states.append(trainer.state_dict())
    return states


def train_all(syncs, layout, shares, default_device, folder):
    return {sync: attempt(train, sync, layout, shares, default_device, folder / str(n)) for n, sync in enumerate(syncs)}


@functools.cache
def results(fleet, syncs, on_cpus, folder):
    names, layout, default_device = FLEETS[fleet]
    devices = ["cpu" if on_cpus else name for name in names.split(",")]
    arguments = layout, (2, 1, 1, 1)[: len(devices)], "cpu" if on_cpus else default_device
    return on_ranks(
        len(devices),
        train_all,
        syncs,
        *arguments,
        folder / f"{fleet} {SYNCS.index(syncs[0])} {on_cpus}",
        devices=devices,
    )[0]


@pytest.mark.parametrize(
    ("fleet", "sync"),
    [
        pytest.param(
            fleet, sync, marks=[needs_gpus(names.split(",")), *[pytest.mark.thorough] * (not is_quick(fleet, sync))]
        )
        for fleet, (names, *_) in FLEETS.items()
        for sync in SYNCS
    ],
)
def test_a_sync_on_gpus(fleet, sync, tmp_path_factory):
    on_gpus, on_cpus = (
        succeeded(results(fleet, run_with(fleet, sync), cpus, tmp_path_factory.getbasetemp())[sync])
        for cpus in (False, True)
    )
    runs.assert_equal(*on_gpus)
    toy.assert_close(on_gpus[0], on_cpus[0], 0.3 if _DRAWS.search(sync) else 1e-3)

"""A resumed run equals an uninterrupted one, under every sync."""

import warnings

import pytest
import torch
from torch import nn

from oddfleet.sync import compressed
from tests import toy
from tests.exactness import table
from tests.ranks import attempt, distributed, on_ranks, rank, succeeded
from tests.sync import runs

# With three ranks the order of a sum matters.
FLEETS = {
    (3, 1): [*runs.REDUCERS[2:], *runs.GOSSIP, *runs.DILOCO],
    (3, 0, 1): [*runs.REDUCERS[:2], runs.GOSSIP[1], runs.DILOCO[2]],
}
MOVED = ["powersgd:rank=2", "choco:compressor=signnorm", "diloco:every=4,fragments=2,delay=2"]


def make(sync, shares, seed=0):
    net = toy.model(nn.Dropout(0.1), seed=seed)
    net.register_parameter("unused", nn.Parameter(torch.ones(6, 6).double()))
    return net, toy.trainer(net, optimizer=runs.fitting(sync, runs.adam), sync=sync, shares=shares, ema=0.5)


def resumed(sync, shares, folder):
    """The save comes while DiLoCo has a fragment in flight."""
    ends = []
    for seed in (0, 1):
        net, trainer = make(sync, shares, seed)
        with trainer:
            if seed:
                trainer.load(folder)
            else:
                runs.train(trainer, 3)
                trainer.save(folder)
            runs.train(trainer, range(3, 7))
            ends.append([runs.flat(net), trainer.state_dict(weights="ema")])
    return ends


def all_resumed(shares, folder):
    compressed._OVERLAP_BYTES = 0
    return {sync: attempt(resumed, sync, shares, folder / str(index)) for index, sync in enumerate(FLEETS[shares])}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return {shares: on_ranks(len(shares), all_resumed, shares, tmp_path_factory.mktemp("run")) for shares in FLEETS}


@pytest.mark.parametrize(("shares", "sync"), [(shares, sync) for shares in FLEETS for sync in FLEETS[shares]])
def test_a_resumed_run_has_the_same_bits(results, shares, sync):
    for result in results[shares]:
        runs.assert_equal(*succeeded(result[sync]))


@distributed(2)
def test_it_has_them_even_if_its_first_batch_takes_another_branch(tmp_path):
    job, ends = table.JOBS["branches"], []
    for steps in (range(4), range(1, 4)):
        torch.manual_seed(0)
        net = job.model().double()
        with toy.trainer(net, job.loss, sync="randomk:fraction=0.5,error_feedback=true", shares=(1, 1)) as trainer:
            if steps[0]:
                trainer.load(tmp_path / "saved")
            for step in steps:
                x, y, _ = job.batch(step)
                trainer.step((x, y, torch.full((12,), step != 1)))
                if step == 0:
                    trainer.save(tmp_path / "saved")
        ends.append(runs.flat(net))
    runs.assert_equal(*ends)


def save_all(folder):
    averages = []
    for index, sync in enumerate(MOVED):
        with make(sync, (2, 1))[1] as trainer:
            runs.train(trainer, 5)
            trainer.save(folder / str(index))
            averages.append(trainer.state_dict())
    return averages


def load_all(folder, syncs, shares):
    loaded = []
    for index, sync in enumerate(syncs):
        net, trainer = make(sync, shares, seed=1)
        with trainer, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.load(folder / str(index))
            loaded.append(toy.snapshot(net))
            assert sum("starts afresh" in str(each.message) for each in caught) == (rank() == 0)
            assert not any(result.skipped for result in runs.train(trainer, 6))
    return loaded


def test_on_other_ranks_or_another_sync_it_warns_and_starts_from_the_average(tmp_path):
    averages = on_ranks(2, save_all, tmp_path)[0]
    other_ranks = on_ranks(3, load_all, tmp_path, MOVED, (1, 1, 1))
    for loaded in other_ranks + on_ranks(2, load_all, tmp_path, [*MOVED[1:], "exact"], (2, 1)):
        runs.assert_equal(loaded, averages)

"""Gossip: it keeps the mean of the models, and brings them together."""

import math

import pytest
import torch
from torch import nn

from oddfleet.config.local_syncs import make_gossip_graph
from tests import toy
from tests.ranks import attempt, distributed, on_ranks, rank, succeeded
from tests.sync import runs

REGULAR = ["ring", "torus", "complete"]
METHODS = [runs.GOSSIP[index] for index in (0, 1, 3, 5, 6)]
# No method knows a topology. Each gets the star, whose unequal degrees are the hard case, and one of the others.
CASES = [(sync, topology) for index, sync in enumerate(METHODS) for topology in ("0-1/1-2/1-3", REGULAR[index % 3])]


def still(net):
    return torch.optim.SGD(net.parameters(), lr=0)


def pushed_apart(sync, net, shares):
    """A trainer that only mixes, with another model on each rank."""
    trainer = toy.trainer(net, optimizer=still, sync=sync, shares=shares)
    generator = torch.Generator().manual_seed(rank())
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return trainer


def mixed(sync, topology):
    net = toy.model()
    with pushed_apart(f"{sync},topology={topology}".replace("rank=2", "rank=1"), net, (3, 0, 1, 2)) as trainer:
        before = runs.of_all_ranks(trainer, runs.flat(net))
        runs.train(trainer, 30)
        return before, runs.of_all_ranks(trainer, runs.flat(net))


def all_mixed():
    return {case: attempt(mixed, *case) for case in CASES}


@pytest.fixture(scope="module")
def results():
    return on_ranks(4, all_mixed)[0]


@pytest.mark.parametrize(("sync", "topology"), CASES)
def test_mixing_keeps_the_mean_and_converges(results, sync, topology):
    before, after = succeeded(results[sync, topology])
    toy.assert_close(after.mean(0), before.mean(0), 1e-12)
    assert (after - after.mean(0)).norm() < 0.15 * (before - before.mean(0)).norm()


@distributed(4)
def test_a_step_moves_a_rank_toward_its_neighbours_and_sends_to_them_alone():
    edges = "0-1/1-2/1-3"
    mixing = torch.tensor([[3, 1, 0, 0], [1, 1, 1, 1], [0, 1, 3, 0], [0, 1, 0, 3]]).double() / 4
    lossless = {
        "gossip:": 1e-12,
        "choco:compressor=topk,fraction=1,": 1e-12,
        "deepsqueeze:compressor=topk,fraction=1,": 1e-12,
        "moniqua:bound=1,bits=16,": 1e-4,
    }
    for sync, tolerance in lossless.items():
        with pushed_apart(f"{sync}gamma=0.5,topology={edges}", net := toy.model(), (1, 1, 1, 1)) as trainer:
            before = runs.of_all_ranks(trainer, runs.flat(net))
            result = runs.train(trainer, 2)[-1]
            expected = torch.linalg.matrix_power((torch.eye(4) + mixing) / 2, 2) @ before
            toy.assert_close(runs.flat(net), expected[rank()], tolerance)
            if sync == "gossip:":
                degree = len(make_gossip_graph(edges, 4).neighbours(rank()))
                assert (result.bytes_sent, result.diagnostics["messages_sent"]) == (degree * before[0].nbytes, degree)


@distributed(2)
def test_what_goes_on_the_wire_is_packed():
    expected_bytes = {
        "powergossip:rank=2,iterations=3": 3 * 2 * 64 * 4,
        "choco:compressor=signnorm": 64 * 64 / 8 + 4,
        "deepsqueeze:compressor=qsgd,levels=7,chunk=4096": 64 * 64 / 2 + 4,
        "moniqua:bits=3": 64 * 64 * 3 / 8,
    }
    for sync, expected in expected_bytes.items():
        with toy.trainer(nn.Linear(64, 64, bias=False), lambda m, b: m(b).mean(), sync=sync, shares=(1, 1)) as trainer:
            assert runs.train(trainer, 2, lambda _: torch.ones(2, 64))[-1].bytes_sent == expected, sync


@distributed(2)
def test_powergossip_removes_a_low_rank_difference_also_from_a_channels_last_weight():
    net = nn.Conv2d(3, 8, 2, bias=False).double().to(memory_format=torch.channels_last)
    sync = "powergossip:rank=2,iterations=2,gamma=1"
    trainer = toy.trainer(net, lambda m, b: m(b).mean(), still, sync=sync, shares=(1, 1))
    change = torch.randn(8, 2).double() @ torch.randn(2, 12).double()
    expected = net.weight.detach() + change.view(8, 3, 2, 2) / 2
    net.weight.data += rank() * change.view(8, 3, 2, 2)
    trainer.step(torch.ones(2, 3, 2, 2).double())
    toy.assert_close(net.weight.detach(), expected)


@pytest.mark.parametrize(("shares", "weight_decay"), [((3, 0, 1), 0), ((3, 2, 1), 0.1)])
@distributed(3)
def test_on_a_complete_graph_with_sgd_it_is_exact(shares, weight_decay):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=weight_decay)

    net, reference = toy.model(), toy.model()
    runs.train(toy.trainer(net, optimizer=sgd, sync="gossip:topology=complete,gamma=1", shares=shares), 5)
    toy.plain(reference, map(toy.batch, range(5)), optimizer=sgd)
    toy.assert_close(runs.flat(net), runs.flat(reference))


@distributed(2)
def test_a_step_that_is_not_finite_is_skipped_by_its_rank_alone_and_reaches_no_neighbour():
    def poisoned(step):
        x, y = toy.batch(step)
        x[-1, 0] = math.nan if step % 3 == 0 else x[-1, 0]
        return x, y

    for sync in [*runs.GOSSIP, *runs.DILOCO]:
        with toy.trainer(net := runs.model(nn.BatchNorm1d(8)), sync=sync, shares=(1, 1)) as trainer:
            results = runs.train(trainer, 7, poisoned)
            assert [r.skipped for r in results] == [rank() == 1 and step % 3 == 0 for step in range(7)], sync
            assert trainer.steps == 7
            assert all(tensor.isfinite().all() for tensor in net.state_dict().values()), sync

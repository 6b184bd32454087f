"""A live trainer changes its topology, and stays exact."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import oddfleet
from oddfleet.config.topology import Topology, choices_in
from tests import inside, toy
from tests.ranks import assert_refused, attempt, distributed, rank

ROUTE = [
    ("data:ranks=0/1", (3, 1, 0)),
    ("sharded", (1, 0, 2)),
    ("pipeline:microbatches=1,ranks=1/2", (0, 1, 1)),
    ("sharded:ranks=0/2", None),
    ("data", None),
]


def adam(net):
    return torch.optim.Adam(net.parameters(), 0.01, eps=1e-4)


def model():
    torch.manual_seed(1)
    return toy.model(nn.BatchNorm1d(8), nn.Linear(8, 8))


@distributed(3)
def test_from_three_ranks_to_two_and_back_with_batches_under_way():
    for optimizer in (toy.sgd, adam):
        reference, data = model(), toy.dataset(12 * (len(ROUTE) + 1))
        expected = toy.plain(
            reference, [data[start : start + 12] for start in range(0, len(data), 12)], optimizer=optimizer
        )
        with toy.trainer(model(), optimizer=optimizer, shares=(1, 2, 3), ema="mean") as trainer:
            first, *batches = trainer.batches(data, 12, shuffle=False)  # All are split for three ranks.
            losses = [trainer.step(first).loss]
            for (layout, shares), batch in zip(ROUTE, batches, strict=True):
                inside.reconfigure(trainer, layout, shares)
                losses.append(trainer.step(batch).loss)
                assert trainer.plan.layout == layout.partition(":")[0]
                is_spare = "ranks=" in layout and str(rank()) not in layout.partition("ranks=")[2]
                assert bool(inside.state(trainer).sharded_state.shards) != is_spare
            state, average = trainer.state_dict(), trainer.state_dict(weights="ema")
        toy.assert_close(losses, expected)
        with toy.trainer(model(), optimizer=optimizer, ema="mean") as steady:
            for batch in steady.batches(data, 12, shuffle=False):
                steady.step(batch)
            toy.assert_close(average, steady.state_dict(weights="ema"))
        if rank() == 0:
            toy.assert_close(state, reference.state_dict())


@distributed(3)
def test_a_step_under_way_is_replayed_on_the_new_ranks():
    reference = toy.model()
    toy.plain(reference, [tuple(map(torch.cat, zip(toy.batch(0), toy.batch(1), strict=True)))])
    with toy.trainer(layout="sharded") as trainer:
        trainer.backward(toy.batch(0))
        inside.reconfigure(trainer, "data:ranks=0/2")
        trainer.step(toy.batch(1))
        state = trainer.state_dict()
    if rank() == 0:
        toy.assert_close(state, reference.state_dict())


@distributed(2)
def test_what_cannot_move_is_refused():
    with toy.trainer(sync="powersgd") as trainer:
        trainer.step(toy.batch())
        assert_refused([attempt(inside.reconfigure, trainer, "data:ranks=0")], "powersgd", "can't move")


@given(st.integers(1, 4), st.integers(1, 3), st.data())
def test_a_topology_has_each_worker_once_and_survives_a_checkpoint(size, replicas, data):
    workers = sorted(data.draw(st.permutations(range(13)))[: size * replicas])
    layout = oddfleet.Pipeline(replicas=replicas, ranks="/".join(map(str, workers)))
    shares = tuple(float(rank + 1 if rank in workers else 0) for rank in range(13))
    topology = Topology.of(layout, 13, shares)
    assert list(topology.workers) == workers
    assert [len(replica) for replica in topology.replicas] == [size] * replicas
    assert topology.by_rank(topology.shares) == shares
    assert choices_in(topology.name) == (layout, None)

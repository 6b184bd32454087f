"""A checkpoint knows shards and no layout: one written from uneven cuts loads whole, and the other way round."""

import itertools
import types

import torch
from torch import nn

from oddfleet.checkpoint.checkpoints import Checkpoints
from oddfleet.checkpoint.state import CheckpointState, Progress, Weights
from oddfleet.comm.connect import connect
from oddfleet.config.options import Decay
from oddfleet.layouts.base import Layout
from oddfleet.state.sharded_state import ShardedState
from oddfleet.state.update import Average
from oddfleet.sync.base import Sync
from tests import toy
from tests.ranks import distributed

WEIGHT = torch.arange(14.0, dtype=torch.float64).view(7, 2)
CUTS = [([0, 1, 3, 7], [(0,), (1, 2), (0,)]), ([0, 7], [(0, 1, 2)]), ([0, 2, 5, 7], [(2,), (0, 1), (2,)])]


class Undecided(Layout):
    pass


class Residual(Sync):
    state = None

    def state_dict(self):
        return {"residual": self.state}

    def load_state_dict(self, state):
        self.state = state["residual"]


def make_state(group, edges, holders):
    """The rows of one weight, cut at `edges`."""
    model = nn.ParameterDict({"weight": WEIGHT.clone()})
    optimizers, average = [torch.optim.Adam(model.parameters(), lr=0.1)], Average(Decay(rate=0.5))
    sharded_state = ShardedState(group, model, optimizers, average, types.SimpleNamespace(names=set()))
    sharded_state.place(placement(edges, holders))
    weights, progress = Weights(group, model, sharded_state), Progress("run", 0)
    return CheckpointState(
        weights, optimizers, [], average, progress, {}, {}, "toy", Residual(), "toy", Undecided(), False
    )


def placement(edges, holders):
    return {"weight": {(rows, (0, 2)): ranks for rows, ranks in zip(itertools.pairwise(edges), holders, strict=True)}}


def step(state):
    for shard in state.shards():
        shard.tensor.grad = shard.tensor.detach().sin()
    state.optimizers[0].step()
    state.average.update(state.shards())


@distributed(3)
def test_weights_optimizer_state_and_the_average_follow_any_cut(tmp_path):
    with connect() as group, group.call("a test"):
        reference = make_state(group, *CUTS[1])
        for index, cut in enumerate(CUTS):
            state = make_state(group, *cut)
            if index:
                Checkpoints(group).load(state, tmp_path)
                assert state.sync.state.tolist() == [group.rank]
            step(state), step(reference)
            state.sync.state = torch.tensor([group.rank])
            Checkpoints(group).save(state, tmp_path, None)
    assert_alike(state, reference)


@distributed(3)
def test_they_also_follow_a_move():
    with connect() as group, group.call("a test"):
        state, reference = make_state(group, *CUTS[1]), make_state(group, *CUTS[1])
        for cut in [*CUTS, CUTS[0], ([0, 7], [(1,)]), CUTS[2]]:
            state.weights.sharded_state.place(placement(*cut))
            step(state), step(reference)
            assert_alike(state, reference)
            assert len(state.optimizers[0].state) == len(state.shards())


def assert_alike(state, reference):
    (whole,), (average,) = reference.shards(), reference.average.tensors.values()
    for shard in state.shards():
        rows = slice(*shard.box[0])
        toy.assert_close(
            [shard.tensor, state.average.tensors["weight", shard.box]], [whole.tensor[rows], average[rows]]
        )

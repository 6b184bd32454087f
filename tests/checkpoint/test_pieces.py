"""A checkpoint knows pieces and no layout: one written from uneven cuts loads whole, and the other way round."""

import itertools
import types

import torch
from torch import nn

from oddfleet.checkpoint.checkpoints import Checkpoints
from oddfleet.checkpoint.state import CheckpointState, Progress
from oddfleet.checkpoint.weights import Weights
from oddfleet.comm.connect import connect
from oddfleet.layouts.protocol import Layout
from oddfleet.pieces.average import Average
from oddfleet.pieces.holdings import Holdings
from oddfleet.spec.options import Decay
from oddfleet.sync.protocol import Sync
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
    holdings = Holdings(group, model, optimizers, average, types.SimpleNamespace(names=set()))
    holdings.place(placement(edges, holders))
    weights, progress = Weights(group, model, holdings), Progress("run", 0)
    return CheckpointState(
        weights, optimizers, [], average, progress, {}, {}, "toy", Residual(), "toy", Undecided(), False
    )


def placement(edges, holders):
    return {"weight": {(rows, (0, 2)): ranks for rows, ranks in zip(itertools.pairwise(edges), holders, strict=True)}}


def step(state):
    for piece in state.pieces():
        piece.tensor.grad = piece.tensor.detach().sin()
    state.optimizers[0].step()
    state.average.update(state.pieces())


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
            state.weights.holdings.place(placement(*cut))
            step(state), step(reference)
            assert_alike(state, reference)
            assert len(state.optimizers[0].state) == len(state.pieces())


def assert_alike(state, reference):
    (whole,), (average,) = reference.pieces(), reference.average.tensors.values()
    for piece in state.pieces():
        rows = slice(*piece.box[0])
        toy.assert_close(
            [piece.tensor, state.average.tensors["weight", piece.box]], [whole.tensor[rows], average[rows]]
        )

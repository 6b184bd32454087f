"""A checkpoint knows pieces and no layout: one written from uneven cuts loads whole, and the other way round."""

import itertools
import types

import torch
from torch import nn

from oddfleet.checkpoint.load import load_checkpoint
from oddfleet.checkpoint.save import save_checkpoint
from oddfleet.checkpoint.state import Progress, TrainingState
from oddfleet.checkpoint.weights import Weights
from oddfleet.comm.connect import connect
from oddfleet.pieces.average import Average
from oddfleet.pieces.piece import Piece
from oddfleet.spec.options import Decay
from oddfleet.sync.protocol import Sync
from tests import toy
from tests.ranks import distributed

WEIGHT = torch.arange(14.0, dtype=torch.float64).view(7, 2)


class Residual(Sync):
    state = None

    def state_dict(self):
        return {"residual": self.state}

    def load_state_dict(self, state):
        self.state = state["residual"]


def make_state(group, edges, holders):
    """The rows of one weight, cut at `edges`."""
    pieces = [
        Piece("weight", (7, 2), ((start, stop), (0, 2)), ranks, nn.Parameter(WEIGHT[start:stop].clone()))
        for (start, stop), ranks in zip(itertools.pairwise(edges), holders, strict=True)
        if group.rank in ranks
    ]
    layout = types.SimpleNamespace(parameters=lambda: pieces, buffers=list)
    optimizer = torch.optim.Adam([{"params": [piece.tensor for piece in pieces]}], lr=0.1)
    weights = Weights(group, nn.Module(), layout)
    return TrainingState(
        weights, [optimizer], [], Average(Decay(rate=0.5)), Progress("run", 0), {}, {}, "toy", Residual()
    )


def step(state):
    for piece in state.pieces():
        piece.tensor.grad = piece.tensor.detach().sin()
    state.optimizers[0].step()
    state.average.update(state.pieces())


@distributed(3)
def test_weights_optimizer_state_and_the_average_follow_any_cut(tmp_path):
    cuts = [([0, 1, 3, 7], [(0,), (1, 2), (0,)]), ([0, 7], [(0, 1, 2)]), ([0, 2, 5, 7], [(2,), (0, 1), (2,)])]
    with connect() as group, group.call("a test"):
        reference = make_state(group, *cuts[1])
        for index, cut in enumerate(cuts):
            state = make_state(group, *cut)
            if index:
                load_checkpoint(group, state, tmp_path)
                assert state.sync.state.tolist() == [group.rank]
            step(state), step(reference)
            state.sync.state = torch.tensor([group.rank])
            save_checkpoint(group, state, tmp_path, None, None)
    (whole,), (average,) = reference.pieces(), reference.average.tensors.values()
    for piece in state.pieces():
        rows = slice(*piece.box[0])
        toy.assert_close(
            [piece.tensor, state.average.tensors["weight", piece.box]], [whole.tensor[rows], average[rows]]
        )

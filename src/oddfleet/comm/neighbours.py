"""Swapping tensors with a rank's neighbours in a graph. Each edge has a lane, so that no one else takes part.

The lanes are Gloo's, since an NCCL communicator for each edge would take much of a GPU's memory.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.comm.raw import join_bytes, split_beside
from oddfleet.comm.transfer import Transfer
from oddfleet.spec.gossip_graph import GossipGraph


class Neighbours:
    def __init__(self, group: Group, topology: GossipGraph) -> None:
        self.rank = group.rank
        self.weights = topology.weights(group.rank)
        """Of the edge to each neighbour."""
        self._group = group
        group.open_lanes({_lane(*edge): edge for edge in topology.edges}, on_host=True)

    def swap(self, sent: Mapping[int, Sequence[Tensor]]) -> dict[int, list[Tensor]]:
        """Send each neighbour its tensors in one message, and get as many like them back."""
        transfers = {}
        for peer, tensors in sent.items():
            lane = _lane(self.rank, peer)
            mine = join_bytes(tensors, self._group.lane(lane).device)
            transfers[peer] = Transfer.in_pair(self._group, lane, mine, torch.empty_like(mine))
        return {peer: split_beside(transfer.wait(), sent[peer]) for peer, transfer in transfers.items()}

    def share(self, tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
        """`swap` the same tensors with all."""
        return self.swap(dict.fromkeys(self.weights, tensors))


def _lane(a: int, b: int) -> str:
    return f"edge {min(a, b)}-{max(a, b)}"

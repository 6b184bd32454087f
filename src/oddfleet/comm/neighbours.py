"""Swapping tensors with a rank's neighbours in a graph. Each edge has a lane, so that no one else takes part.

The lanes are Gloo's, since an NCCL communicator for each edge would take much of a GPU's memory.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.comm.raw import join_bytes, split_beside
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
        transfers = []
        for peer, tensors in sent.items():
            lane = self._group.lane(_lane(self.rank, peer))
            mine = join_bytes(tensors, lane.device)
            theirs, sizes = torch.empty_like(mine), [len(mine), 0] if peer < self.rank else [0, len(mine)]
            self._group.count(mine.nbytes)
            transfers.append((peer, theirs, lane.all_to_all(theirs, mine, sizes, sizes)))
        for _, _, work in transfers:
            self._group.wait(work)
        return {peer: split_beside(theirs, sent[peer]) for peer, theirs, _ in transfers}

    def share(self, tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
        """`swap` the same tensors with all."""
        return self.swap(dict.fromkeys(self.weights, tensors))


def _lane(a: int, b: int) -> str:
    return f"edge {min(a, b)}-{max(a, b)}"

"""What a gossip method is, and the plain one: xᵢ ← xᵢ + γ Σⱼ wᵢⱼ (xⱼ − xᵢ). D-PSGD, Lian et al. 2017."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.neighbours import Neighbours
from oddfleet.rows.generators import derive_seed
from oddfleet.spec.local_syncs import Gossip


@dataclass(frozen=True)
class Round:
    neighbours: Neighbours
    state: dict[str, Any]
    """The method's own, kept in checkpoints."""
    seed: int
    """The same on all ranks."""

    def own_generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(derive_seed(self.seed, self.neighbours.rank))


class Mixer:
    """Every method moves the two ends of an edge by opposite amounts, and so keeps the mean of the models."""

    def __init__(self, options: Gossip) -> None:
        self.gamma = options.gamma

    def compresses(self, rows: int, columns: int) -> bool:
        """Whether a matrix of this shape goes through `mix`. Others, and all vectors, are mixed whole."""
        return False

    def mix(self, matrices: dict[str, Tensor], this: Round) -> None:
        """In place."""
        self.mix_whole(list(matrices.values()), this.neighbours)

    def mix_whole(self, tensors: Sequence[Tensor], neighbours: Neighbours) -> None:
        theirs = neighbours.share(tensors)
        for index, tensor in enumerate(tensors):
            self.pull(tensor, {peer: message[index] - tensor for peer, message in theirs.items()}, neighbours)

    def pull(self, tensor: Tensor, differences: Mapping[int, Tensor], neighbours: Neighbours) -> None:
        """Move toward each neighbour, by the edge's part of the difference."""
        for peer, difference in differences.items():
            tensor.add_(difference, alpha=self.gamma * neighbours.weights[peer])

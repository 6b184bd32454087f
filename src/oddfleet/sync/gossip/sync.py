"""The sync behind all gossip methods. After each step a rank waits for its neighbours, and for no one else."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from oddfleet.comm.group import Group
from oddfleet.comm.neighbours import Neighbours
from oddfleet.reducers.matrices import as_matrix, compressible
from oddfleet.rows.generators import derive_seed
from oddfleet.spec.gossip_graph import make_gossip_graph
from oddfleet.spec.local_syncs import Gossip
from oddfleet.sync.gossip.choco import ChocoMixer
from oddfleet.sync.gossip.deepsqueeze import DeepSqueezeMixer
from oddfleet.sync.gossip.mixing import Mixer, Round
from oddfleet.sync.gossip.moniqua import MoniquaMixer
from oddfleet.sync.gossip.powergossip import PowerMixer
from oddfleet.sync.local import LocalSync

_CHECK_STEPS = 4
_MIXERS: dict[str, Callable[[Any], Mixer]] = {
    "choco": ChocoMixer,
    "deepsqueeze": DeepSqueezeMixer,
    "gossip": Mixer,
    "moniqua": MoniquaMixer,
    "powergossip": PowerMixer,
}


class GossipSync(LocalSync):
    def __init__(self, options: Gossip, group: Group) -> None:
        topology = make_gossip_graph(options.topology, group.size)
        # A rank is at most one step ahead of a neighbour, so after as many steps as hops, all have posted.
        super().__init__(group, max(_CHECK_STEPS, topology.diameter()), topology.diameter())
        self._neighbours, self._mixer = Neighbours(group, topology), _MIXERS[options.name](options)
        self._mixer_state: dict[str, Any] = {}

    def gradient_weight(self, share: float) -> float:
        """So that the mean of the models moves along the whole batch's gradient."""
        return share * self.group.size

    def parameter_weight(self, share: float) -> float:
        """Mixing keeps the plain mean."""
        return 1 / self.group.size

    @torch.no_grad()
    def exchange_weights(self, count: float) -> None:
        if not self._neighbours.weights:
            return
        weights = {piece.name: piece.tensor for piece in self.pieces}
        taken = [
            name for name, w in weights.items() if compressible(w) and self._mixer.compresses(len(w), w[0].numel())
        ]
        matrices = {name: as_matrix(weights[name]) for name in taken}
        if whole := [tensor for name, tensor in weights.items() if name not in matrices]:
            self._mixer.mix_whole(whole, self._neighbours)
        if matrices:
            self._mixer.mix(matrices, Round(self._neighbours, self._mixer_state, derive_seed(self.seed, self.round)))
        for name, matrix in matrices.items():
            if matrix.data_ptr() != weights[name].data_ptr():
                weights[name].copy_(matrix.view(weights[name].shape))

    def method_state(self) -> dict[str, Any]:
        return {"mixer": self._mixer_state}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        self._mixer_state = state.get("mixer", {})

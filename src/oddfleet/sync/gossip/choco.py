"""CHOCO: x̂ᵢ += compress(xᵢ − x̂ᵢ), which neighbours follow, and xᵢ += γ Σⱼ wᵢⱼ (x̂ⱼ − x̂ᵢ). Koloskova et al. 2019.

A rank keeps its own public copy x̂ and that sum, not each neighbour's copy. They start from one exact exchange.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oddfleet.reducers.choose import make_reducer
from oddfleet.reducers.codec import Codec
from oddfleet.spec.local_syncs import Choco
from oddfleet.sync.gossip.mixing import Mixer, Round


class CodecMixer(Mixer):
    def __init__(self, options: Choco) -> None:
        super().__init__(options)
        codec = make_reducer(options.compressor)
        assert isinstance(codec, Codec)
        self._codec = codec

    def compresses(self, rows: int, columns: int) -> bool:
        return self._codec.compresses(rows, columns)

    def share(self, matrices: Sequence[Tensor], this: Round) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
        """For each matrix: what arrives of it, and by how much what arrives of each neighbour's differs from that."""
        message = self._codec.encode_all(matrices, this.own_generator(matrices[0].device))
        theirs = this.neighbours.share(message)
        for index in range(len(matrices)):
            sent = self._codec.decode_one(message, matrices, index)
            yield sent, {peer: self._codec.decode_one(each, matrices, index) - sent for peer, each in theirs.items()}


class ChocoMixer(CodecMixer):
    def mix(self, matrices: dict[str, Tensor], this: Round) -> None:
        if fresh := {name: x for name, x in matrices.items() if name not in this.state}:
            theirs = this.neighbours.share(list(fresh.values()))
            for index, (name, x) in enumerate(fresh.items()):
                this.state[name] = {"public": x.clone(), "pull": torch.zeros_like(x)}
                self.pull(this.state[name]["pull"], {p: each[index] - x for p, each in theirs.items()}, this.neighbours)
        news = self.share([x - this.state[name]["public"] for name, x in matrices.items()], this)
        for (name, x), (sent, differences) in zip(matrices.items(), news, strict=True):
            this.state[name]["public"] += sent
            self.pull(this.state[name]["pull"], differences, this.neighbours)
            x += this.state[name]["pull"]

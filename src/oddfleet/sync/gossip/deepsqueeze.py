"""DeepSqueeze: cᵢ = compress(xᵢ + eᵢ), eᵢ = xᵢ + eᵢ − cᵢ, and xᵢ += γ Σⱼ wᵢⱼ (cⱼ − cᵢ). Tang et al. 2019."""

from torch import Tensor

from oddfleet.sync.gossip.choco import CodecMixer
from oddfleet.sync.gossip.mixing import Round


class DeepSqueezeMixer(CodecMixer):
    def mix(self, matrices: dict[str, Tensor], this: Round) -> None:
        inputs = {name: x + this.state.get(name, 0) for name, x in matrices.items()}
        for name, (sent, differences) in zip(inputs, self.share(list(inputs.values()), this), strict=True):
            this.state[name] = inputs[name] - sent
            self.pull(matrices[name], differences, this.neighbours)

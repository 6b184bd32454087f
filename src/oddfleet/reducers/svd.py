"""Each rank's best approximation of a given rank: its largest singular triplets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.reducers.codec import Codec
from oddfleet.reducers.matrices import factors_are_smaller
from oddfleet.spec.syncs import SVD, Atomo


class SVDCodec(Codec):
    def __init__(self, options: SVD | Atomo) -> None:
        self._rank = options.rank

    def compresses(self, rows: int, columns: int) -> bool:
        return factors_are_smaller(rows, columns, self._rank)

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
        chosen, weights = self.choose(values, generator)
        return [u[:, chosen] * weights, vh[chosen]]

    def choose(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The triplets to send, and the weight of each."""
        return torch.arange(self._rank, device=values.device), values[: self._rank]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        return payload[0] @ payload[1]

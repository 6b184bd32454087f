"""The largest entries of all matrices together, with their indices."""

import torch
from torch import Tensor

from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.reducers.topk import TopKCodec
from oddfleet.spec.syncs import GlobalTopK, TopK


class GlobalTopKReducer(Reducer):
    overlaps = False

    def __init__(self, options: GlobalTopK) -> None:
        self._codec = TopKCodec(TopK(fraction=options.fraction))

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        joined = torch.cat([matrix.view(1, -1) for matrix in matrices.values()], dim=1)
        sizes = [matrix.numel() for matrix in matrices.values()]
        means, sents = (whole[0].split(sizes) for whole in (await self._codec.reduce({"": joined}, step))[""])
        return {
            name: (mean.view_as(matrix), sent.view_as(matrix))
            for (name, matrix), mean, sent in zip(matrices.items(), means, sents, strict=True)
        }

"""signSGD: the mean of the ranks' signs, eight to a byte. Bernstein et al. 2018.

Signs lose the weight that a rank's count gives its gradient, so it travels beside them. With no rows, it is 0.
"""

import torch
from torch import Tensor

from oddfleet.reducers.bits import pack, unpack
from oddfleet.reducers.protocol import Reduced, Reducer, Reduction
from oddfleet.spec.syncs import ReducerOptions


def pack_signs(matrix: Tensor, generator: torch.Generator) -> Tensor:
    """Zeros, such as those of an embedding's unused rows, get a random sign and so don't drift."""
    positive = pack(matrix > 0, 1)
    coins = torch.randint(256, positive.shape, generator=generator, dtype=torch.uint8, device=matrix.device)
    return positive | pack(matrix == 0, 1) & coins


def unpack_signs(packed: Tensor, like: Tensor) -> Tensor:
    return unpack(packed, 1, like.numel()).view(like.shape).to(like.dtype).mul_(2).sub_(1)


class SignReducer(Reducer):
    error_feedback = False

    def __init__(self, options: ReducerOptions) -> None:
        pass

    def vote_of(self, step: Reduction) -> float:
        return step.weight

    def count(self, votes: Tensor, step: Reduction) -> Tensor:
        return votes.div_(step.ranks)

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        signs = [pack_signs(matrix, step.own_generator) for matrix in matrices.values()]
        messages = await step.gather([*signs, torch.tensor(self.vote_of(step), device=signs[0].device)])
        reduced = {}
        for index, (name, matrix) in enumerate(matrices.items()):
            votes = torch.zeros_like(matrix)
            for message in messages:
                votes.addcmul_(unpack_signs(message[index], matrix), message[-1])
            reduced[name] = self.count(votes, step), unpack_signs(signs[index], matrix) * self.vote_of(step)
        return reduced

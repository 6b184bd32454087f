"""Reducers that compress each rank's matrix on its own. The results can't be summed on the way, so all are gathered."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.reducers.protocol import Reduced, Reducer, Reduction


class Codec(Reducer):
    @abstractmethod
    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        """What goes on the wire. Its shapes depend on the matrix's shape alone."""

    @abstractmethod
    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor: ...

    def encode_all(self, matrices: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        return list(itertools.chain.from_iterable(self.encode(matrix, generator) for matrix in matrices))

    def decode_one(self, message: Sequence[Tensor], matrices: Sequence[Tensor], index: int) -> Tensor:
        """One matrix from a message of `encode_all`."""
        parts = len(message) // len(matrices)
        return self.decode(message[index * parts : (index + 1) * parts], matrices[index])

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        inputs = list(matrices.values())
        messages = await step.gather(self.encode_all(inputs, step.own_generator))
        reduced = {}
        for index, name in enumerate(matrices):
            sent, total = self.decode_one(messages[step.rank], inputs, index), torch.zeros_like(inputs[index])
            for rank, message in enumerate(messages):
                total += sent if rank == step.rank else self.decode_one(message, inputs, index)
            reduced[name] = total.div_(step.ranks), sent
        return reduced

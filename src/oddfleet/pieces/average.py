"""A running average of pieces. As in `torch.optim.swa_utils`, it starts from the weights after the first update."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.pieces.piece import Box, Piece
from oddfleet.spec.options import Decay, Mean


class Average:
    def __init__(self, options: Decay | Mean) -> None:
        self._options = options
        self.updates = 0
        self.tensors: dict[tuple[str, Box], Tensor] = {}
        """In 32 bits at least. Frozen weights and integers have none, and follow the model."""

    @torch.no_grad()
    def update(self, pieces: Sequence[Piece]) -> None:
        if isinstance(self._options, Decay):
            weight = 1 - self._options.rate
        else:
            weight = 1 / (self.updates % (self._options.restart or self.updates + 1) + 1)
        self.updates += 1
        averages, values = [], []
        for piece in pieces:
            key, tensor = (piece.name, piece.box), piece.tensor
            frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if key in self.tensors:
                self.tensors[key] = self.tensors[key].to(tensor.device)  # A buffer may have moved since a load.
                averages.append(self.tensors[key])
                values.append(tensor.to(self.tensors[key].dtype))
            elif not frozen and (tensor.is_floating_point() or tensor.is_complex()):
                self.tensors[key] = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        if averages:
            torch_compat.foreach_lerp_(averages, values, weight)

    @contextlib.contextmanager
    def in_place_of(self, pieces: Sequence[Piece]) -> Iterator[None]:
        """Let the model compute with the average."""
        swapped = [(piece, piece.tensor.data) for piece in pieces if (piece.name, piece.box) in self.tensors]
        try:
            for piece, own in swapped:
                piece.tensor.data = self.tensors[piece.name, piece.box].to(own)
            yield
        finally:
            for piece, own in swapped:
                piece.tensor.data = own

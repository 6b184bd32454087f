"""A copy of this rank's pieces in host memory, from which a thread writes while training changes the pieces."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.pieces.piece import Box, Piece


class Staging:
    """Its memory is kept from one save to the next: most of the time of a copy into new memory goes to page faults."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, Box, torch.dtype], Tensor] = {}

    def missing_bytes(self, pieces: Sequence[Piece]) -> int:
        return sum(piece.tensor.nbytes for piece in pieces) - sum(tensor.nbytes for tensor in self._tensors.values())

    def copy(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Overwrites the previous copy."""
        keys = [(piece.name, piece.box, piece.tensor.dtype) for piece in pieces]
        self._tensors = {key: self._tensors[key] for key in keys if key in self._tensors}
        with torch.inference_mode(False):
            for key, piece in zip(keys, pieces, strict=True):
                if key not in self._tensors:
                    self._tensors[key] = torch.empty(piece.tensor.shape, dtype=piece.tensor.dtype, device="cpu")
                self._tensors[key].copy_(piece.tensor.detach())
        return [dataclasses.replace(piece, tensor=self._tensors[key]) for key, piece in zip(keys, pieces, strict=True)]

    def release(self) -> None:
        self._tensors = {}

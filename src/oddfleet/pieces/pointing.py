"""Pointing optimizers at a rank's pieces, while remembering which parameters each of their groups stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet.pieces.piece import Piece
from oddfleet.spec.errors import Error


class Pointing:
    def __init__(self, optimizers: Sequence[Optimizer], parameters: Mapping[str, nn.Parameter]) -> None:
        self._optimizers = optimizers
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._pointed: list[list[list[str]]] = [[] for _ in optimizers]
        self.groups()

    def groups(self) -> list[list[list[str]]]:
        """The parameters in each group of each optimizer, on whichever rank. Users may add groups at any time."""
        return [
            known + [self._named(group["params"]) for group in optimizer.param_groups[len(known) :]]
            for optimizer, known in zip(self._optimizers, self._pointed, strict=True)
        ]

    def point(self, pieces: Mapping[str, Sequence[Piece]], *, for_good: bool = False) -> None:
        """`for_good`: the pieces are the model's own parameters, so the groups say everything themselves."""
        groups = self.groups()
        for optimizer, members in zip(self._optimizers, groups, strict=True):
            for group, names in zip(optimizer.param_groups, members, strict=True):
                mine = [piece for name in names for piece in pieces.get(name, ())]
                group["params"][:] = [piece.tensor for piece in mine]
                if "param_names" in group:
                    group["param_names"] = [piece.label for piece in mine]
        self._pointed = [[] for _ in groups] if for_good else groups

    def has_new_groups(self) -> bool:
        return any(len(o.param_groups) > len(known) for o, known in zip(self._optimizers, self._pointed, strict=True))

    def take_states(self, tensor: Tensor) -> list[Any]:
        """Remove each optimizer's state of a piece."""
        return [optimizer.state.pop(tensor, None) or None for optimizer in self._optimizers]

    def states(self, tensor: Tensor) -> list[Any]:
        return [optimizer.state.get(tensor) or None for optimizer in self._optimizers]

    def give_states(self, tensor: Tensor, states: Sequence[Any]) -> None:
        for optimizer, state in zip(self._optimizers, states, strict=True):
            if state is not None:
                counts_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
                optimizer.state[tensor] = {
                    key: beside(value, tensor)
                    if isinstance(value, Tensor) and (value.dim() or counts_on_device)
                    else value
                    for key, value in state.items()
                }

    def _named(self, tensors: Sequence[Tensor]) -> list[str]:
        if foreign := [tensor for tensor in tensors if id(tensor) not in self._names]:
            raise Error(
                f"The optimizer holds {len(foreign)} tensors that are not parameters of this model, the first of "
                f"shape {tuple(foreign[0].shape)}. Build it from this model's parameters, or make them part of the "
                "model."
            )
        return [self._names[id(tensor)] for tensor in tensors]


def beside(value: Tensor, tensor: Tensor) -> Tensor:
    """On `tensor`'s device, and if it has its shape, in its memory layout, as fused optimizers need."""
    if value.shape == tensor.shape and value.stride() != tensor.stride() and not value.is_sparse:
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=value.dtype).copy_(value)
    return value.to(tensor.device)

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
        self._pointed: dict[tuple[int, int], tuple[list[str], int]] = {}
        """By optimizer and group: its parameters, and the number of this rank's pieces of them."""
        self._numbers: dict[tuple[int, str], int] = {}
        """By optimizer and parameter: its group."""
        self.groups()

    def groups(self) -> list[list[list[str]]]:
        """The parameters in each group of each optimizer, on whichever rank. Users may add to them at any time."""
        groups: list[list[list[str]]] = [[] for _ in self._optimizers]
        for place, group in self._groups().items():
            names, count = self._pointed.get(place, ([], 0))
            groups[place[0]].append(names + self._named(group["params"][count:]))
        return groups

    def point(self, pieces: Mapping[str, Sequence[Piece]], *, for_good: bool = False) -> None:
        """`for_good`: the pieces are the model's own parameters, so the groups say everything themselves."""
        members, self._pointed = self.groups(), {}
        for (index, number), group in self._groups().items():
            mine = [piece for name in members[index][number] for piece in pieces.get(name, ())]
            group["params"][:] = [piece.tensor for piece in mine]
            if "param_names" in group:
                group["param_names"] = [piece.label for piece in mine]
            if not for_good:
                self._pointed[index, number] = members[index][number], len(mine)

    def has_grown(self) -> bool:
        return any(len(g["params"]) > self._pointed.get(place, ([], 0))[1] for place, g in self._groups().items())

    def take_states(self, tensor: Tensor) -> list[Any]:
        """Remove each optimizer's state of a piece."""
        return [optimizer.state.pop(tensor, None) or None for optimizer in self._optimizers]

    def states(self, tensor: Tensor) -> list[Any]:
        return [optimizer.state.get(tensor) or None for optimizer in self._optimizers]

    def give_states(self, name: str, tensor: Tensor, states: Sequence[Any]) -> None:
        scalar = not tensor.dim()  # Then its moments look like counts.
        for index, (optimizer, state) in enumerate(zip(self._optimizers, states, strict=True)):
            if state is not None:
                options = optimizer.param_groups[self._group_of(index, name)]
                counts_on_device = options.get("fused") or options.get("capturable")
                optimizer.state[tensor] = {
                    key: beside(value, tensor)
                    if isinstance(value, Tensor) and (value.dim() or counts_on_device or (scalar and key != "step"))
                    else value
                    for key, value in state.items()
                }

    def _group_of(self, index: int, name: str) -> int:
        if (index, name) not in self._numbers:
            listed = enumerate(self.groups()[index])
            self._numbers |= {(index, each): number for number, names in listed for each in names}
        return self._numbers.get((index, name), 0)

    def _groups(self) -> dict[tuple[int, int], dict[str, Any]]:
        return {(i, n): group for i, each in enumerate(self._optimizers) for n, group in enumerate(each.param_groups)}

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

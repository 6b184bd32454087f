"""What a model's parameters take in training, and how finely they may be cut."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from oddfleet.pieces.pointing import Pointing
from oddfleet.pieces.separable import Cut, finest_cut, state_per_element

CUTS: list[Cut] = ["none", "tensors", "elements"]
Groups = Sequence[Sequence[Sequence[str]]]
"""The parameters in each group of each optimizer."""


class Sizes(NamedTuple):
    stored_bytes: Mapping[str, int]
    """Of each whole parameter, with its gradient, its optimizer state and its average."""
    trained: Set[str]
    cut: Cut


def sizes_of(model: nn.Module, optimizers: Sequence[Optimizer], *, averaged: bool = False) -> Sizes:
    """Of a model that no trainer has. It may be on the meta device."""
    parameters = dict(model.named_parameters())
    groups = Pointing(optimizers, parameters).groups()
    stored = stored_bytes(parameters, optimizers, groups, averaged)
    return Sizes(stored, trained_names(parameters, groups), common_cut(optimizers))


def trained_names(parameters: Mapping[str, nn.Parameter], groups: Groups) -> set[str]:
    return {name for own in groups for names in own for name in names if parameters[name].requires_grad}


def stored_bytes(
    parameters: Mapping[str, nn.Parameter], optimizers: Sequence[Optimizer], groups: Groups, averaged: bool
) -> dict[str, int]:
    copies = dict.fromkeys(trained := trained_names(parameters, groups), 2.0)
    for optimizer, own in zip(optimizers, groups, strict=True):
        state = state_per_element(optimizer)
        for name in trained_names(parameters, [own]):
            copies[name] += state
    return {
        name: round(p.nbytes * copies.get(name, 1))
        + p.numel() * max(4, p.element_size()) * (averaged and name in trained)
        for name, p in parameters.items()
    }


def common_cut(optimizers: Sequence[Optimizer]) -> Cut:
    """The smallest things that all of them update independently of each other."""
    return min(map(finest_cut, optimizers), key=CUTS.index)

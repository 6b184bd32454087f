"""Keeps each filter of a model's convolutions at unit norm."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet.spec.errors import Error


def trained_convolutions(model: nn.Module) -> dict[str, torch.Size]:
    """The shapes of their weights, by name. There is at least one."""
    weights = {id(m.weight) for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d)}
    if trained := {name: p.shape for name, p in model.named_parameters() if id(p) in weights and p.requires_grad}:
        return trained
    raise Error("--unit-filters needs a convolution that trains, and this model has none. Leave it out.")


def held_filters(optimizer: Optimizer, shapes: Mapping[str, torch.Size]) -> list[Tensor]:
    """This rank's pieces of those weights. Under a layout that splits the model, only the optimizer has them."""
    pieces = []
    for group in optimizer.param_groups if shapes else ():
        for label, piece in zip(group["param_names"], group["params"], strict=True):
            if (name := label.partition("[")[0]) in shapes:
                if piece.shape[1:] != shapes[name][1:]:
                    raise Error(f"--unit-filters needs whole filters, and this layout cuts {name}'s. Use another.")
                pieces.append(piece)
    return pieces


@torch.no_grad()
def normalise_filters(weights: Sequence[Tensor]) -> None:
    for weight in weights:  # (output channels, input channels, *kernel)
        norms = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.dim())), keepdim=True)
        weight.div_(norms.where(norms > 0, 1))

"""Keeps each filter of a model's convolutions at unit norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oddfleet.spec.errors import Error


def trained_convolutions(model: nn.Module) -> list[Tensor]:
    """Their weights, of which there is at least one."""
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    if trained := [weight for weight in weights if isinstance(weight, nn.Parameter) and weight.requires_grad]:
        return list(trained)
    raise Error("--unit-filters needs a convolution that trains, and this model has none. Leave it out.")


@torch.no_grad()
def normalise_filters(weights: Sequence[Tensor]) -> None:
    for weight in weights:  # (output channels, input channels, *kernel)
        norms = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.dim())), keepdim=True)
        weight.div_(norms.where(norms > 0, 1))

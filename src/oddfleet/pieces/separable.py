"""How finely an optimizer's work may be cut, found by trying: a few steps on small tensors, whole and in parts."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Cut = Literal["elements", "tensors", "none"]
"""The smallest things that it updates independently of each other."""

_STEPS = 12  # Some optimizers start as plain SGD.
_OF_THE_DEVICE = {"fused": None, "foreach": None, "capturable": False}


def finest_cut(optimizer: Optimizer) -> Cut:
    """One that can't be built anew from its own settings counts as "none"."""
    generator = torch.Generator().manual_seed(0)
    # Of two tensors: the first value, then a gradient a step. No two rows or columns have the same scale.
    scales = torch.linspace(0.1, 3, 48, dtype=torch.float32, device="cpu").view(2, 1, 6, 4)
    a, b = torch.randn(2, 1 + _STEPS, 6, 4, generator=generator, dtype=torch.float32, device="cpu") * scales
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            together, (alone,) = _trained(optimizer, [a, b]), _trained(optimizer, [a])
            if torch.equal(alone, a[0]) or not _alike(together[0] - a[0], alone - a[0]):
                return "none"
            parts = _trained(optimizer, [a[:, :2], a[:, 2:, :1], a[:, 2:, 1:]])
    except Exception:
        return "none"
    joined = torch.cat([parts[0], torch.cat(parts[1:], dim=1)])
    return "elements" if _alike(joined - a[0], alone - a[0]) else "tensors"


def state_per_element(optimizer: Optimizer) -> float:
    """How many numbers it keeps for each of a parameter's. Adam's two, if it can't be tried."""
    parameter = nn.Parameter(torch.ones(64, 64, dtype=torch.float32, device="cpu"))
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            twin = twin_of(optimizer, [parameter])
            parameter.grad = parameter.detach().clone()
            twin.step()
    except Exception:
        return 2
    return sum(x.nbytes for x in twin.state[parameter].values() if isinstance(x, Tensor)) / parameter.nbytes


def _trained(like: Optimizer, histories: Sequence[Tensor]) -> list[Tensor]:
    parameters = [nn.Parameter(history[0].clone()) for history in histories]
    optimizer = twin_of(like, parameters)
    for step in range(1, 1 + _STEPS):
        for parameter, history in zip(parameters, histories, strict=True):
            gradient = history[step].clone() + history[1]  # With a trend, which step-size rules look for.
            parameter.grad = gradient.to_sparse() if isinstance(like, torch.optim.SparseAdam) else gradient
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


def twin_of(like: Optimizer, parameters: list[nn.Parameter]) -> Optimizer:
    """One of the same class and settings, for other parameters."""
    settings: dict[str, Any] = {**like.defaults, **like.param_groups[0]}
    settings |= {key: value for key, value in _OF_THE_DEVICE.items() if key in settings}
    if settings.get("lr") is not None:  # A warm-up starts from 0.
        settings["lr"] = max(float(settings["lr"]), 0.01)
    accepted = inspect.signature(type(like).__init__).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted and key != "params"}
    twin = type(like)(parameters, **arguments)
    twin.param_groups[0].update({key: settings[key] for key in like.defaults if key not in arguments})
    return twin


def _alike(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= 1e-4 * b.abs().max() + 1e-6)

"""The fused experts of transformers' models: one module whose parameters stack a layer's experts.

Its classes describe themselves to transformers' own kernels by a few attributes, and the same ones serve here.
"""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

_NAMES = {f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias")}


def is_fused(module: nn.Module) -> bool:
    """Whether it is one of the plain kind: two projections an expert, with a gate or an activation between."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return False
    parameters = dict(module.named_parameters())
    sizes = {parameter.shape[:1] for parameter in parameters.values()}
    return "down_proj" in parameters and parameters.keys() <= _NAMES and sizes == {(fused_count(module),)}


def fused_count(module: nn.Module) -> int:
    return int(getattr(module, "num_experts", 0))


def run_fused(module: Any, rows: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """One expert, from its `rows` [1, ...] of the module's parameters."""

    def project(name: str, x: Tensor) -> Tensor:
        weight, bias = rows[name].squeeze(0), rows.get(f"{name}_bias")
        return F.linear(x, weight.T if module.is_transposed else weight, None if bias is None else bias.squeeze(0))

    if "gate_up_proj" not in rows:
        return project("down_proj", module.act_fn(project("up_proj", x)))
    both = project("gate_up_proj", x)
    if hasattr(module, "_apply_gate"):
        return project("down_proj", module._apply_gate(both))
    gate, up = both.chunk(2, -1)
    return project("down_proj", module.act_fn(gate) * up)

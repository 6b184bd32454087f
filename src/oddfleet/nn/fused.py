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

    def operands(name: str) -> tuple[Tensor, Tensor | None]:
        weight, bias = rows[name].squeeze(0), rows.get(f"{name}_bias")
        return weight.T if module.is_transposed else weight, None if bias is None else bias.squeeze(0)

    if "gate_up_proj" not in rows:
        return F.linear(module.act_fn(F.linear(x, *operands("up_proj"))), *operands("down_proj"))
    weight, bias = operands("gate_up_proj")
    own_gate = getattr(module, "_apply_gate", None)
    if own_gate is not None and own_gate.__name__ != "_default_apply_gate":
        return F.linear(own_gate(F.linear(x, weight, bias)), *operands("down_proj"))
    if bias is None and len(x) > x.shape[1]:  # Backward copies whichever is cut in two, so cut the smaller.
        gate, up = (F.linear(x, half) for half in weight.chunk(2))
    else:
        gate, up = F.linear(x, weight, bias).chunk(2, -1)
    return F.linear(module.act_fn(gate) * up, *operands("down_proj"))

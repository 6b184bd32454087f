"""How much rounding may change in each precision."""

from typing import NamedTuple

import torch
from torch import nn

from oddfleet import torch_compat


class Rounding(NamedTuple):
    """Both are relative."""

    tolerance: float
    """A difference below this passes with no more ado."""
    nudge: float
    """A change to the weights that does about as much as summing in another order."""


ROUNDINGS = {
    "float64": Rounding(1e-6, 1e-13),  # transformers' models always compute some parts in float32.
    "float32": Rounding(1e-4, 1e-6),
    "tf32": Rounding(1e-3, 5e-5),
    "float16": Rounding(2e-3, 2e-4),
    "bfloat16": Rounding(1e-2, 1e-3),
}
LOW_PRECISIONS = ("tf32", "float16", "bfloat16")


def coarsest_precision(model: nn.Module, autocast: str | None, on_gpu: bool) -> str:
    used = {str(parameter.dtype.to_real()).removeprefix("torch.") for parameter in model.parameters()}
    used.add({"bf16": "bfloat16", "fp16": "float16"}.get(autocast or "", "float64"))
    # cuDNN's layers round to TF32 unless told otherwise, and products only if told.
    by_cudnn = any(isinstance(module, torch_compat.Convolution | nn.RNNBase) for module in model.modules())
    if on_gpu and "float32" in used and (by_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"):
        used.add("tf32")
    return next(name for name in reversed(ROUNDINGS) if name in used)

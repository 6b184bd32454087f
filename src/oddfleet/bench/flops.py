"""The floating-point operations of a step: those of its matrix products, convolutions and attention.

GPT has a formula (Narayanan et al. 2021). Any other model runs one row under `torch.utils.flop_counter`.
"""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from oddfleet import torch_compat
from oddfleet.bench.workload import Batch, Workload, loss, place_buffers
from oddfleet.layouts.units import repeated_blocks
from oddfleet.zoo.models.gpt import GPT


class Flops(NamedTuple):
    step: float
    recomputed: float
    """What running the blocks' forward a second time adds."""


def step_flops(workload: Workload, *, may_run: bool = True) -> Flops:
    """Unless it `may_run`, a model that can't be counted on the meta device raises."""
    model = workload.model(meta=True)
    if type(model) is not GPT or workload.length is None:
        return count_flops(workload, may_run=may_run)
    length, width = workload.length, model.tokens.embedding_dim
    tokens = workload.setup.rows * length
    blocks = tokens * len(model.blocks) * (24 * width**2 + 4 * length * width)
    return Flops(3 * (blocks + 2 * tokens * width * workload.classes), blocks)


def count_flops(workload: Workload, *, may_run: bool = True) -> Flops:
    rows = 1 if workload.length else 2  # BatchNorm may need two.
    inputs, targets = (tensor[:rows] for tensor in workload.batch(0))
    try:
        part = _count(workload.model(meta=True), (inputs.to("meta"), targets.to("meta")))
    except Exception:  # The model looks at its data, as a router does.
        if not may_run:
            raise
        # Weights that nothing writes to take no memory, while gradients would. Backward costs two forwards.
        model = workload.model(meta=True)
        place_buffers(model, inputs.device)
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(torch.empty_like(parameter, device="cpu"), requires_grad=False))
        forward = _count(model, (inputs, targets))
        part = Flops(3 * forward.step, forward.recomputed)
    return Flops(*(flops * workload.setup.rows / len(inputs) for flops in part))


def _count(model: nn.Module, batch: Batch) -> Flops:
    counter = FlopCounterMode(display=False, custom_mapping={torch_compat.grouped_mm(): _grouped_product})
    starts: list[int] = []
    ends: list[int] = []
    for block in repeated_blocks(model).values():
        block.register_forward_pre_hook(lambda *_: starts.append(counter.get_total_flops()))
        block.register_forward_hook(lambda *_: ends.append(counter.get_total_flops()))
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The counter doesn't know the CPU's fused attention.
        stack.enter_context(counter)
        if (mean := loss(model, batch)).requires_grad:
            mean.backward()
    return Flops(counter.get_total_flops(), sum(ends) - sum(starts))


def _grouped_product(left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
    """Fused experts: each row of `left` meets one matrix of `right`."""
    return 2 * math.prod(left) * right[-1]

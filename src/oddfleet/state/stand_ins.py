"""Stand-in values for parameters that are elsewhere, so that one rank can try a model that it could never hold.

What such a trial looks for, the flow of samples and activations, doesn't depend on the weights.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from oddfleet.data.modes import derive_seed
from oddfleet.state.quantized import typical_scale

_SMALL_ELEMENTS = 1 << 16
_PERIOD = 1_000_003  # A prime, so that no two rows of a stand-in are alike.
_SHIFTS, _SHIFT_ELEMENTS = 251, 64


@contextlib.contextmanager
def stand_ins(parameters: Mapping[str, nn.Parameter], device: torch.device) -> Iterator[None]:
    """Give these random values, the same on every rank. The large ones share the memory of the largest."""

    @functools.cache
    def shared(dtype: torch.dtype, scale: float | None) -> Tensor:
        alike = (p for name, p in parameters.items() if (p.dtype, typical_scale(name)) == (dtype, scale))
        elements = max(p.numel() for p in alike) + _SHIFTS * _SHIFT_ELEMENTS
        values = _drawn("", min(elements, _PERIOD))
        if not (dtype.is_floating_point or dtype.is_complex):  # Packed weights, of which any bits are valid.
            values = (1000 * values).int()
        else:
            values = 0.03 * values if scale is None else scale * (1 + 0.1 * values)
        return values.to(dtype).to(device).repeat(math.ceil(elements / _PERIOD))

    before = [parameter.data for parameter in parameters.values()]
    try:
        for place, (name, parameter) in enumerate(parameters.items()):
            elements = parameter.numel()
            scale = typical_scale(name)
            if elements > _SMALL_ELEMENTS or scale or parameter.dtype in (torch.uint8, torch.int8):
                values = shared(parameter.dtype, scale)[place % _SHIFTS * _SHIFT_ELEMENTS :][:elements]
            elif parameter.dim() > 1:
                values = _drawn(name, elements) / math.sqrt(parameter.shape[1:].numel() or 1)
            else:  # A scale, or a bias.
                values = 0.1 * _drawn(name, elements) + ("bias" not in name)
            parameter.data = values.to(device, parameter.dtype).view(parameter.shape)
        yield
    finally:
        for parameter, values in zip(parameters.values(), before, strict=True):
            parameter.data = values


def _drawn(name: str, elements: int) -> Tensor:
    generator = torch.Generator().manual_seed(derive_seed(name))
    return torch.randn(elements, generator=generator, dtype=torch.float32, device="cpu")

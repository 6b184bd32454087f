"""What a lowered program calls beside ATen's operators, the rules' own functions and the collectives.

A rank that has nothing to add still stays in the autograd graph, with zeros. The collectives behind them must run
backward on it too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.capture.replay import tensors_in
from oddfleet.comm.uneven import Uneven
from oddfleet.layouts.spmd.calls import Call, Operand, mapped


class Step(nn.Module):
    """A function that has its sizes and its group bound."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def set_modes(device_type: str, grad_enabled: bool, autocast: torch.dtype | None) -> None:
    torch_compat.set_grad_enabled(grad_enabled)
    torch.set_autocast_enabled(device_type, autocast is not None)
    if autocast is not None:
        torch.set_autocast_dtype(device_type, autocast)


def zero_term(x: Tensor) -> Tensor:
    zeros: Tensor = _Zeros.apply([(x.shape, x.dtype, x.requires_grad)], x.device, x)[0]  # type: ignore[no-untyped-call]
    return zeros


def zero_gradient(x: Tensor) -> Tensor:
    return x.detach() + zero_term(x) if x.requires_grad else x


def skipped(call: Call, shapes: Sequence[Sequence[int]], device: torch.device, *inputs: Tensor) -> Any:
    """A call on an empty shard, whose outputs are empty or add nothing."""
    likes = [(shape, y.dtype, y.tensor.requires_grad) for shape, y in zip(shapes, call.outputs, strict=True)]
    zeros = _Zeros.apply(likes, device, *inputs)  # type: ignore[no-untyped-call]
    return zeros[0] if call.returns_one else zeros


def agreed(uneven: Uneven, drawn: Tensor) -> Tensor:
    """Overwrites a pinned tensor with the first rank's."""
    return drawn.copy_(uneven.all_reduce(zero_term(drawn) if uneven.group.rank else drawn))


def opaque(call: Call, uneven: Uneven, *inputs: Tensor) -> list[Tensor]:
    """A call that isn't ATen's, and whose arguments may be anything."""
    args, kwargs = mapped((call.args, call.kwargs), Operand, dict(zip(call.inputs, inputs, strict=True)).get)
    if call.is_hook:
        args = (args[0], functools.partial(_on_whole_gradient, args[1], uneven))
    result = call.op(*args, **kwargs)
    if call.overwrites:
        return [inputs[0]]
    written = {id(tensor) for tensor, x in zip(inputs, call.inputs, strict=True) if x.tensor.value in call.node.mutated}
    return [tensor for tensor in tensors_in(result) if id(tensor) not in written]


def _on_whole_gradient(hook: Callable[[Tensor], Tensor | None], uneven: Uneven, term: Tensor) -> Tensor | None:
    changed = hook(uneven.all_reduce(term))
    return changed if changed is None or not uneven.group.rank else torch.zeros_like(changed)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, likes: Sequence[Any], device: torch.device, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in inputs]
        ctx.set_materialize_grads(False)
        outputs = tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, _ in likes)
        ctx.mark_non_differentiable(*(y for y, like in zip(outputs, likes, strict=True) if not like[2]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        reached = any(gradient is not None for gradient in gradients)
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) if needed and reached else None
            for (shape, dtype, device), needed in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *zeros

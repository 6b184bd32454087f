"""Splitting backward into B and W, at linear layers and convolutions.

Their backward returns the input's gradient, and leaves the weight's as a task for later. That task adds straight into
the weight's gradient, which saves autograd's extra pass over it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.capture.graph import Node, Value

aten = torch.ops.aten
Tasks = list[Callable[[], None]]

_CONVOLUTIONS: dict[Any, int] = {aten.conv1d.default: 1, aten.conv2d.default: 2, aten.conv3d.default: 3}


def deferrable(node: Node) -> Value | None:
    """The node's input, if its weight is a trained parameter whose gradient can wait."""
    if node.op is aten.addmm.default and not node.kwargs and len(node.args[0].shape) == 1:
        bias, x, weight = node.args
    elif (node.op is aten.linear.default and len(node.args[1].shape) == 2) or node.op in _CONVOLUTIONS:
        x, weight, bias = (*node.args, None)[:3]
    else:
        return None
    own = all(value is None or (value.source and value.source.kind == "parameter") for value in (weight, bias))
    batched = node.op not in _CONVOLUTIONS or len(x.shape) == len(weight.shape)
    real = weight.dtype.is_floating_point
    return x if own and batched and real and weight.requires_grad and node.grad_enabled and x.numel else None


def deferring(node: Node, tasks: Tasks) -> Callable[..., Tensor]:
    """What takes the place of the node's operator."""

    def operator(*args: Any) -> Any:
        layer: _Linear | _Convolution
        if node.op is aten.addmm.default:
            layer, (bias, x, weight) = _Transposed(), args
        else:
            layer = _Convolution(_CONVOLUTIONS[node.op], *args[3:]) if node.op in _CONVOLUTIONS else _Linear()
            x, weight, bias = (*args, None)[:3]
        # The user's hooks on a gradient run only if autograd brings it.
        if any(each is not None and torch_compat.has_gradient_hooks(each) for each in (weight, bias)):
            return node.op(*args)
        return _Deferred.apply(layer, tasks, x, weight, bias)  # type: ignore[no-untyped-call]

    return operator


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, tasks: Tasks, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.layer, ctx.tasks, ctx.weight, ctx.bias = layer, tasks, weight, bias
        output: Tensor = layer.forward(x, weight, bias)
        return output.detach()  # No view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 5
        x = ctx.saved_tensors[0].detach()
        dy = dy.contiguous() if not isinstance(ctx.layer, _Convolution) else dy
        ctx.tasks.append(functools.partial(ctx.layer.add_gradients, dy, x, ctx.weight, ctx.bias))
        dx = ctx.layer.input_gradient(dy, x, ctx.weight.to(dy.dtype)) if ctx.needs_input_grad[2] else None
        return None, None, dx, None, None


class _Linear:
    """The weight is [out, in]."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def input_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return dy @ weight

    @staticmethod
    def factors(dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return dy.T, x

    @classmethod
    def add_gradients(cls, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        dy = dy.reshape(-1, dy.shape[-1])
        left, right = cls.factors(dy, x.reshape(-1, x.shape[-1]))
        if weight.grad is not None and weight.grad.dtype == dy.dtype and not weight.grad.is_sparse:
            weight.grad.addmm_(left, right)
        else:
            accumulate(weight, left @ right)
        if bias is not None and bias.requires_grad:
            accumulate(bias, dy.sum(0))


class _Transposed(_Linear):
    """The weight is [in, out], as in GPT-2."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        assert bias is not None
        return torch.addmm(bias, x, weight)

    @staticmethod
    def input_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return dy @ weight.T

    @staticmethod
    def factors(dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.T, dy


class _Convolution:
    def __init__(
        self, dims: int, stride: Any = (1,), padding: Any = (0,), dilation: Any = (1,), groups: int = 1
    ) -> None:
        steps = [list(sizes) * (dims // len(sizes)) for sizes in (stride, padding, dilation)]
        self._geometry = (*steps, False, [0] * dims, groups)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return aten.convolution(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), *self._geometry)

    def input_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Any:
        return aten.convolution_backward(dy, x, weight, None, *self._geometry, [True, False, False])[0]

    def add_gradients(self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        wanted = [False, True, bias is not None and bias.requires_grad]
        gradients = aten.convolution_backward(dy, x, weight.to(x.dtype), [len(weight)], *self._geometry, wanted)
        accumulate(weight, gradients[1])
        if bias is not None and wanted[2]:
            accumulate(bias, gradients[2])


def accumulate(parameter: Tensor, gradient: Tensor) -> None:
    """`gradient` is given away."""
    if parameter.grad is None:
        alike = gradient.dtype == parameter.dtype and gradient.stride() == parameter.stride()
        parameter.grad = gradient if alike else torch.empty_like(parameter).copy_(gradient)
    elif parameter.grad.is_sparse:
        parameter.grad = gradient.to(parameter.dtype) + parameter.grad
    else:
        parameter.grad.add_(gradient)

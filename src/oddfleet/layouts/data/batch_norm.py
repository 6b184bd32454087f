"""BatchNorm over the samples of all ranks, on any device and with no change to the model.

Forward exchanges each rank's count, mean and variance. Backward exchanges Σ dy and Σ dy · x̂, and then, with N
values a channel in all: dx = γ / σ · (dy − Σ dy / N − x̂ · Σ dy · x̂ / N). Ioffe and Szegedy, 2015.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oddfleet.comm.collectives import DifferentiableSum, all_gather, summed
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.data.modes import local_forward, uncompiled, with_forwards
from oddfleet.torch_compat import BatchNorm

_uncompiled = functools.cache(uncompiled)  # Or torch.compile would trace its way into the sockets.


_SETTINGS = ("weight", "bias", "training", "momentum", "eps")


def uses_batch(layer: BatchNorm) -> bool:
    return layer.training or layer.running_mean is None


@contextlib.contextmanager
def global_statistics(group: Group | None, layers: Mapping[str, BatchNorm], is_dummy: bool = False) -> Iterator[None]:
    """Within this, the layers normalise over the group's ranks, if there is one. A dummy's samples don't count."""
    forwards: dict[nn.Module, Callable[..., Any]] = {layer: local_forward(layer) for layer in layers.values()}
    eager = {}
    if group and group.size > 1:
        for name, layer in layers.items():
            function = functools.partial(global_batch_norm, Site(group, f"the BatchNorm {name}", is_dummy))
            eager[layer] = in_place_of_batch_norm(function, forwards[layer])
            forwards[layer] = eager[layer] if "forward" in vars(layer) else MethodType(_eager_or_traced, layer)
            _traced_site[:] = [Site(group, "a compiled BatchNorm", is_dummy)]
    token = _eager_forwards.set(_eager_forwards.get({}) | eager)
    try:
        with with_forwards(forwards):
            yield
    finally:
        _eager_forwards.reset(token)


def in_place_of_batch_norm(function: Callable[..., Tensor], forward: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's forward, which calls `function` where it would take statistics."""
    return functools.partial(_uncompiled(_under), InPlaceOfBatchNorm(function), forward)


@dataclass(frozen=True)
class Site:
    group: Group
    topic: str
    is_dummy: bool


def _under(mode: TorchFunctionMode, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


class InPlaceOfBatchNorm(TorchFunctionMode):
    """Replaces F.batch_norm where it takes statistics, so that subclasses keep whatever else they do."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:  # Dynamo passes its settings by place, and torch by name.
            settings = {**dict(zip(_SETTINGS, args[3:], strict=False)), **(kwargs or {})}
            if settings["training"]:
                return self._function(*args[:3], **settings)
        return func(*args, **(kwargs or {}))


def unchecked_batch_norm(x: Tensor, mean: Tensor | None, variance: Tensor | None, **settings: Any) -> Tensor:
    """F.batch_norm in training, which itself refuses a single value a channel."""
    weight, bias, momentum, eps = (settings[name] for name in ("weight", "bias", "momentum", "eps"))
    return torch.batch_norm(x, weight, bias, mean, variance, True, momentum, eps, torch.backends.cudnn.enabled)


def refuse_single_value(topic: str) -> NoReturn:
    raise Error(
        f"In one pass {topic} got a single value a channel, and it needs two. Use larger batches or microbatches, and "
        "drop a last batch of one row."
    )


def global_batch_norm(
    site: Site,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    **_: object,
) -> Tensor:
    if not len(x):  # torch's kernels crash on no samples.
        sample = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        site = replace(site, is_dummy=True)
        settings: dict[str, Any] = {"weight": weight, "bias": bias, "momentum": momentum, "eps": eps}
        return global_batch_norm(site, sample, running_mean, running_var, **settings)[:0]
    dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        count, mean, variance = _statistics(site, x.to(dtype))
        if running_mean is not None and running_var is not None:
            # Through .data, as in torch's own kernel: a frozen use of this layer may have saved them for backward.
            running_mean.data.lerp_(mean.to(running_mean), momentum)
            running_var.data.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    mean, variance = mean.to(x.device, dtype), variance.to(x.device, dtype)
    weight = torch.ones_like(mean) if weight is None else weight.to(dtype)
    bias = torch.zeros_like(mean) if bias is None else bias.to(dtype)
    output: Tensor = _Normalise.apply(x, weight, bias, mean, variance, count, eps, site)  # type: ignore[no-untyped-call]
    return output


def _statistics(site: Site, x: Tensor) -> tuple[float, Tensor, Tensor]:
    """The count, mean and biased variance of each channel over all ranks, combined as Chan et al. do."""
    own = torch.zeros(1 + 2 * x.shape[1], dtype=torch.float64, device="cpu")
    if x.numel() and not site.is_dummy:
        own[0] = x.numel() // x.shape[1]
        own[1:] = torch.cat(torch.batch_norm_update_stats(x, None, None, 0.0)).cpu()
    parts = torch.stack(all_gather(site.group, site.topic, own))
    counts, means, variances = parts.split([1, x.shape[1], x.shape[1]], dim=1)
    count = float(counts.sum())
    if count < 2:
        refuse_single_value(site.topic)
    mean = (counts * means).sum(0) / count
    return count, mean, (counts * (variances + (means - mean) ** 2)).sum(0) / count


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: float,
        eps: float,
        site: Site,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.count = count
        ctx.eps = eps
        ctx.site = site
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_twice_differentiable(ctx, dy, x, weight), None, None, None, None, None
        inverse_deviation = (variance + ctx.eps).rsqrt()
        # The gradients with the statistics held constant, by torch's fused kernel. Their own part follows.
        dx, dweight, dbias = torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, mean, variance, mean, inverse_deviation, False, ctx.eps, [True] * 3
        )
        if ctx.needs_input_grad[0]:
            own = torch.stack([dweight, dbias])
            sums = summed(
                ctx.site.group, f"the gradient of {ctx.site.topic}", own.zero_() if ctx.site.is_dummy else own
            )
            if not ctx.site.is_dummy:
                slope, offset = -sums * weight * inverse_deviation / ctx.count
                slope *= inverse_deviation
                dx.addcmul_(x, _by_channel(slope, x)).add_(_by_channel(offset - slope * mean, x))
        return dx, dweight, dbias, None, None, None, None, None


def _twice_differentiable(ctx: Any, dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same gradients from plain operations, for a loss that holds a gradient, such as a penalty on one."""
    dims = [0, *range(2, x.dim())]
    part = 0 if ctx.site.is_dummy else 1

    def global_mean(values: Tensor) -> Tensor:
        total = DifferentiableSum.apply(values.sum(dims) * part, ctx.site.group, f"a mean in {ctx.site.topic}")  # type: ignore[no-untyped-call]
        return _by_channel(total / ctx.count, x)

    centred = x.to(weight.dtype) - global_mean(x.to(weight.dtype))
    inverse_deviation = (global_mean(centred**2) + ctx.eps).rsqrt()
    normal = centred * inverse_deviation
    dy = dy.to(weight.dtype)
    dx = (
        _by_channel(weight, x) * inverse_deviation * (dy - part * (global_mean(dy) + normal * global_mean(dy * normal)))
    )
    return dx.to(x.dtype), (dy * normal).sum(dims), dy.sum(dims)


# Under torch.compile it is plain operators around one opaque sum over the ranks, so the graph doesn't break.

_traced_site: list[Site] = []
"""The latest. A graph outlives a step, and can hold no group."""


_eager_forwards: ContextVar[dict[Any, Callable[..., Any]]] = ContextVar("eager_forwards")


def _eager_or_traced(layer: BatchNorm, *args: Any, **kwargs: Any) -> Any:
    """A method, since Dynamo would compile anew for each step's closure."""
    if not torch.compiler.is_dynamo_compiling():
        return _eager_forwards.get()[layer](*args, **kwargs)
    kind: Any = BatchNorm if isinstance(layer, nn.SyncBatchNorm) else type(layer)
    with InPlaceOfBatchNorm(_traced_batch_norm):
        return kind.forward(layer, *args, **kwargs)


def _traced_batch_norm(x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **settings: Any) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    dims = [0, *range(2, x.dim())]
    sums = _sum_over_ranks(torch.cat([wide.sum(dims), wide.new_ones(1) * (x.numel() // x.shape[1])]), True)
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = wide - _by_channel(mean, x)
    variance = _sum_over_ranks(centred.square().sum(dims), False) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean), settings["momentum"])
        running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var), settings["momentum"])
    normal = centred * _by_channel((variance + settings["eps"]).rsqrt(), x)
    if settings["weight"] is not None:
        normal = normal * _by_channel(settings["weight"], x)
    return (normal if settings["bias"] is None else normal + _by_channel(settings["bias"], x)).to(x.dtype)


@torch.library.custom_op("oddfleet::sum_over_ranks", mutates_args=())
def _sum_over_ranks(own: Tensor, ends_with_count: bool) -> Tensor:
    (site,) = _traced_site
    total = summed(site.group, site.topic, torch.zeros_like(own) if site.is_dummy else own.clone())
    if ends_with_count and total[-1] < 2:
        refuse_single_value(site.topic)
    return total.clone()


@torch.library.custom_op("oddfleet::sum_over_ranks_backward", mutates_args=())
def _gradient_of_the_sum(gradient: Tensor) -> Tensor:
    (site,) = _traced_site
    return summed(site.group, f"the gradient of {site.topic}", gradient.clone()) * (not site.is_dummy)


_sum_over_ranks.register_fake(lambda own, _: torch.empty_like(own))
_sum_over_ranks.register_autograd(lambda _, gradient: (_gradient_of_the_sum(gradient), None))
_gradient_of_the_sum.register_fake(torch.empty_like)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))

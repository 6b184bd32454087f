"""The option `activations`, which trades time for memory in any layout.

With `recompute`, a unit keeps only its inputs, and runs again in backward. With `offload`, those wait on the CPU,
but for weights, which stay on the device anyway.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oddfleet.accelerator import CPU, copies_in_background
from oddfleet.config.options import Activations
from oddfleet.data.modes import with_forwards
from oddfleet.state.buffers import BufferSlot, Snapshot, buffer_slots

# Units: the parts of a model that are gathered or recomputed as one.

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def repeated_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost modules with parameters that stand in a list beside another of their class, by name."""
    children = {f"{prefix}{name}": child for name, child in model.named_children() if _has_parameters(child)}
    kinds = Counter(type(child) for child in children.values())
    blocks = {}
    for name, child in children.items():
        inner = repeated_blocks(child, f"{name}.")
        is_a_mere_list = type(child) in _LISTS and (bool(inner) or not isinstance(child, nn.Sequential))
        if _is_list(model) and kinds[type(child)] > 1 and not is_a_mere_list:
            blocks[name] = child
        else:
            blocks |= inner
    return blocks


def _is_list(module: nn.Module) -> bool:
    """One with a forward of its own, such as a list of experts, may run its members or not."""
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in _LISTS)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


T = TypeVar("T")

_resident: ContextVar[frozenset[int]] = ContextVar("resident", default=frozenset())


@contextlib.contextmanager
def resident(weights: Iterable[Tensor]) -> Iterator[None]:
    """For layouts that pass weights to their units as inputs. Neither these nor their views are offloaded."""
    token = _resident.set(frozenset(weight.untyped_storage().data_ptr() for weight in weights))
    try:
        yield
    finally:
        _resident.reset(token)


def run_unit(activations: Activations, buffers: Collection[BufferSlot], unit: Callable[..., T], *inputs: Any) -> T:
    """`unit(*inputs)`. A second run draws the same numbers, and neither sees nor repeats changes to `buffers`."""
    if activations == "keep" or not torch.is_grad_enabled():
        return unit(*inputs)
    before = Snapshot(buffers)
    with contextlib.ExitStack() as stack:
        if activations == "offload":
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host))
        contexts = (contextlib.nullcontext(), _Rewound(before, buffers))
        result: T = checkpoint(unit, *inputs, use_reentrant=False, context_fn=lambda: contexts)
    return result


def for_blocks(activations: Activations, model: nn.Module) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """For layouts that call the model itself: makes contexts in which its repeated blocks, or else it, are units."""
    if activations == "keep":
        return contextlib.nullcontext
    blocks = {block: buffer_slots(block) for block in repeated_blocks(model).values() or [model]}
    return lambda: with_forwards(
        {block: functools.partial(_forward, activations, slots, block.forward) for block, slots in blocks.items()}
    )


def _forward(
    activations: Activations, slots: list[BufferSlot], forward: Callable[..., T], *args: Any, **kwargs: Any
) -> T:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def unit(*inputs: Any) -> T:
        return forward(*inputs[: len(args)], **dict(zip(names, inputs[len(args) :], strict=True)))

    # A second run would add to a cache of keys and values again, and training reads none.
    given = [None if type(x).__module__ == "transformers.cache_utils" else x for x in (*args, *kwargs.values())]
    names = list(kwargs)
    args = (None,) * len(args)
    return run_unit(activations, slots, unit, *given)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    stays = tensor.device == CPU or tensor.is_sparse or isinstance(tensor, nn.Parameter)
    if stays or tensor.untyped_storage().data_ptr() in _resident.get():
        return tensor.detach(), tensor.device
    return tensor.detach().to(CPU, non_blocking=copies_in_background(tensor.device)), tensor.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = packed
    return tensor.to(device, non_blocking=copies_in_background(device))


class _Rewound(contextlib.AbstractContextManager[None]):
    """Not a generator, since a loss that takes gradients itself runs a unit again more than once."""

    def __init__(self, before: Snapshot, buffers: Collection[BufferSlot]) -> None:
        self._before = before
        self._buffers = buffers

    def __enter__(self) -> None:
        self._after = Snapshot(self._buffers)
        self._before.restore()

    def __exit__(self, *_: object) -> None:
        self._after.restore()

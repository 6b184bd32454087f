"""Back-propagating one part of a batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node


def backward(mean: Tensor, weight: float) -> None:
    """Add `weight` times the gradient of `mean`.

    A part with no weight still runs, since other ranks may wait for it, or depend on its rows through BatchNorm.
    Its mean is often 0 / 0, and that must not reach them.
    """
    if not mean.requires_grad:
        return
    if weight == 0:
        for node in graph_nodes(mean):
            node.register_hook(_finite)
    propagate([mean], [torch.full_like(mean, 1) * weight])


def propagate(tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """On this thread, on a GPU too: hooks talk to other ranks, and what is recomputed reads this thread's context."""
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.backward(tensors, gradients)


def graph_nodes(tensor: Tensor) -> Iterator[Node]:
    waiting = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                waiting.append(parent)


def _finite(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(g if g is None or g.is_sparse else g.nan_to_num(0, torch.inf, -torch.inf) for g in gradients)

"""Capturing while the GPU works, and not before it can start.

Most steps have the graph of the step before. Once several in a row have had, the next runs that graph at once, and the
loss is captured when the passes are queued. If that gives another graph, the step is repeated before its commit point.

A stale graph must do no harm until then. So it is never assumed if it runs code of the user's or changes a buffer, nor
on numbers outside the range that it has seen: a GPU doesn't survive an index out of bounds, or a kernel's assertion.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from oddfleet.config.errors import Replan, StaleGraph
from oddfleet.data.batch import Batch
from oddfleet.data.trees import leaves
from oddfleet.graph.ir import Graph, is_value

_STEADY_STEPS = 3
_BACKOFF = 4  # After each wrong guess it waits so many times as long.

_Bounds = dict[str, tuple[float, float]]
"""The least and the greatest number of each tensor, by its path in the batch."""


@dataclass
class _History:
    """Of the microbatches of one size."""

    graph: Graph
    steps: int = 0
    """In a row, that have had this graph."""
    bounds: _Bounds = field(default_factory=dict)
    """Of the batches that it has run on."""


class _Assumption(NamedTuple):
    graph: Graph
    constants: Sequence[Tensor]
    """As the passes find them. The loss may later write to an array that shares a constant's memory."""
    capture: Callable[[], Graph]


class Speculation:
    def __init__(self) -> None:
        self._is_on = False
        self._situation: object = None
        self._histories: dict[int, _History] = {}
        self._bounds: _Bounds = {}
        self._assumptions: list[_Assumption] = []
        self._steady_steps = _STEADY_STEPS

    @property
    def has_assumed(self) -> bool:
        """For the present batch."""
        return bool(self._assumptions)

    def begin(self, batch: Batch, samples: range, situation: object) -> None:
        """`situation` is all that is known to shape the graph, beside the batch. With None, none is assumed."""
        self._is_on = False
        if situation is None:
            return
        own = dict(leaves(batch.take(samples, torch.device("cpu"), copy=False), "batch"))
        tensors = {path: leaf for path, leaf in own.items() if isinstance(leaf, Tensor)}
        others = {path: leaf for path, leaf in own.items() if path not in tensors}
        if not (all(map(_has_bounds, tensors.values())) and all(map(_is_plain, others.values()))):
            return
        situation = situation, others, [(path, tensor.shape, tensor.dtype) for path, tensor in tensors.items()]
        if situation != self._situation:
            self._histories = {}
        self._is_on = True
        self._situation = situation
        self._bounds = {path: (tensor.min().item(), tensor.max().item()) for path, tensor in tensors.items()}

    def graph(self, samples: int, capture: Callable[[], Graph]) -> Graph:
        """For a microbatch of so many. It calls `capture` now, or leaves that to the end of `verifying`."""
        if not self._is_on:
            return capture()
        history = self._histories.get(samples)
        if history and history.steps >= self._steady_steps and self._is_within(history.bounds):
            constants = [
                tensor.detach().clone() if tensor.is_cpu else tensor for tensor in history.graph.tensors.values()
            ]
            self._assumptions.append(_Assumption(history.graph, constants, capture))
            return history.graph
        graph = capture()
        if not (history and _is_same(graph, history.graph, list(history.graph.tensors.values()))):
            history = self._histories[samples] = _History(graph)
        history.steps += 1
        for path, (least, most) in self._bounds.items():
            seen_least, seen_most = history.bounds.get(path, (least, most))
            history.bounds[path] = min(least, seen_least), max(most, seen_most)
        return graph

    @contextlib.contextmanager
    def verifying(self) -> Iterator[None]:
        """Around a batch's passes. At its end it makes the captures that were put off."""
        try:
            try:
                yield
            except Replan:
                # A loss may have state, such as a generator, so it must run as often as on ranks that assumed nothing.
                with contextlib.suppress(Exception):
                    self._verify()
                raise
            self._verify()
        finally:
            self._assumptions = []

    def back_off(self) -> None:
        """Some rank has guessed wrong."""
        self._histories = {}
        self._steady_steps *= _BACKOFF

    def _verify(self) -> None:
        hold = [_is_same(each.capture(), each.graph, each.constants) for each in self._assumptions]
        if not all(hold):
            raise Replan(StaleGraph())

    def _is_within(self, seen: _Bounds) -> bool:
        return all(seen[path][0] <= least and most <= seen[path][1] for path, (least, most) in self._bounds.items())


def _has_bounds(tensor: Tensor) -> bool:
    has_kernel = tensor.dtype in (torch.bool, torch.uint8) or (tensor.dtype.is_signed and not tensor.is_complex())
    return has_kernel and tensor.layout == torch.strided and tensor.numel() > 0


def _is_plain(leaf: object) -> bool:
    return isinstance(leaf, bool | int | float | str | None)


def _is_harmless(graph: Graph) -> bool:
    return (
        not (graph.of_these_samples or graph.couples_samples or graph.shares_statistics)
        and all(getattr(node.op, "namespace", None) == "aten" for node in graph.nodes)
        and not any(value.storage.mutated for value in graph.tensors)
    )


def _is_same(fresh: Graph, old: Graph, constants: Sequence[Tensor]) -> bool:
    """Beside their keys, in their constants and the plain numbers among their results."""
    return (
        fresh.key == old.key
        and _is_harmless(fresh)
        and _outline(fresh) == _outline(old)
        and all(map(_are_equal, fresh.tensors.values(), constants))
    )


def _outline(graph: Graph) -> list[object]:
    return [(path, leaf.index if is_value(leaf) else repr(leaf)) for path, leaf in leaves(graph.result, "", is_value)]


def _are_equal(fresh: Tensor, old: Tensor) -> bool:
    """Reading a GPU's would make the host wait."""
    return fresh is old or (fresh.is_cpu and old.is_cpu and fresh.layout == torch.strided and torch.equal(fresh, old))

"""Capturing while the GPU works, and not before it can start.

Most steps have the graph of the step before. Once several in a row have had, the next runs that graph at once, and the
loss is captured when the passes are queued. If that gives another graph, the step is repeated before its commit point.

A stale graph must do no harm until then. So it is never assumed if it runs code of the user's or changes a buffer, nor
on integers outside the range that it has seen: a GPU doesn't survive an index that is out of bounds.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from oddfleet.config.errors import Replan, StaleGraph
from oddfleet.data.batch import Batch
from oddfleet.data.trees import leaves
from oddfleet.graph.ir import Graph, is_value

_STEADY_STEPS = 3
_BACKOFF = 4  # After each wrong guess it waits so many times as long.


@dataclass
class _History:
    """Of the microbatches of one size."""

    graph: Graph
    steps: int = 0
    """In a row, that have had this graph."""
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Of the integers that it has run on, by their path in the batch."""


class Speculation:
    def __init__(self) -> None:
        self._is_on = False
        self._situation: object = None
        self._histories: dict[int, _History] = {}
        self._bounds: dict[str, tuple[int, int]] = {}
        self._unverified: list[tuple[_History, Callable[[], Graph]]] = []
        self._steady_steps = _STEADY_STEPS

    @property
    def has_assumed(self) -> bool:
        """Whether `verify` has anything to do."""
        return bool(self._unverified)

    def begin(self, batch: Batch, samples: range, situation: object) -> None:
        """`situation` is all that is known to shape this batch's graph, beside its form. With None, none is assumed."""
        self._unverified = []
        self._is_on = situation is not None
        if not self._is_on:
            return
        own = leaves(batch.take(samples, torch.device("cpu"), copy=False), "batch")
        tensors = {path: leaf for path, leaf in own if isinstance(leaf, Tensor)}
        situation = situation, [(path, tensor.shape, tensor.dtype) for path, tensor in tensors.items()]
        if situation != self._situation:
            self._histories = {}
        self._situation = situation
        self._bounds = {path: _bounds(tensor) for path, tensor in tensors.items() if _may_index(tensor)}

    def graph(self, samples: int, capture: Callable[[], Graph]) -> Graph:
        """For a microbatch of so many. It calls `capture` now, or leaves that to `verify`."""
        if not self._is_on:
            return capture()
        history = self._histories.get(samples)
        if history and history.steps >= self._steady_steps and self._is_within(history):
            self._unverified.append((history, capture))
            return history.graph
        graph = capture()
        if not (history and _are_same(graph, history.graph)):
            history = self._histories[samples] = _History(graph)
        history.steps += 1
        for path, (least, most) in self._bounds.items():
            seen_least, seen_most = history.bounds.get(path, (least, most))
            history.bounds[path] = min(least, seen_least), max(most, seen_most)
        return graph

    def verify(self) -> None:
        unverified = self._unverified
        self._unverified = []
        if not all(_are_same(capture(), history.graph) for history, capture in unverified):
            raise Replan(StaleGraph())

    def back_off(self) -> None:
        """Some rank has guessed wrong."""
        self._histories = {}
        self._steady_steps *= _BACKOFF

    def _is_within(self, history: _History) -> bool:
        seen = history.bounds
        return all(seen[path][0] <= least and most <= seen[path][1] for path, (least, most) in self._bounds.items())


def _may_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8) and tensor.numel() > 0


def _bounds(tensor: Tensor) -> tuple[int, int]:
    return int(tensor.min()), int(tensor.max())


def _is_harmless(graph: Graph) -> bool:
    return (
        not (graph.of_these_samples or graph.couples_samples or graph.shares_statistics)
        and all(getattr(node.op, "namespace", None) == "aten" for node in graph.nodes)
        and not any(value.storage.mutated for value in graph.tensors)
    )


def _are_same(fresh: Graph, old: Graph) -> bool:
    """Beside their keys, in their constants and the plain numbers among their results."""
    return (
        fresh.key == old.key
        and _is_harmless(fresh)
        and _outline(fresh) == _outline(old)
        and all(map(_are_equal, fresh.tensors.values(), old.tensors.values()))
    )


def _outline(graph: Graph) -> list[object]:
    return [(path, leaf.index if is_value(leaf) else repr(leaf)) for path, leaf in leaves(graph.result, "", is_value)]


def _are_equal(fresh: Tensor, old: Tensor) -> bool:
    """Reading a GPU's would make the host wait."""
    return fresh is old or (fresh.is_cpu and old.is_cpu and not fresh.is_sparse and torch.equal(fresh, old))

"""A chunk: some consecutive levels of a graph, ready to run forward on a microbatch."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet.capture.graph import Node, Value, needed
from oddfleet.capture.replay import Replay, Tensors
from oddfleet.layouts.activations import resident, run_unit
from oddfleet.layouts.pipeline.deferred import Tasks, deferrable, deferring
from oddfleet.layouts.pipeline.levels import Levels
from oddfleet.pieces.buffers import Slot
from oddfleet.spec.options import Activations


class Recomputing(NamedTuple):
    """What is recomputed beside the regions that the model checkpoints itself."""

    activations: Activations
    blocks: Collection[str]
    buffers: Mapping[str, Slot]

    def unit_of(self, node: Node) -> Hashable:
        """None for a node that is not."""
        if node.region is not None or self.activations == "keep":
            return node.region
        path = node.module
        while path and path not in self.blocks:
            path = path.rpartition(".")[0]
        return path if path or not self.blocks else None


class _Unit(NamedTuple):
    replay: Replay
    recomputed: bool
    inputs: list[int]
    changed: list[int]
    """Buffers, which a checkpoint would refuse as inputs."""
    outputs: list[int]
    buffers: list[Slot]


class Chunk:
    def __init__(self, levels: Levels, some: slice, last: bool, recomputing: Recomputing, device: torch.device) -> None:
        flow, graph = levels.flow, levels.flow.graph
        self.inputs = levels.crossing[some.start - 1] if some.start else []
        self.outputs = graph.results if last else levels.crossing[some.stop - 1]
        self.differentiated = flow.differentiated
        bound = {node for nodes in levels.nodes[some] for node in nodes}
        read = [*self.outputs, *(value for node in bound for value in node.inputs)]
        free = needed(
            [node for node in graph.nodes if node not in flow.parameters], [v for v in read if not flow.is_sent(v)]
        )
        chosen = bound.union(free)
        self.nodes = [node for node in graph.nodes if node in chosen]
        sources = {value for value in (*read, *(value for node in free for value in node.inputs)) if value.source}
        self.sources = sorted(sources - set(self.inputs), key=lambda value: value.index)
        self.parameters = {v.source.name: v.index for v in self.sources if v.source and v.source.kind == "parameter"}
        self._recomputing, self._device = recomputing, device

    def forward(self, tensors: Tensors, tasks: Tasks) -> list[Tensor]:
        """From the inputs and sources. Backward will leave the weights' gradients in `tasks`."""
        instead = {node: deferring(node, tasks) for node in self._deferred} if torch.is_grad_enabled() else {}
        weights = [tensors[index] for index in self.parameters.values()]
        for unit in self._units:
            if unit.recomputed:
                activations: Activations = "offload" if self._recomputing.activations == "offload" else "recompute"
                run = functools.partial(_run, unit, instead, {index: tensors[index] for index in unit.changed})
                with resident(weights):
                    results = run_unit(activations, unit.buffers, run, *(tensors[index] for index in unit.inputs))
                tensors |= zip(unit.outputs, results, strict=True)
            else:
                unit.replay(tensors, instead)
        return [tensors[value.index] for value in self.outputs]

    @functools.cached_property
    def _deferred(self) -> list[Node]:
        return [node for node in self.nodes if deferrable(node)]

    @functools.cached_property
    def _units(self) -> list[_Unit]:
        units, later = [], set(self.outputs)
        for key, run in reversed([(k, [*run]) for k, run in itertools.groupby(self.nodes, self._recomputing.unit_of)]):
            units.append(self._unit(run, later, key is not None))
            later = later | {value for node in run for value in node.inputs}
        return units[::-1]

    def _unit(self, nodes: Sequence[Node], later: set[Value], recomputed: bool) -> _Unit:
        made = {value for node in nodes for value in node.outputs}
        inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
        written = {value.storage for node in nodes for value in node.mutated} & {value.storage for value in inputs}
        names = [
            storage.source.name if storage.source and storage.source.kind == "buffer" else None for storage in written
        ]
        return _Unit(
            Replay(nodes, later, self._device),
            recomputed and None not in names,  # One that changes its input can't run twice.
            [value.index for value in inputs if value.storage not in written],
            [value.index for value in inputs if value.storage in written],
            sorted(value.index for value in made & later),
            [self._recomputing.buffers[name] for name in names if name],
        )


def _run(unit: _Unit, instead: Mapping[Node, Callable[..., Any]], changed: Tensors, *inputs: Tensor) -> list[Tensor]:
    tensors = changed | dict(zip(unit.inputs, inputs, strict=True))
    unit.replay(tensors, instead)
    return [tensors[index] for index in unit.outputs]

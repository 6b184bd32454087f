"""A program: one graph, cut into the chunks of a plan."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import torch

from oddfleet import torch_compat
from oddfleet.capture.graph import Graph, Value
from oddfleet.layouts.pipeline.chunk import Chunk, Recomputing
from oddfleet.layouts.pipeline.flow import Flow
from oddfleet.layouts.pipeline.levels import Levels
from oddfleet.spec.errors import Error
from oddfleet.spec.stages import Stages

aten = torch.ops.aten

_OF_THE_DEVICE = (aten.to, torch_compat.to_copy(), aten.type_as, aten.contiguous, aten.clone)


class Captured(NamedTuple):
    """A microbatch with its graph."""

    rows: range
    graph: Graph
    """For its constants and plain results. The program may have been made from an earlier one with the same key."""
    program: "Program"


class Program:
    def __init__(
        self,
        graph: Graph,
        of_parameter: Mapping[str, int],
        stages: Stages,
        recomputing: Recomputing,
        device: torch.device,
        widens: bool,
    ) -> None:
        """It `widens` what it sends to 32 bits where devices of different types may autocast differently."""
        levels, self._widens = Levels(Flow(graph), of_parameter), widens
        if not all(levels.can_cut_after(cut - 1) for cut in stages.cuts):
            raise Error(
                "The model writes into a tensor after a cut, while another view of it is in use. Name other cuts, "
                "or use the layout sharded."
            )
        slices = stages.levels(levels.count)
        self.chunks = [Chunk(levels, s, n == len(slices) - 1, recomputing, device) for n, s in enumerate(slices)]
        self.changed_buffers = [
            value.source.name
            for value in graph.sources
            if value.storage.mutated and value.source and value.source.kind == "buffer"
        ]
        origins = _origins(levels.flow)
        cuts = [
            [(origins.get(v), v.shape, self.wire_dtype(v), v in chunk.differentiated) for v in chunk.inputs]
            for chunk in self.chunks
        ]
        self.signature = zlib.crc32(repr([cuts, [sorted(chunk.parameters) for chunk in self.chunks]]).encode())
        """Equal on ranks that agree on what crosses each cut."""

    def wire_dtype(self, value: Value) -> torch.dtype:
        widens = self._widens and value.dtype.is_floating_point
        return torch.promote_types(value.dtype, torch.float32) if widens else value.dtype


def _origins(flow: Flow) -> dict[Value, int]:
    """A checksum of how each value is computed, without the copies that only some devices need."""
    origins: dict[Value, int] = {}
    for node in flow.bound:
        inputs = [origins.get(value, 0) for value in node.inputs if flow.is_sent(value)]
        packet = getattr(node.op, "overloadpacket", None)
        for place, value in enumerate(node.outputs):
            recipe = (packet and packet.__name__, place, inputs, flow.parameters[node])
            origins[value] = inputs[0] if inputs and packet in _OF_THE_DEVICE else zlib.crc32(repr(recipe).encode())
    return origins

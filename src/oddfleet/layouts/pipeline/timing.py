"""How long each level of a graph takes on this device.

Levels that do the same are timed once, on made-up weights and inputs, so the model needs neither room nor values.
"""

import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from oddfleet.capture.graph import Value
from oddfleet.capture.work import counted_work
from oddfleet.layouts.pipeline.chunk import Chunk, Recomputing
from oddfleet.layouts.pipeline.deferred import Tasks, deferrable
from oddfleet.layouts.pipeline.levels import Levels
from oddfleet.rows.backward import propagate
from oddfleet.rows.batch import Batch
from oddfleet.timer import both_clocks

_ROUNDS = (3, 6)
_ENOUGH_SECONDS = 1  # Many slices of a scheduler, so that a shared core shows as a slow one.


class Sample(NamedTuple):
    """The levels of some rows' graph."""

    levels: Levels
    batch: Batch
    rows: range


def counted(levels: Levels, recomputing: Recomputing) -> numpy.ndarray:
    """The work of F, B and W in each level, from shapes alone."""
    work = numpy.ones((levels.count, 3))
    for level, nodes in enumerate(levels.nodes):
        for node in nodes:
            backward = not levels.flow.differentiated.isdisjoint([*node.outputs, *node.mutated])
            deferred = backward and deferrable(node) is not None
            factors = sum(value.requires_grad for value in node.inputs[:2]) - deferred
            again = backward and recomputing.unit_of(node) is not None
            work[level] += counted_work(node) * numpy.array([1, backward * factors + again, deferred])
    return work


def timed(samples: Sequence[Sample], recomputing: Recomputing, device: torch.device) -> list[numpy.ndarray]:
    """The seconds of F, B and W in each level of each sample. They take turns, so that noise slows them alike."""
    keys = [[tuple(node.key for node in nodes) for nodes in sample.levels.nodes] for sample in samples]
    chunks: dict[Hashable, tuple[Chunk, Sample]] = {}
    for sample, own in zip(samples, keys, strict=True):
        for level, key in enumerate(own):
            if key not in chunks:
                chunks[key] = Chunk(sample.levels, slice(level, level + 1), False, recomputing, device), sample
    rounds: list[numpy.ndarray] = []  # Each is [chunk, pass, clock].
    start = time.perf_counter()
    while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[1] and time.perf_counter() - start < _ENOUGH_SECONDS):
        rounds.append(numpy.array([_time(chunk, sample, device) for chunk, sample in chunks.values()]))
    # The fastest rounds give the proportions, and all but the first the pace.
    least = numpy.min(rounds, axis=0)[..., 1] + 1e-7
    seconds = dict(zip(chunks, least * numpy.mean(rounds[1:], axis=0)[..., 0].sum() / least.sum(), strict=True))
    return [numpy.array([seconds[key] for key in own]) for own in keys]


def _time(chunk: Chunk, sample: Sample, device: torch.device) -> list[tuple[float, float]]:
    parameters = [value for value in chunk.sources if value.index in chunk.parameters.values()]
    tensors = sample.levels.flow.graph.bind(sample.batch, sample.rows, device, chunk.sources)
    tensors = {index: tensor.clone() for index, tensor in tensors.items()}  # BatchNorm would change its buffers.
    tensors |= {value.index: _made_up(value, device) for value in parameters}
    tensors |= {value.index: _made_up(value, device).clone() for value in chunk.inputs}
    for value in parameters:
        if value.requires_grad:
            tensors[value.index].grad = torch.zeros_like(tensors[value.index])
    tasks: Tasks = []
    outputs: list[Tensor] = []

    def backward() -> None:
        if learning := [tensor for tensor in outputs if tensor.requires_grad]:
            propagate(learning, [tensor.detach() for tensor in learning])

    def weights() -> None:
        with torch.no_grad():
            for task in tasks:
                task()

    return [
        both_clocks(run, device) for run in (lambda: outputs.extend(chunk.forward(tensors, tasks)), backward, weights)
    ]


def _made_up(value: Value, device: torch.device) -> Tensor:
    if not (value.dtype.is_floating_point or value.dtype.is_complex):
        return torch.zeros(value.shape, dtype=value.dtype, device=device)
    # Positive and small, so that few operators object, and none meets a denormal number.
    pattern = torch.linspace(0.01, 0.1, value.shape[-1] if value.shape else 1, device=device).to(value.dtype)
    return (
        (pattern.expand(value.shape) if value.shape else pattern[0])
        .clone()
        .contiguous()
        .requires_grad_(value.requires_grad)
    )

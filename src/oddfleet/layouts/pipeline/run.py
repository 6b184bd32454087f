"""Running one rank's order of passes. All receives are posted at the start, and no send blocks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from oddfleet.capture.graph import is_value
from oddfleet.comm.channel import Channel, Channels, Kinds
from oddfleet.comm.group import Group
from oddfleet.layouts.driver import Driver
from oddfleet.layouts.pipeline.deferred import Tasks
from oddfleet.layouts.pipeline.loans import Loans
from oddfleet.layouts.pipeline.program import Captured
from oddfleet.rows.backward import propagate
from oddfleet.rows.loss import checked
from oddfleet.rows.tree import map_leaves
from oddfleet.spec.schedule.orders import Action


def channels_between(ranks: Sequence[int]) -> list[Channel]:
    """Of chunks on these ranks."""
    cuts = [(chunk, a, b) for chunk, (a, b) in enumerate(itertools.pairwise(ranks), start=1) if a != b]
    return [channel for chunk, a, b in cuts for channel in (Channel(f"F{chunk}", a, b), Channel(f"B{chunk - 1}", b, a))]


@dataclass
class _Flight:
    """One microbatch in one chunk, from F to W."""

    inputs: list[Tensor]
    """Those that get a gradient, and likewise the outputs."""
    outputs: list[Tensor]
    tasks: Tasks
    parameters: list[Tensor]
    weight: float = 0
    gradients: Sequence[Tensor | None] = field(default_factory=list)


class Run:
    def __init__(
        self,
        group: Group,
        channels: Channels,
        loans: Loans,
        driver: Driver,
        microbatches: Sequence[Captured],
        ranks: Sequence[int],
    ) -> None:
        self._group, self._channels, self._loans, self._driver = group, channels, loans, driver
        self._microbatches, self._ranks = microbatches, ranks
        self._coming: dict[Action, Callable[[], Sequence[Tensor | None]]] = {}
        self._flights: dict[tuple[int, int], _Flight] = {}

    def __call__(self, order: Sequence[Action], joined: bool = False, factor: float = 1) -> None:
        """If B and W are `joined`, the gradient leaves after W. `factor` is that of each microbatch's sum of losses."""
        for action in order:
            self._post(action)
        for action in order:
            kind, chunk, microbatch = action
            arrived = self._coming.pop(action)() if action in self._coming else []
            with self._group.span(kind, chunk=chunk, microbatch=microbatch):
                if kind == "F":
                    with self._driver.forward_time:
                        self._forward(chunk, microbatch, arrived)
                elif kind == "B":
                    self._backward(self._flights[chunk, microbatch], arrived, factor)
                else:
                    self._weights(self._flights[chunk, microbatch].tasks)
            if kind == ("W" if joined else "B") and chunk:
                self._send(Action("B", chunk - 1, microbatch), self._flights[chunk, microbatch].gradients)
                self._flights[chunk, microbatch].gradients = []
        self._loans.settle()
        self._channels.finish()

    def _forward(self, number: int, microbatch: int, arrived: Sequence[Tensor | None]) -> None:
        rows, graph, program = self._microbatches[microbatch]
        chunk, learns = program.chunks[number], torch.is_grad_enabled()
        tensors = graph.bind(self._driver.batch, rows, self._group.device, chunk.sources)
        tensors |= {index: self._loans.tensor(name) for name, index in chunk.parameters.items()}
        flight = _Flight([], [], [], [tensors[index] for index in chunk.parameters.values()])
        for value, tensor in zip(chunk.inputs, arrived, strict=True):
            assert tensor is not None
            tensor = tensor.detach()
            if learns and value in chunk.differentiated:
                flight.inputs.append(tensor.requires_grad_())
            tensors[value.index] = tensor.to(value.dtype, copy=value.storage.mutated)
        outputs = chunk.forward(tensors, flight.tasks)

        if number + 1 < len(program.chunks):
            flight.outputs = [t for v, t in zip(chunk.outputs, outputs, strict=True) if v in chunk.differentiated]
            self._send(Action("F", number + 1, microbatch), outputs)
        else:
            results = dict(zip(graph.results, outputs, strict=True))
            outcome = checked(
                map_leaves(lambda _, x: results[x] if is_value(x) else x, graph.result, "", is_value), len(rows)
            )
            flight.outputs, flight.weight = [outcome.mean], outcome.weight
            self._driver.record(len(rows), outcome)
        if learns:
            self._flights[number, microbatch] = flight

    def _backward(self, flight: _Flight, arrived: Sequence[Tensor | None], factor: float) -> None:
        # A microbatch with no weight gets none, as its mean is often 0 / 0.
        gradients = [torch.full_like(flight.outputs[0], 1) * (flight.weight * factor)] if flight.weight else arrived
        fresh = [parameter for parameter in flight.parameters if parameter.grad is None]
        given = zip(flight.outputs, gradients, strict=False)
        if pairs := [(tensor, g.to(tensor.dtype)) for tensor, g in given if g is not None and tensor.requires_grad]:
            propagate(*zip(*pairs, strict=True))
        for parameter in fresh:  # Autograd may have given it memory that W still needs, and the next B would add to it.
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        flight.gradients = [tensor.grad for tensor in flight.inputs]
        flight.inputs, flight.outputs = [], []

    @staticmethod
    @torch.no_grad()
    def _weights(tasks: Tasks) -> None:
        while tasks:
            tasks.pop(0)()

    def _post(self, action: Action) -> None:
        sender = action.chunk + (-1 if action.kind == "F" else 1)
        if action.kind != "W" and 0 <= sender < len(self._ranks) and self._ranks[sender] != self._group.rank:
            channel = Channel(f"{action.kind}{action.chunk}", self._ranks[sender], self._group.rank)
            self._coming[action] = self._channels.receive(channel, self._kinds(action)).wait

    def _send(self, action: Action, tensors: Sequence[Tensor | None]) -> None:
        """What that pass waits for."""
        if (target := self._ranks[action.chunk]) == self._group.rank:
            self._coming[action] = lambda: tensors
        else:
            channel = Channel(f"{action.kind}{action.chunk}", self._group.rank, target)
            self._channels.send(channel, self._kinds(action), tensors)

    def _kinds(self, action: Action) -> Kinds:
        """Of the values that the pass waits for, or of their gradients."""
        program = self._microbatches[action.microbatch].program
        chunk = program.chunks[action.chunk]
        values = chunk.inputs if action.kind == "F" else [v for v in chunk.outputs if v in chunk.differentiated]
        return [(value.shape, program.wire_dtype(value)) for value in values]

"""Running one rank's order of passes. All receives are posted at the start, and no send blocks."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.comm.transfer import Arrival, Channel, Channels, Kinds
from oddfleet.data.loss import checked, propagate
from oddfleet.data.trees import map_leaves
from oddfleet.graph.ir import is_value
from oddfleet.layouts.driver import Driver
from oddfleet.layouts.pipeline.program import Captured, Tasks, accumulate
from oddfleet.layouts.pipeline.schedule import Action
from oddfleet.state.sharded_state import ShardedState

# Parameters that a stage uses but doesn't own, such as an output layer that is tied to the embedding.
#
# The owner sends the weight when a step begins, and gets the gradient back at its end. That is as much traffic as a sum
# of two gradients, but leaves one shard, with one optimizer state. A frozen weight is sent only when it has changed.


class TiedWeights:
    def __init__(self, replica: Group, sharded_state: ShardedState, channels: Channels) -> None:
        self._replica = replica
        self._sharded_state = sharded_state
        self._channels = channels
        self._tied: dict[Channel, list[str]] = {}
        self._stamps: dict[tuple[Channel, str], Any] = {}
        self._copies: dict[str, Tensor] = {}
        self._coming: list[tuple[list[str], Arrival]] = []
        self._returning: list[tuple[list[str], Arrival]] = []

    def find(self, microbatches: Sequence[Captured], ranks: Sequence[int]) -> list[Channel]:
        """Those that these microbatches need. Returns their channels."""
        tied: defaultdict[Channel, set[str]] = defaultdict(set)
        for program in {microbatch.program for microbatch in microbatches}:
            for rank, chunk in zip(ranks, program.chunks, strict=True):
                for name in chunk.parameters:
                    ((owner,),) = self._sharded_state.placement[name].values()
                    if owner != rank:
                        tied[Channel("weights", owner, rank)].add(name)
        self._tied = {channel: sorted(names) for channel, names in tied.items()}
        return [*self._tied, *map(_back, self._tied)]

    def stamps(self) -> dict[str, Any]:
        """What changes with each frozen weight that this rank lends."""
        lent = [name for channel, names in self._tied.items() if channel.source == self._replica.rank for name in names]
        weights = {name: self._sharded_state.parameters[name] for name in lent}
        return {
            n: [w.data_ptr(), torch_compat.version(w), self._replica.failures]
            for n, w in weights.items()
            if not w.requires_grad
        }

    def lend(self, stamps: Mapping[str, Any]) -> None:
        """`stamps` are those of all ranks."""
        self._coming = []
        self._returning = []
        parameters = self._sharded_state.parameters
        known = {(channel, name): stamps.get(name) for channel, names in self._tied.items() for name in names}
        borrowed = {name for channel, name in known if channel.target == self._replica.rank}
        self._copies = {name: copy for name, copy in self._copies.items() if name in borrowed and name in stamps}
        for channel, names in self._tied.items():
            stale = [name for name in names if name not in stamps or self._stamps.get((channel, name)) != stamps[name]]
            if channel.source == self._replica.rank:
                if stale:
                    self._channels.send(channel, self._kinds(stale), [parameters[name] for name in stale])
                if trained := self._trained(names):
                    self._returning.append((trained, self._channels.receive(_back(channel), self._kinds(trained))))
            elif channel.target == self._replica.rank and stale:
                self._coming.append((stale, self._channels.receive(channel, self._kinds(stale))))
        self._stamps = known

    def tensor(self, name: str) -> Tensor:
        """This rank's own, or else its copy, for which it may have to wait."""
        if self._sharded_state.of(name):
            return self._sharded_state.parameters[name]
        while self._coming:
            names, arrival = self._coming.pop()
            for each, copy in zip(names, arrival.wait(), strict=True):
                assert copy is not None
                self._copies[each] = copy.detach().requires_grad_(self._sharded_state.parameters[each].requires_grad)
        return self._copies[name]

    def settle(self) -> None:
        """After this rank's last pass."""
        for channel, names in self._tied.items():
            if channel.target == self._replica.rank and (trained := self._trained(names)):
                self._channels.send(_back(channel), self._kinds(trained), [self._copies.pop(n).grad for n in trained])
        while self._returning:
            names, arrival = self._returning.pop(0)
            for name, gradient in zip(names, arrival.wait(), strict=True):
                if gradient is not None:
                    accumulate(self._sharded_state.parameters[name], gradient)

    def _trained(self, names: Sequence[str]) -> list[str]:
        return [
            name for name in names if self._sharded_state.parameters[name].requires_grad and torch.is_grad_enabled()
        ]

    def _kinds(self, names: Sequence[str]) -> Kinds:
        return [
            (self._sharded_state.parameters[name].shape, self._sharded_state.parameters[name].dtype) for name in names
        ]


def _back(channel: Channel) -> Channel:
    return Channel("their gradients", channel.target, channel.source)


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


class ScheduleRunner:
    def __init__(
        self,
        group: Group,
        channels: Channels,
        tied: TiedWeights,
        driver: Driver,
        microbatches: Sequence[Captured],
        ranks: Sequence[int],
    ) -> None:
        self._group = group
        self._channels = channels
        self._tied = tied
        self._driver = driver
        self._microbatches = microbatches
        self._ranks = ranks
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
        self._tied.settle()
        self._channels.finish()

    def _forward(self, number: int, microbatch: int, arrived: Sequence[Tensor | None]) -> None:
        samples, graph, program = self._microbatches[microbatch]
        chunk = program.chunks[number]
        learns = torch.is_grad_enabled()
        tensors = graph.bind(self._driver.batch, samples, self._group.device, chunk.sources)
        tensors |= {index: self._tied.tensor(name) for name, index in chunk.parameters.items()}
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
                map_leaves(lambda _, x: results[x] if is_value(x) else x, graph.result, "", is_value), len(samples)
            )
            flight.outputs = [outcome.mean]
            flight.weight = outcome.weight
            self._driver.record(len(samples), outcome)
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
        flight.inputs = []
        flight.outputs = []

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
        target = self._ranks[action.chunk]
        if target == self._group.rank:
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

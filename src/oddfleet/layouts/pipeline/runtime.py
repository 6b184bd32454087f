"""Running one rank's order of passes. Receives are posted as early as they can be, and no send blocks."""

import contextlib
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from oddfleet import accelerator, torch_compat
from oddfleet.comm.group import Group
from oddfleet.comm.transfer import Arrival, Channel, Channels, Kinds, Message, Transfer
from oddfleet.data.batch import Batch
from oddfleet.data.loss import Outcome, propagate
from oddfleet.layouts.driver import Driver
from oddfleet.layouts.pipeline.program import Tasks, accumulate
from oddfleet.layouts.pipeline.quantization import Quantizer
from oddfleet.layouts.pipeline.schedule import Action
from oddfleet.state.shard import Shard
from oddfleet.state.sharded_state import ShardedState

Routes = Mapping[tuple[int, int], int]
"""The rank that runs each chunk for each microbatch."""


@dataclass
class Flight:
    """One microbatch in one chunk, from F to W."""

    result: Message | Outcome
    """What goes on to the next chunk, or the last one's loss."""
    inputs: list[Tensor]
    """Those that get a gradient, and likewise the outputs."""
    outputs: list[Tensor]
    input_kinds: Kinds
    """In which their gradients travel."""
    output_kinds: Kinds
    tasks: Tasks = field(default_factory=list)
    """What backward leaves for W."""
    parameters: list[Tensor] = field(default_factory=list)
    """Those whose gradients W adds to."""
    gradients: Sequence[Tensor | None] = field(default_factory=list)


class Staged(Protocol):
    """A microbatch that is ready to run, chunk by chunk, as either kind of stages makes it."""

    @property
    def samples(self) -> range: ...

    @property
    def signature(self) -> int:
        """Equal on ranks whose stages fit together."""

    @property
    def changed_buffers(self) -> Collection[str]: ...

    def parameters(self, chunk: int) -> Collection[str]:
        """Those that the chunk uses."""

    def kinds(self, chunk: int) -> Kinds | None:
        """Of what the chunk receives. None if only the sender knows."""

    def forward(self, chunk: int, batch: Batch, arrived: Message, weight: Callable[[str], Tensor]) -> Flight: ...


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

    def find(self, microbatches: Sequence[Staged], routes: Routes) -> list[Channel]:
        """Those that these microbatches need. Returns their channels."""
        used: defaultdict[int, set[str]] = defaultdict(set)
        for (chunk, microbatch), rank in routes.items():
            used[rank].update(microbatches[microbatch].parameters(chunk))
        tied: defaultdict[Channel, set[str]] = defaultdict(set)
        for rank, names in sorted(used.items()):
            for name in names:
                (owners,) = self._sharded_state.placement[name].values()
                if rank not in owners:
                    tied[Channel("weights", owners[rank % len(owners)], rank)].add(name)
        self._tied = {channel: sorted(tied[channel]) for channel in sorted(tied)}
        return [*self._tied, *map(_back, self._tied)]

    def names(self) -> set[str]:
        return {name for names in self._tied.values() for name in names}

    def outline(self) -> list[Any]:
        return [(channel, names, self._trained(names)) for channel, names in self._tied.items()]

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

    @contextlib.contextmanager
    def in_the_model(self) -> Iterator[Collection[str]]:
        """For stages that call the model itself: its parameters hold the copies. Gives their names."""
        names = {name for channel, some in self._tied.items() if channel.target == self._replica.rank for name in some}
        with contextlib.ExitStack() as undo:
            for name in names:
                parameter = self._sharded_state.parameters[name]
                undo.callback(setattr, parameter, "data", parameter.data)
                undo.callback(setattr, parameter, "grad", None)
                parameter.data = self.tensor(name).data
            yield names
            for name in names:
                self._copies[name].grad = self._sharded_state.parameters[name].grad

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


def channels_between(routes: Routes, *, announced: bool) -> list[Channel]:
    hops = {(chunk, routes[chunk - 1, microbatch], rank) for (chunk, microbatch), rank in routes.items() if chunk}
    cuts = sorted((chunk, a, b) for chunk, a, b in hops if a != b)
    forward = [Channel(f"F{chunk}", a, b) for chunk, a, b in cuts]
    backward = [Channel(f"B{chunk - 1}", b, a) for chunk, a, b in cuts]
    return [*forward, *backward, *(channel.of_sizes for channel in forward if announced)]


class ScheduleRunner:
    def __init__(
        self,
        group: Group,
        channels: Channels,
        tied: TiedWeights,
        driver: Driver,
        microbatches: Sequence[Staged],
        routes: Routes,
        *,
        fills_gaps: bool,
        quantizers: Mapping[tuple[str, int], Quantizer],
    ) -> None:
        """If it `fills_gaps`, a W runs early where the next pass has to wait. The order of sums then follows timing.

        `quantizers` are by the kind of pass that waits for a message, and the rank at its other end.
        """
        self._quantizers = quantizers
        self._fills_gaps = fills_gaps
        self._transfers: dict[Action, Transfer] = {}
        self._backlog = deque[Action]()
        """The Ws whose B has run."""
        self._group = group
        self._channels = channels
        self._tied = tied
        self._driver = driver
        self._microbatches = microbatches
        self._routes = routes
        self._coming: dict[Action, Callable[[], Message]] = {}
        self._flights: dict[tuple[int, int], Flight] = {}

    def __call__(self, order: Sequence[Action], joined: bool = False, factor: float = 1) -> None:
        """If B and W are `joined`, the gradient leaves after W. `factor` is that of each microbatch's sum of losses."""
        for action in order:
            if action.kind == "F" and action.chunk:
                self._post(action, self._microbatches[action.microbatch].kinds(action.chunk))
        synced = {} if joined else self._synced_shards()
        last = list(itertools.takewhile(lambda action: synced and action.kind == "W", reversed(order)))[::-1]
        for action in order[: len(order) - len(last)]:
            kind, chunk, microbatch = action
            if kind == "W" and action not in self._backlog:
                continue
            self._fill_gap(action)
            arrived = self._coming.pop(action)() if action in self._coming else Message([])
            self._channels.advance()
            with self._group.span(kind, chunk=chunk, microbatch=microbatch):
                if kind == "F":
                    with self._driver.forward_time:
                        self._forward(chunk, microbatch, arrived)
                elif kind == "B":
                    self._backward(self._flights[chunk, microbatch], arrived.tensors, factor)
                    self._backlog.append(Action("W", chunk, microbatch))
                else:
                    self._weights(action)
            if kind == ("W" if joined else "B") and chunk:
                flight = self._flights[chunk, microbatch]
                self._send(Action("B", chunk - 1, microbatch), flight.input_kinds, Message(flight.gradients))
                flight.gradients = []
        if last := list(self._backlog):
            with self._group.span("W", chunk=last[0].chunk, microbatch=last[0].microbatch, together=len(last)):
                self._last_weights([self._flights[action.chunk, action.microbatch].tasks for action in last], synced)

    def _fill_gap(self, action: Action) -> None:
        """No plan foresees how fast each rank is at this moment."""
        transfer = self._transfers.pop(action, None)
        while transfer and self._backlog and not transfer.is_completed() and accelerator.is_idle(self._group.device):
            with self._group.span("W", chunk=self._backlog[0].chunk, microbatch=self._backlog[0].microbatch):
                self._weights(self._backlog[0])

    def _synced_shards(self) -> dict[Tensor, Shard]:
        """Those whose gradients a sync waits for, and to which no other stage will add."""
        backprop = self._driver.backprop
        trained = backprop.trained if backprop and backprop.listener else ()
        lent = self._tied.names()
        return {shard.tensor: shard for shard in trained if len(shard.ranks) > 1 and shard.name not in lent}

    @torch.no_grad()
    def _last_weights(self, flights: Sequence[Tasks], synced: Mapping[Tensor, Shard]) -> None:
        """Layer by layer, not by microbatches, so that each gradient can leave while the others are made."""
        tasks = deque(task for layer in itertools.zip_longest(*flights) for task in layer if task)
        for each in flights:
            each.clear()
        left = Counter(parameter for task in tasks for parameter in task.parameters)
        complete: Sequence[Tensor] = [parameter for parameter in synced if parameter not in left]
        while True:
            for parameter in complete:
                if parameter in synced and parameter.grad is not None:
                    self._driver.report_complete(synced[parameter])
            if not tasks:
                return
            task = tasks.popleft()
            task()
            left.subtract(task.parameters)
            complete = [parameter for parameter in task.parameters if not left[parameter]]

    def _forward(self, chunk: int, number: int, arrived: Message) -> None:
        microbatch = self._microbatches[number]
        flight = microbatch.forward(chunk, self._driver.batch, arrived, self._tied.tensor)
        if isinstance(flight.result, Outcome):
            self._driver.record(len(microbatch.samples), flight.result)
            if len(self._driver.starts) < len(self._driver.outputs):
                self._driver.starts.append(microbatch.samples.start)
        else:
            self._send(Action("F", chunk + 1, number), microbatch.kinds(chunk + 1), flight.result)
            flight.result = Message([])
            if torch.is_grad_enabled():
                self._post(Action("B", chunk, number), flight.output_kinds)
        if torch.is_grad_enabled():
            self._flights[chunk, number] = flight

    def _backward(self, flight: Flight, arrived: Sequence[Tensor | None], factor: float) -> None:
        gradients = arrived
        # A microbatch with no weight gets none, as its mean is often 0 / 0.
        if isinstance(flight.result, Outcome) and flight.result.weight:
            gradients = [torch.full_like(flight.outputs[0], 1) * (flight.result.weight * factor)]
        fresh = [parameter for parameter in flight.parameters if parameter.grad is None]
        given = zip(flight.outputs, gradients, strict=False)
        if pairs := [(tensor, g.to(tensor.dtype)) for tensor, g in given if g is not None and tensor.requires_grad]:
            propagate(*zip(*pairs, strict=True))
        for parameter in fresh:  # Autograd may have given it memory that W still needs, and the next B would add to it.
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        flight.gradients = [tensor.grad for tensor in flight.inputs]
        flight.result = Message([])
        flight.inputs = []
        flight.outputs = []

    @torch.no_grad()
    def _weights(self, action: Action) -> None:
        self._backlog.remove(action)
        tasks = self._flights[action.chunk, action.microbatch].tasks
        while tasks:
            tasks.pop(0)()

    def _post(self, action: Action, kinds: Kinds | None) -> None:
        sender = self._routes[action.chunk + (-1 if action.kind == "F" else 1), action.microbatch]
        channel = Channel(f"{action.kind}{action.chunk}", sender, self._group.rank)
        if sender == self._group.rank or (kinds is not None and not kinds):
            return
        quantizer = self._quantizers.get((action.kind, sender))
        if kinds is None:
            wait = self._channels.expect(channel).wait
        else:
            arrival = self._channels.receive(channel, quantizer.on_the_wire(kinds) if quantizer else kinds)
            wait = arrival.message
            if self._fills_gaps:
                self._transfers[action] = arrival.transfer
        self._coming[action] = lambda: quantizer.decode(wait(), kinds) if quantizer else wait()

    def _send(self, action: Action, kinds: Kinds | None, message: Message) -> None:
        """What that pass waits for."""
        channel = Channel(
            f"{action.kind}{action.chunk}", self._group.rank, self._routes[action.chunk, action.microbatch]
        )
        if channel.target == self._group.rank:
            self._coming[action] = lambda: message
            return
        if quantizer := self._quantizers.get((action.kind, channel.target)):
            message = quantizer.encode(message, kinds)
            kinds = kinds and quantizer.on_the_wire(kinds)
        if kinds is None:
            self._channels.announce(channel, message)
        elif kinds:
            self._channels.send(channel, kinds, message.tensors)

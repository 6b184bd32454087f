"""Parameters that a stage uses but doesn't own, such as an output layer that is tied to the embedding.

The owner sends the weight when a step begins, and gets the gradient back at its end. That is as much traffic as a sum
of two gradients, but leaves one piece, with one optimizer state. A frozen weight is sent only when it has changed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.comm.channel import Arrival, Channel, Channels, Kinds
from oddfleet.comm.group import Group
from oddfleet.layouts.pipeline.deferred import accumulate
from oddfleet.layouts.pipeline.program import Captured
from oddfleet.pieces.holdings import Holdings


class Loans:
    def __init__(self, replica: Group, holdings: Holdings, channels: Channels) -> None:
        self._replica, self._holdings, self._channels = replica, holdings, channels
        self._loans: dict[Channel, list[str]] = {}
        self._stamps: dict[tuple[Channel, str], Any] = {}
        self._copies: dict[str, Tensor] = {}
        self._coming: list[tuple[list[str], Arrival]] = []
        self._returning: list[tuple[list[str], Arrival]] = []

    def find(self, microbatches: Sequence[Captured], ranks: Sequence[int]) -> list[Channel]:
        """Those that these microbatches need. Returns their channels."""
        loans: defaultdict[Channel, set[str]] = defaultdict(set)
        for program in {microbatch.program for microbatch in microbatches}:
            for rank, chunk in zip(ranks, program.chunks, strict=True):
                for name in chunk.parameters:
                    ((owner,),) = self._holdings.placement[name].values()
                    if owner != rank:
                        loans[Channel("weights", owner, rank)].add(name)
        self._loans = {channel: sorted(names) for channel, names in loans.items()}
        return [*self._loans, *map(_back, self._loans)]

    def stamps(self) -> dict[str, Any]:
        """What changes with each frozen weight that this rank lends."""
        lent = [
            name for channel, names in self._loans.items() if channel.source == self._replica.rank for name in names
        ]
        weights = {name: self._holdings.parameters[name] for name in lent}
        return {
            n: [w.data_ptr(), torch_compat.version(w), self._replica.failures]
            for n, w in weights.items()
            if not w.requires_grad
        }

    def lend(self, stamps: Mapping[str, Any]) -> None:
        """`stamps` are those of all ranks."""
        self._coming, self._returning, parameters = [], [], self._holdings.parameters
        known = {(channel, name): stamps.get(name) for channel, names in self._loans.items() for name in names}
        borrowed = {name for channel, name in known if channel.target == self._replica.rank}
        self._copies = {name: copy for name, copy in self._copies.items() if name in borrowed and name in stamps}
        for channel, names in self._loans.items():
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
        if self._holdings.of(name):
            return self._holdings.parameters[name]
        while self._coming:
            names, arrival = self._coming.pop()
            for each, copy in zip(names, arrival.wait(), strict=True):
                assert copy is not None
                self._copies[each] = copy.detach().requires_grad_(self._holdings.parameters[each].requires_grad)
        return self._copies[name]

    def settle(self) -> None:
        """After this rank's last pass."""
        for channel, names in self._loans.items():
            if channel.target == self._replica.rank and (trained := self._trained(names)):
                self._channels.send(_back(channel), self._kinds(trained), [self._copies.pop(n).grad for n in trained])
        while self._returning:
            names, arrival = self._returning.pop(0)
            for name, gradient in zip(names, arrival.wait(), strict=True):
                if gradient is not None:
                    accumulate(self._holdings.parameters[name], gradient)

    def _trained(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._holdings.parameters[name].requires_grad and torch.is_grad_enabled()]

    def _kinds(self, names: Sequence[str]) -> Kinds:
        return [(self._holdings.parameters[name].shape, self._holdings.parameters[name].dtype) for name in names]


def _back(channel: Channel) -> Channel:
    return Channel("their gradients", channel.target, channel.source)

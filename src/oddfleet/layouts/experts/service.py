"""A rank's service of its experts to the others of its replica.

It goes in rounds. Each rank says which layer it has reached, or that its forward pass is over, and all serve the
first of those layers. So a rank may skip a layer, or stop generating sooner than another.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named
from oddfleet.data.modes import uncompiled
from oddfleet.layouts.experts.dispatch import Dispatch, DispatchRequest, destinations, servers_of
from oddfleet.layouts.experts.layers import Layer
from oddfleet.layouts.experts.placement import ExpertLoans, ExpertPlacement
from oddfleet.nn.moe import mix, runs_of
from oddfleet.state.sharded_state import ShardedState
from oddfleet.timer import Stopwatch

_CHUNK_SECONDS, _MOST_CHUNKS = 0.03, 4
_CALL_TOKENS = 16  # What a call of an expert costs, whatever its tokens.


@dataclass
class Effort:
    """Of this rank in one step."""

    loads: list[list[int]]
    """Its own choices of each expert of each layer."""
    seconds: float = 0.0
    work: int = 0
    choices_served: int = 0
    experts_borrowed: int = 0


@dataclass
class Service:
    group: Group
    layers: Sequence[Layer]
    expert_placement: ExpertPlacement
    sharded_state: ShardedState
    chunks: int | None
    effort: Effort = field(init=False)
    stopwatch: Stopwatch = field(init=False)
    """Runs inside the layers, in forward and in backward."""
    _loose_ends: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.effort = Effort([[0] * len(layer.experts) for layer in self.layers])
        self.stopwatch = self.group.stopwatch()

    def forwards(self, training: bool, is_dummy: bool) -> dict[nn.Module, Callable[..., Any]]:
        """What takes the place of the layers' own in one pass. A dummy's tokens must give no expert a gradient."""
        self._loose_ends = []
        forward = functools.partial(uncompiled(self._forward), training, training and is_dummy)
        return {layer.module: functools.partial(forward, index) for index, layer in enumerate(self.layers)}

    def understudies(self) -> dict[nn.Module, Callable[..., Any]]:
        """For a dry run, which each rank makes alone: its own experts play the others' parts as well."""

        def forward(index: int, *args: Any, **kwargs: Any) -> Tensor:
            layer = self.layers[index]
            held = self.held(index)
            (tokens, choices, weights) = layer.arguments(args, kwargs)
            cast = list(held)

            def call(expert: int, x: Tensor) -> Tensor:
                expert = expert if expert in held else cast[expert % len(cast)]
                return layer.run(expert, held[expert], x)

            runs = runs_of(choices, len(layer.experts)) if held else {}
            return mix(tokens.new_zeros(len(tokens), layer.out_width(tokens)), tokens, weights, runs, call)

        return {layer.module: functools.partial(uncompiled(forward), index) for index, layer in enumerate(self.layers)}

    def finish(self, training: bool) -> list[Tensor]:
        """Serve until every rank's forward pass is over. Backward must reach the empty tensors that this returns."""
        self._serve_until(None, training)
        ends = self._loose_ends
        self._loose_ends = []
        return ends

    def held(self, index: int) -> dict[int, dict[str, Tensor]]:
        mine = [expert for expert, owner in enumerate(self.expert_placement.owners[index]) if owner == self.group.rank]
        return {
            expert: {
                key: next(shard.tensor for shard in self.sharded_state.of(part.name) if shard.box == part.box)
                for key, part in self.layers[index].experts[expert].items()
            }
            for expert in mine
        }

    def _forward(self, training: bool, silent: bool, index: int, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layers[index]
        owners = self.expert_placement.owners[index]
        tokens, choices, weights = layer.arguments(args, kwargs)
        choices = torch.full_like(choices, len(owners)) if silent else choices
        loads = torch.bincount(choices.flatten(), minlength=len(owners) + 1)[: len(owners)]
        counts = torch.cat([loads, destinations(servers_of(choices, owners), self.group.size).any(2).sum(1)]).tolist()
        request = DispatchRequest(
            index,
            torch.is_grad_enabled(),
            tokens.shape[1],
            choices.shape[1],
            [dtype_name(tokens.dtype), dtype_name(weights.dtype)],
            [torch.is_grad_enabled() and each.requires_grad for each in (tokens, weights)],
            counts[: len(owners)],
            counts[len(owners) :],
        )
        if not torch_compat.in_backward():  # Not a checkpoint's second forward.
            self.effort.loads[index] = [a + b for a, b in zip(self.effort.loads[index], request.loads, strict=True)]
        return self._serve(self._serve_until(request, training), training, tokens, choices, weights)

    def _serve_until(self, own: DispatchRequest | None, training: bool) -> list[DispatchRequest]:
        """Serve the layers that others want first. Returns all ranks' requests for this one's."""
        while True:
            requests = [each and DispatchRequest(*each) for each in self.group.exchange("a layer of experts", own)]
            if not any(requests):
                return []
            first = min(filter(None, requests), key=lambda request: request[:2])
            idle = first._replace(gradients=[False] * 2, loads=[0] * len(first.loads), sizes=[0] * len(first.sizes))
            agreed = [each if each and each[:2] == first[:2] else idle for each in requests]
            if agreed[self.group.rank] is not idle:
                return agreed
            shapes = (first.width, first.k, first.k)
            dtypes = (first.dtypes[0], "int64", first.dtypes[1])
            nothing = [
                torch.empty(0, size, dtype=dtype_named(dtype), device=self.group.device)
                for size, dtype in zip(shapes, dtypes, strict=True)
            ]
            with torch.set_grad_enabled(first.grad_enabled):
                self._loose_ends.append(self._serve(agreed, training, *nothing))

    def _serve(self, requests: list[DispatchRequest], training: bool, *tensors: Tensor) -> Tensor:
        self._clock(True)
        index = requests[0].layer
        layer = self.layers[index]
        owners = self.expert_placement.owners[index]
        loans = ExpertLoans()
        if training and requests[0].grad_enabled:
            loans = self.expert_placement.loans(index, [each.loads for each in requests], requests[0].token_bytes)
        self.effort.experts_borrowed += sum(rank == self.group.rank for rank, _ in loans)
        run = functools.partial(self._run, layer)
        chunks = self.chunks or self._chunks(requests)
        dispatch = Dispatch(self.group, layer, owners, requests, loans, chunks, self.held(index), run, self._clock)
        with self.group.span("experts", layer=layer.name):
            out = dispatch(*tensors)
        self._clock(False)
        return out

    def _run(self, layer: Layer, expert: int, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        self.effort.choices_served += len(x)
        self.effort.work += (len(x) + _CALL_TOKENS) * layer.work[expert]
        return layer.run(expert, tensors, x)

    def _chunks(self, requests: Sequence[DispatchRequest]) -> int:
        """Each costs a call of every expert, so only a transfer that takes a while is cut."""
        most_bytes = max((sum(each.sizes) - each.sizes[rank]) * each.token_bytes for rank, each in enumerate(requests))
        return min(
            max(math.floor(most_bytes / self.expert_placement.bytes_per_second / _CHUNK_SECONDS), 1), _MOST_CHUNKS
        )

    def _clock(self, entering: bool) -> None:
        self.stopwatch.start() if entering else self.stopwatch.stop()

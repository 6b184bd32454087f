"""A chosen program as this rank's `torch.fx` module: plain operators on plain tensors, and uneven collectives."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from oddfleet.comm.uneven import Cut
from oddfleet.layouts.spmd import steps
from oddfleet.layouts.spmd.calls import Blank, Call, Operand, Traced, mapped
from oddfleet.layouts.spmd.reading import Calls
from oddfleet.layouts.spmd.recompute import recomputing
from oddfleet.layouts.spmd.rules.table import Part, Surroundings
from oddfleet.layouts.spmd.search.placement import PARTIAL, WHOLE, Move, Placement, moves
from oddfleet.layouts.spmd.search.prices import Prices
from oddfleet.layouts.spmd.search.problem import Transfer
from oddfleet.layouts.spmd.ways import Way

_ATEN = torch.ops.aten
_NOT_IN_PLACE = {
    _ATEN.add_.Tensor: _ATEN.add.Tensor,
    _ATEN.mul_.Tensor: _ATEN.mul.Tensor,
    _ATEN.relu_.default: _ATEN.relu.default,
    _ATEN.silu_.default: _ATEN.silu.default,
}


def cut_of(shape: Sequence[int], at: Placement, prices: Prices) -> Cut:
    assert at.units
    inner = shape[at.dim] // (at.outer * at.units.number)
    return Cut(at.dim, at.outer, tuple(count * inner for count in prices.counts(at.units)))


def lower(
    graph: Calls, ways: Mapping[Call, Way], homes: Mapping[str, Placement], prices: Prices, around: Surroundings
) -> fx.GraphModule:
    """From this rank's shard of each source to the result's tensors. Running it changes autocast and grad mode."""
    lowering = _Lowering(prices, around)
    for tensor in graph.sources:
        at = homes.get(tensor.parameter or "", WHOLE)
        lowering.made(tensor, at, lowering.graph.placeholder(f"source_{tensor.number}"))
    for unit, run in itertools.groupby(graph.calls, lambda call: call.unit):
        calls, lowering.unit = list(run), None
        for call in calls if unit is not None else ():  # First, or each gathered weight would cut the unit in two.
            for x, at in zip(call.inputs, ways[call].inputs, strict=True):
                if x.tensor.parameter:
                    lowering.at(x.tensor, at)
        for call in calls:
            lowering.add(call, ways[call])
    lowering.unit = None
    lowering.graph.output(tuple(lowering.at(x.tensor, placement) for x, placement in graph.results))
    if any(unit is not None for unit in lowering.units.values()):
        return recomputing(lowering.graph, lowering.steps, lowering.units, "offload" if graph.offload else "recompute")
    return fx.GraphModule(lowering.steps, lowering.graph, "Program")


class _Lowering:
    def __init__(self, prices: Prices, around: Surroundings) -> None:
        self.graph, self._prices, self._around = fx.Graph(), prices, around
        self.steps: dict[str, nn.Module] = {}
        self.unit: Hashable = None
        self.units: dict[fx.Node, Hashable] = {}
        self._rank, self._device = around.uneven.group.rank, around.uneven.group.device
        self._homes: dict[Traced, Placement] = {}
        self._nodes: dict[tuple[Traced, Placement], fx.Node] = {}
        self._modes: Mapping[str, object] = {}
        self._talked = False

    def made(self, tensor: Traced, at: Placement, node: fx.Node) -> None:
        self._homes[tensor], self._nodes[tensor, at] = at, node

    def at(self, tensor: Traced, wanted: Placement) -> fx.Node:
        if (tensor, wanted) in self._nodes:
            return self._nodes[tensor, wanted]
        self._set_modes(True, None)  # A later reader may need the gradient, though this one doesn't.
        node = self._nodes[tensor, self._homes[tensor]]
        for move, old, new in moves(self._homes[tensor], wanted):
            node = self._move(tensor, node, move, old, new)
        if tensor.pinned:  # As it is now: it may be written to later.
            return self._apply(_ATEN.clone.default, node)
        self._nodes[tensor, wanted] = node
        return node

    def add(self, call: Call, way: Way) -> None:
        self.unit = None if way.link and way.link.transfers else call.unit
        nodes = {x: self.at(x.tensor, at) for x, at in zip(call.inputs, way.inputs, strict=True)}
        self._set_modes(call.node.grad_enabled, call.node.autocast)
        result = self._run(call, way, nodes)
        agree = functools.partial(steps.agreed, self._around.uneven)
        for number, (y, at) in enumerate(zip(call.outputs, way.outputs, strict=True)):
            node = result if call.returns_one else self._apply(operator.getitem, result, number)
            if y.tensor.pinned and y.tensor.owns_memory:  # On a moved input, what was traced as a copy may be a view.
                node = self._apply(_ATEN.clone.default, node)
            if call.random and way.link is None:
                node = self._once(node, 0) if at == PARTIAL else self._talk("agreed", agree, node)
            self.made(y.tensor, at, node)
        if call.random and call.writes:
            self._talk("agreed", agree, nodes[call.inputs[0]])

    def _run(self, call: Call, way: Way, nodes: dict[Operand, fx.Node]) -> fx.Node:
        link, op = way.link, call.op
        if call.overwrites:
            if op in _NOT_IN_PLACE and all(x.dtype == call.output.dtype for x in call.inputs):
                op = _NOT_IN_PLACE[op]
            else:
                nodes[call.inputs[0]] = self._apply(_ATEN.clone.default, nodes[call.inputs[0]])
        if not call.name:
            opaque = functools.partial(steps.opaque, call, self._around.uneven)
            return (self._talk if call.is_hook else self._step)("opaque", opaque, *nodes.values())
        if link and way.units:
            counts = self._prices.counts(way.units)
            shapes = tuple(self._shape(y.shape, at) for y, at in zip(call.outputs, way.outputs, strict=True))
            if not counts[self._rank] and not link.runs_empty:
                return self._step(
                    "skipped", functools.partial(steps.skipped, call, shapes, self._device), *nodes.values()
                )
            nodes |= {x: self._once(nodes[x], counts.index(max(counts))) for x in link.once}

        def argument(x: Operand | Blank) -> fx.Node:
            return (
                nodes[x] if isinstance(x, Operand) else self._apply(torch.empty, 0, dtype=x.dtype, device=self._device)
            )

        args, kwargs = mapped((call.args, call.kwargs), Operand | Blank, argument)
        if link and link.local and way.units:
            padded = any(self._prices.padded(transfer._replace(units=way.units)) for transfer in link.transfers)
            local = functools.partial(link.local, Part(call, self._around, way.outer, counts, shapes, padded))
            return (self._talk if link.transfers else self._step)(call.name, local, *args, **kwargs)
        if "generator" in kwargs:  # Generated code can't spell one.
            return self._step(call.name, functools.partial(op, generator=kwargs.pop("generator")), *args, **kwargs)
        if op is _ATEN.view.default and not call.output.tensor.pinned:  # A moved tensor may have other strides.
            op = _ATEN.reshape.default
        return self._apply(op, *args, **kwargs)

    def _move(self, tensor: Traced, node: fx.Node, move: Move, old: Placement, new: Placement) -> fx.Node:
        if move == "gradient_once":
            return self._apply(steps.zero_gradient, node) if self._rank else node
        if move == "once":
            return self._once(node, 0)
        cuts = [cut_of(tensor.value.shape, at, self._prices) for at in (old, new) if at.units]
        if move in ("slice", "pad"):
            local = cuts[0].take if move == "slice" else cuts[0].pad
            return self._step(move, functools.partial(local, rank=self._rank), node)
        settings: dict[str, object] = dict(zip(("old", "new"), cuts, strict=False))
        if move in ("all_gather", "reduce_scatter"):
            transfer = Transfer(move, tensor.size_bytes, old.units or new.units, backward=tensor.requires_grad)
            settings = {"cut": cuts[0], "padded": self._prices.padded(transfer)}
        return self._talk(move, functools.partial(getattr(self._around.uneven, move), **settings), node)

    def _once(self, node: fx.Node, owner: int) -> fx.Node:
        return node if self._rank == owner else self._apply(steps.zero_term, node)

    def _shape(self, shape: tuple[int, ...], at: Placement) -> tuple[int, ...]:
        return cut_of(shape, at, self._prices).shape(shape, self._rank) if at.units else shape

    def _set_modes(self, grad_enabled: bool, autocast: torch.dtype | None) -> None:
        if self._modes != (modes := {"grad_enabled": grad_enabled, "autocast": autocast}):
            self._apply(steps.set_modes, self._device.type, **modes)
            self._modes = modes

    def _talk(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        """A step with a collective, in forward or in backward."""
        unit, self.unit, around = self.unit, None, self._around
        if not self._talked:
            self._step("meet", lambda: around.meet())
        self._talked, node, self.unit = True, self._step(name, function, *args, **kwargs), unit
        return node

    def _step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        self.steps[target := f"{name}_{len(self.steps)}"] = steps.Step(function)
        self.units[node := self.graph.call_module(target, args, kwargs)] = self.unit
        return node

    def _apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        self.units[node := self.graph.call_function(function, args, kwargs)] = self.unit
        return node

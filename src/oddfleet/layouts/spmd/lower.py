"""A chosen program as this rank's `torch.fx` module: plain operators on plain tensors, and uneven collectives."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from oddfleet.capture.replay import tensors_in
from oddfleet.comm.uneven import Cut, Uneven
from oddfleet.layouts.spmd.calls import Blank, Call, Operand, Traced, mapped
from oddfleet.layouts.spmd.reading import Calls
from oddfleet.layouts.spmd.rules.table import Part, Surroundings
from oddfleet.layouts.spmd.search.placement import PARTIAL, WHOLE, Move, Placement, moves
from oddfleet.layouts.spmd.search.prices import Prices
from oddfleet.layouts.spmd.search.problem import Transfer
from oddfleet.layouts.spmd.ways import Way

_ATEN = torch.ops.aten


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
    for call in graph.calls:
        lowering.add(call, ways[call])
    lowering.graph.output(tuple(lowering.at(x.tensor, placement) for x, placement in graph.results))
    return fx.GraphModule(lowering.steps, lowering.graph, "Program")


class _Step(nn.Module):
    """A function that has its sizes and its group bound."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


class _Lowering:
    def __init__(self, prices: Prices, around: Surroundings) -> None:
        self.graph, self._prices, self._around = fx.Graph(), prices, around
        self.steps: dict[str, nn.Module] = {}
        self._rank, self._device = around.uneven.group.rank, around.uneven.group.device
        self._homes: dict[Traced, Placement] = {}
        self._nodes: dict[tuple[Traced, Placement], fx.Node] = {}
        self._modes: dict[str, object] = {}

    def made(self, tensor: Traced, at: Placement, node: fx.Node) -> None:
        self._homes[tensor], self._nodes[tensor, at] = at, node

    def at(self, tensor: Traced, wanted: Placement) -> fx.Node:
        if (tensor, wanted) in self._nodes:
            return self._nodes[tensor, wanted]
        self._set_mode(True, None)  # A later reader may need the gradient, though this one doesn't.
        node = self._nodes[tensor, self._homes[tensor]]
        for move, old, new in moves(self._homes[tensor], wanted):
            node = self._move(tensor, node, move, old, new)
        if tensor.pinned:  # As it is now: it may be written to later.
            return self.graph.call_function(_ATEN.clone.default, (node,))
        self._nodes[tensor, wanted] = node
        return node

    def add(self, call: Call, way: Way) -> None:
        nodes = {x: self.at(x.tensor, at) for x, at in zip(call.inputs, way.inputs, strict=True)}
        self._set_mode(call.node.grad_enabled, call.node.autocast)
        if call.overwrites:
            nodes[call.inputs[0]] = self.graph.call_function(_ATEN.clone.default, (nodes[call.inputs[0]],))
        result = self._run(call, way, nodes)
        for number, (y, at) in enumerate(zip(call.outputs, way.outputs, strict=True)):
            node = result if _returns_one(call) else self.graph.call_function(operator.getitem, (result, number))
            if y.tensor.pinned and y.tensor.owns_memory:  # On a moved input, what was traced as a copy may be a view.
                node = self.graph.call_function(_ATEN.clone.default, (node,))
            if call.random and way.link is None:
                node = self._once(node, 0) if at == PARTIAL else self._step("agree", self._agree, node)
            self.made(y.tensor, at, node)
        if call.random and call.writes:
            self._step("agree", self._agree, nodes[call.inputs[0]])

    def _run(self, call: Call, way: Way, nodes: dict[Operand, fx.Node]) -> fx.Node:
        if not call.name:
            return self._step("opaque", functools.partial(_opaque, call, self._around.uneven), *nodes.values())
        link, op = way.link, call.op
        if link and way.units:
            counts = self._prices.counts(way.units)
            shapes = tuple(self._shape(y.shape, at) for y, at in zip(call.outputs, way.outputs, strict=True))
            if not counts[self._rank] and not link.runs_empty:
                return self._step("skip", functools.partial(_skip, call, shapes, self._device), *nodes.values())
            nodes |= {x: self._once(nodes[x], counts.index(max(counts))) for x in link.once}
        blank = functools.partial(self.graph.call_function, torch.empty, (0,))
        args, kwargs = mapped(
            (call.args, call.kwargs),
            Operand | Blank,
            lambda x: nodes[x] if x in nodes else blank({"dtype": x.dtype, "device": self._device}),
        )
        if link and link.local and way.units:
            padded = any(self._prices.padded(transfer._replace(units=way.units)) for transfer in link.transfers)
            part = Part(call, self._around, way.outer, counts, shapes, padded)
            return self._step(call.name, functools.partial(link.local, part), *args, **kwargs)
        if op is _ATEN.view.default and not call.output.tensor.pinned:  # A moved tensor may have other strides.
            op = _ATEN.reshape.default
        return self.graph.call_function(op, args, kwargs)

    def _move(self, tensor: Traced, node: fx.Node, move: Move, old: Placement, new: Placement) -> fx.Node:
        if move == "gradient_once":
            return self.graph.call_function(zero_gradient, (node,)) if self._rank else node
        if move == "once":
            return self._once(node, 0)
        cuts = [cut_of(tensor.value.shape, at, self._prices) for at in (old, new) if at.units]
        if move in ("slice", "pad"):
            return self._step(
                move, functools.partial(cuts[0].take if move == "slice" else cuts[0].pad, rank=self._rank), node
            )
        settings: dict[str, object] = dict(zip(("old", "new"), cuts, strict=False))
        if move in ("all_gather", "reduce_scatter"):
            transfer = Transfer(move, tensor.size_bytes, old.units or new.units, backward=tensor.requires_grad)
            settings = {"cut": cuts[0], "padded": self._prices.padded(transfer)}
        return self._step(move, functools.partial(getattr(self._around.uneven, move), **settings), node)

    def _once(self, node: fx.Node, owner: int) -> fx.Node:
        return node if self._rank == owner else self.graph.call_function(zero_term, (node,))

    def _agree(self, drawn: Tensor) -> Tensor:
        """Overwrites a pinned tensor with the first rank's."""
        return drawn.copy_(self._around.uneven.all_reduce(zero_term(drawn) if self._rank else drawn))

    def _shape(self, shape: tuple[int, ...], at: Placement) -> tuple[int, ...]:
        return cut_of(shape, at, self._prices).shape(shape, self._rank) if at.units else shape

    def _step(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        self.steps[target := f"{name}_{len(self.steps)}"] = _Step(function)
        return self.graph.call_module(target, args, kwargs)

    def _set_mode(self, grad_enabled: bool, autocast: torch.dtype | None) -> None:
        if self._modes != (modes := {"grad_enabled": grad_enabled, "autocast": autocast}):
            self.graph.call_function(set_modes, (self._device.type,), modes)
            self._modes = modes


def set_modes(device_type: str, grad_enabled: bool, autocast: torch.dtype | None) -> None:
    torch._C._set_grad_enabled(grad_enabled)
    torch.set_autocast_enabled(device_type, autocast is not None)
    if autocast is not None:
        torch.set_autocast_dtype(device_type, autocast)


def zero_term(x: Tensor) -> Tensor:
    """Zeros, which still depend on `x`: the collectives behind it must run backward on this rank too."""
    zeros: Tensor = _Zeros.apply([(x.shape, x.dtype, x.requires_grad)], x.device, x)[0]
    return zeros


def _skip(call: Call, shapes: Sequence[Sequence[int]], device: torch.device, *inputs: Tensor) -> Any:
    """A call on an empty shard, whose outputs are empty or add nothing."""
    likes = [(shape, y.dtype, y.tensor.requires_grad) for shape, y in zip(shapes, call.outputs, strict=True)]
    zeros = _Zeros.apply(likes, device, *inputs)
    return zeros[0] if _returns_one(call) else zeros


def zero_gradient(x: Tensor) -> Tensor:
    return x.detach() + zero_term(x) if x.requires_grad else x


def _opaque(call: Call, uneven: Uneven, *inputs: Tensor) -> list[Tensor]:
    args, kwargs = mapped((call.args, call.kwargs), Operand, dict(zip(call.inputs, inputs, strict=True)).get)
    if call.is_hook:
        args = (args[0], functools.partial(_on_whole_gradient, args[1], uneven))
    written = {id(tensor) for tensor, x in zip(inputs, call.inputs, strict=True) if x.tensor.value in call.node.mutated}
    return [tensor for tensor in tensors_in(call.op(*args, **kwargs)) if id(tensor) not in written]


def _on_whole_gradient(hook: Callable[[Tensor], Tensor | None], uneven: Uneven, term: Tensor) -> Tensor | None:
    changed = hook(uneven.all_reduce(term))
    return changed if changed is None or not uneven.group.rank else torch.zeros_like(changed)


def _returns_one(call: Call) -> bool:
    return bool(call.name) and [str(returned.type) for returned in call.op._schema.returns] == ["Tensor"]


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, likes: Sequence[Any], device: torch.device, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in inputs]
        ctx.set_materialize_grads(False)
        outputs = tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, _ in likes)
        ctx.mark_non_differentiable(*(y for y, like in zip(outputs, likes, strict=True) if not like[2]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) if needed else None
            for (shape, dtype, device), needed in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *zeros

"""A chosen program as this rank's `torch.fx` module: plain operators on plain tensors, and uneven collectives."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from oddfleet import torch_compat
from oddfleet.comm.transfer import Cut, Uneven
from oddfleet.config.options import Activations
from oddfleet.data.trees import tensors_in
from oddfleet.layouts.activations import run_unit
from oddfleet.layouts.spmd.calls import Blank, Call, Calls, Operand, Traced, mapped
from oddfleet.layouts.spmd.cost import ShardingStrategy
from oddfleet.layouts.spmd.problem import PARTIAL, WHOLE, Move, Prices, TensorPlacement, TransferCost, moves
from oddfleet.layouts.spmd.rules.table import OperandPart, Surroundings

# What a lowered program calls beside ATen's operators, the rules' own functions and the collectives.
#
# A rank that has nothing to add still stays in the autograd graph, with zeros. The collectives behind them must run
# backward on it too.


class LoweredOp(nn.Module):
    """A function that has its sizes and its group bound."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def set_modes(device_type: str, grad_enabled: bool, autocast: torch.dtype | None) -> None:
    torch_compat.set_grad_enabled(grad_enabled)
    torch.set_autocast_enabled(device_type, autocast is not None)
    if autocast is not None:
        torch.set_autocast_dtype(device_type, autocast)


def zero_term(x: Tensor) -> Tensor:
    zeros: Tensor = _Zeros.apply([(x.shape, x.dtype, x.requires_grad)], x.device, x)[0]  # type: ignore[no-untyped-call]
    return zeros


def zero_gradient(x: Tensor) -> Tensor:
    return x.detach() + zero_term(x) if x.requires_grad else x


def skipped(call: Call, shapes: Sequence[Sequence[int]], device: torch.device, *inputs: Tensor) -> Any:
    """A call on an empty shard, whose outputs are empty or add nothing."""
    likes = [(shape, y.dtype, y.tensor.requires_grad) for shape, y in zip(shapes, call.outputs, strict=True)]
    zeros = _Zeros.apply(likes, device, *inputs)  # type: ignore[no-untyped-call]
    return zeros[0] if call.returns_one else zeros


def agreed(uneven: Uneven, drawn: Tensor) -> Tensor:
    """Overwrites a pinned tensor with the first rank's."""
    return drawn.copy_(uneven.all_reduce(zero_term(drawn) if uneven.group.rank else drawn))


def opaque(call: Call, uneven: Uneven, *inputs: Tensor) -> list[Tensor]:
    """A call that isn't ATen's, and whose arguments may be anything."""
    args, kwargs = mapped((call.args, call.kwargs), Operand, dict(zip(call.inputs, inputs, strict=True)).get)
    if call.is_hook:
        args = (args[0], functools.partial(_on_whole_gradient, args[1], uneven))
    result = call.op(*args, **kwargs)
    if call.overwrites:
        return [inputs[0]]
    written = {id(tensor) for tensor, x in zip(inputs, call.inputs, strict=True) if x.tensor.value in call.node.mutated}
    return [tensor for tensor in tensors_in(result) if id(tensor) not in written]


def _on_whole_gradient(hook: Callable[[Tensor], Tensor | None], uneven: Uneven, term: Tensor) -> Tensor | None:
    changed = hook(uneven.all_reduce(term))
    return changed if changed is None or not uneven.group.rank else torch.zeros_like(changed)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, likes: Sequence[Any], device: torch.device, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in inputs]
        ctx.set_materialize_grads(False)
        outputs = tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, _ in likes)
        ctx.mark_non_differentiable(*(y for y, like in zip(outputs, likes, strict=True) if not like[2]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        reached = any(gradient is not None for gradient in gradients)
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) if needed and reached else None
            for (shape, dtype, device), needed in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *zeros


# Recomputing stretches of a lowered program in backward.
#
# No stretch holds a collective: ranks with empty shards save nothing, so they would not repeat it when the others do.


def recomputing(
    graph: fx.Graph, steps: Mapping[str, nn.Module], units: Mapping[fx.Node, Hashable], activations: Activations
) -> fx.GraphModule:
    """Each run of nodes with the same unit becomes a module of its own, which keeps only its inputs."""
    outer = fx.Graph()
    modules = dict(steps)
    copies: dict[fx.Node, fx.Node] = {}
    for unit, run in itertools.groupby(list(graph.nodes), units.get):
        nodes = list(run)
        if unit is None:
            for node in nodes:
                copies[node] = outer.node_copy(node, copies.__getitem__)
            continue
        inner, inputs, outputs = _extracted(nodes)
        stretch = fx.GraphModule(dict(steps), inner, "Stretch")
        modules[name := f"recomputed_{len(modules)}"] = LoweredOp(functools.partial(run_unit, activations, (), stretch))
        results = outer.call_module(name, tuple(copies[node] for node in inputs))
        copies |= {node: outer.call_function(operator.getitem, (results, place)) for place, node in enumerate(outputs)}
    return fx.GraphModule(modules, outer, "Program")


def _extracted(nodes: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    inner = fx.Graph()
    inside = set(nodes)
    inputs = list(dict.fromkeys(given for node in nodes for given in node.all_input_nodes if given not in inside))
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    inner.output(tuple(copies[node] for node in outputs))
    return inner, inputs, outputs


_ATEN = torch.ops.aten
_NOT_IN_PLACE = {
    _ATEN.add_.Tensor: _ATEN.add.Tensor,
    _ATEN.mul_.Tensor: _ATEN.mul.Tensor,
    _ATEN.relu_.default: _ATEN.relu.default,
    _ATEN.silu_.default: _ATEN.silu.default,
}


def cut_of(shape: Sequence[int], at: TensorPlacement, prices: Prices) -> Cut:
    assert at.units
    inner = shape[at.dim] // (at.outer * at.units.number)
    return Cut(at.dim, at.outer, tuple(count * inner for count in prices.counts(at.units)))


def lower(
    graph: Calls,
    shardings: Mapping[Call, ShardingStrategy],
    homes: Mapping[str, TensorPlacement],
    prices: Prices,
    around: Surroundings,
) -> fx.GraphModule:
    """From this rank's shard of each source to the result's tensors. Running it changes autocast and grad mode."""
    lowering = _Lowering(prices, around)
    for tensor in graph.sources:
        at = homes.get(tensor.parameter or "", WHOLE)
        lowering.made(tensor, at, lowering.graph.placeholder(f"source_{tensor.number}"))
    for unit, run in itertools.groupby(graph.calls, lambda call: call.unit):
        calls = list(run)
        lowering.unit = None
        for call in calls if unit is not None else ():  # First, or each gathered weight would cut the unit in two.
            for x, at in zip(call.inputs, shardings[call].inputs, strict=True):
                if x.tensor.parameter:
                    lowering.at(x.tensor, at)
        for call in calls:
            lowering.add(call, shardings[call])
    lowering.unit = None
    lowering.graph.output(tuple(lowering.at(x.tensor, placement) for x, placement in graph.results))
    if any(unit is not None for unit in lowering.units.values()):
        return recomputing(lowering.graph, lowering.steps, lowering.units, "offload" if graph.offload else "recompute")
    return fx.GraphModule(lowering.steps, lowering.graph, "Program")


class _Lowering:
    def __init__(self, prices: Prices, around: Surroundings) -> None:
        self.graph = fx.Graph()
        self._prices = prices
        self._around = around
        self.steps: dict[str, nn.Module] = {}
        self.unit: Hashable = None
        self.units: dict[fx.Node, Hashable] = {}
        self._rank = around.uneven.group.rank
        self._device = around.uneven.group.device
        self._homes: dict[Traced, TensorPlacement] = {}
        self._nodes: dict[tuple[Traced, TensorPlacement], fx.Node] = {}
        self._modes: Mapping[str, object] = {}
        self._talked = False

    def made(self, tensor: Traced, at: TensorPlacement, node: fx.Node) -> None:
        self._homes[tensor] = at
        self._nodes[tensor, at] = node

    def at(self, tensor: Traced, wanted: TensorPlacement) -> fx.Node:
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

    def add(self, call: Call, sharding: ShardingStrategy) -> None:
        self.unit = None if sharding.link and sharding.link.transfers else call.unit
        nodes = {x: self.at(x.tensor, at) for x, at in zip(call.inputs, sharding.inputs, strict=True)}
        self._set_modes(call.node.grad_enabled, call.node.autocast)
        result = self._run(call, sharding, nodes)
        agree = functools.partial(agreed, self._around.uneven)
        for number, (y, at) in enumerate(zip(call.outputs, sharding.outputs, strict=True)):
            node = result if call.returns_one else self._apply(operator.getitem, result, number)
            if y.tensor.pinned and y.tensor.owns_memory:  # On a moved input, what was traced as a copy may be a view.
                node = self._apply(_ATEN.clone.default, node)
            if call.random and sharding.link is None:
                node = self._once(node, 0) if at == PARTIAL else self._talk("agreed", agree, node)
            self.made(y.tensor, at, node)
        if call.random and call.writes:
            self._talk("agreed", agree, nodes[call.inputs[0]])

    def _run(self, call: Call, sharding: ShardingStrategy, nodes: dict[Operand, fx.Node]) -> fx.Node:
        link = sharding.link
        op = call.op
        if call.overwrites:
            if op in _NOT_IN_PLACE and all(x.dtype == call.output.dtype for x in call.inputs):
                op = _NOT_IN_PLACE[op]
            else:
                nodes[call.inputs[0]] = self._apply(_ATEN.clone.default, nodes[call.inputs[0]])
        if not call.name:
            run = functools.partial(opaque, call, self._around.uneven)
            return (self._talk if call.is_hook else self._step)("opaque", run, *nodes.values())
        if link and sharding.units:
            counts = self._prices.counts(sharding.units)
            shapes = tuple(self._shape(y.shape, at) for y, at in zip(call.outputs, sharding.outputs, strict=True))
            if not counts[self._rank] and not link.runs_empty:
                return self._step("skipped", functools.partial(skipped, call, shapes, self._device), *nodes.values())
            nodes |= {x: self._once(nodes[x], counts.index(max(counts))) for x in link.once}

        def argument(x: Operand | Blank) -> fx.Node:
            return (
                nodes[x] if isinstance(x, Operand) else self._apply(torch.empty, 0, dtype=x.dtype, device=self._device)
            )

        args, kwargs = mapped((call.args, call.kwargs), Operand | Blank, argument)
        if link and link.local and sharding.units:
            padded = any(self._prices.padded(transfer._replace(units=sharding.units)) for transfer in link.transfers)
            local = functools.partial(
                link.local, OperandPart(call, self._around, sharding.outer, counts, shapes, padded)
            )
            return (self._talk if link.transfers else self._step)(call.name, local, *args, **kwargs)
        if "generator" in kwargs:  # Generated code can't spell one.
            return self._step(call.name, functools.partial(op, generator=kwargs.pop("generator")), *args, **kwargs)
        if op is _ATEN.view.default and not call.output.tensor.pinned:  # A moved tensor may have other strides.
            op = _ATEN.reshape.default
        return self._apply(op, *args, **kwargs)

    def _move(self, tensor: Traced, node: fx.Node, move: Move, old: TensorPlacement, new: TensorPlacement) -> fx.Node:
        if move == "gradient_once":
            return self._apply(zero_gradient, node) if self._rank else node
        if move == "once":
            return self._once(node, 0)
        cuts = [cut_of(tensor.value.shape, at, self._prices) for at in (old, new) if at.units]
        if move in ("slice", "pad"):
            local = cuts[0].take if move == "slice" else cuts[0].pad
            return self._step(move, functools.partial(local, rank=self._rank), node)
        settings: dict[str, object] = dict(zip(("old", "new"), cuts, strict=False))
        if move in ("all_gather", "reduce_scatter"):
            transfer = TransferCost(move, tensor.size_bytes, old.units or new.units, backward=tensor.requires_grad)
            settings = {"cut": cuts[0], "padded": self._prices.padded(transfer)}
        return self._talk(move, functools.partial(getattr(self._around.uneven, move), **settings), node)

    def _once(self, node: fx.Node, owner: int) -> fx.Node:
        return node if self._rank == owner else self._apply(zero_term, node)

    def _shape(self, shape: tuple[int, ...], at: TensorPlacement) -> tuple[int, ...]:
        return cut_of(shape, at, self._prices).shape(shape, self._rank) if at.units else shape

    def _set_modes(self, grad_enabled: bool, autocast: torch.dtype | None) -> None:
        if self._modes != (modes := {"grad_enabled": grad_enabled, "autocast": autocast}):
            self._apply(set_modes, self._device.type, **modes)
            self._modes = modes

    def _talk(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        """A step with a collective, in forward or in backward."""
        unit = self.unit
        self.unit = None
        around = self._around
        if not self._talked:
            self._step("meet", lambda: around.meet())
        self._talked, node, self.unit = True, self._step(name, function, *args, **kwargs), unit
        return node

    def _step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        self.steps[target := f"{name}_{len(self.steps)}"] = LoweredOp(function)
        self.units[node := self.graph.call_module(target, args, kwargs)] = self.unit
        return node

    def _apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        self.units[node := self.graph.call_function(function, args, kwargs)] = self.unit
        return node

"""A program: one graph, cut into the chunks of a plan."""

import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.config.errors import Error
from oddfleet.config.options import Activations
from oddfleet.graph.ir import Graph, Node, Replay, Tensors, Value, needed
from oddfleet.layouts.activations import resident, run_unit
from oddfleet.layouts.pipeline.split_points import Flow, SplitPoints
from oddfleet.layouts.pipeline.stages import Stages
from oddfleet.state.buffers import BufferSlot

# Splitting backward into B and W, at linear layers and convolutions.
#
# Their backward returns the input's gradient, and leaves the weight's as a task for later. That task adds straight into
# the weight's gradient, which saves autograd's extra pass over it.

aten = torch.ops.aten


class Task(NamedTuple):
    """One layer's part of W."""

    add_gradients: Callable[[], None]
    parameters: tuple[Tensor, ...]

    def __call__(self) -> None:
        self.add_gradients()


Tasks = list[Task]

_CONVOLUTIONS: dict[Any, int] = {aten.conv1d.default: 1, aten.conv2d.default: 2, aten.conv3d.default: 3}


def deferrable(node: Node) -> Value | None:
    """The node's input, if its weight is a trained parameter whose gradient can wait."""
    if node.op is aten.addmm.default and not node.kwargs and len(node.args[0].shape) == 1:
        bias, x, weight = node.args
    elif (node.op is aten.linear.default and len(node.args[1].shape) == 2) or node.op in _CONVOLUTIONS:
        x, weight, bias = (*node.args, None)[:3]
    else:
        return None
    own = all(value is None or (value.source and value.source.kind == "parameter") for value in (weight, bias))
    batched = node.op not in _CONVOLUTIONS or len(x.shape) == len(weight.shape)
    real = weight.dtype.is_floating_point
    return x if own and batched and real and weight.requires_grad and node.grad_enabled and x.numel else None


def deferring(node: Node, tasks: Tasks) -> Callable[..., Tensor]:
    """What takes the place of the node's operator."""

    def operator(*args: Any) -> Any:
        layer: _Linear | _Convolution
        if node.op is aten.addmm.default:
            layer = _Transposed()
            (bias, x, weight) = args
        else:
            layer = _Convolution(_CONVOLUTIONS[node.op], *args[3:]) if node.op in _CONVOLUTIONS else _Linear()
            x, weight, bias = (*args, None)[:3]
        return _Deferred.apply(layer, tasks, x, weight, bias)  # type: ignore[no-untyped-call]

    return operator


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, tasks: Tasks, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.layer = layer
        ctx.tasks = tasks
        ctx.weight = weight
        ctx.bias = bias
        output: Tensor = layer.forward(x, weight, bias)
        return output.detach()  # No view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 5
        x = ctx.saved_tensors[0].detach()
        dy = dy.contiguous() if not isinstance(ctx.layer, _Convolution) else dy
        add_gradients = functools.partial(ctx.layer.add_gradients, dy, x, ctx.weight, ctx.bias)
        ctx.tasks.append(Task(add_gradients, (ctx.weight,) if ctx.bias is None else (ctx.weight, ctx.bias)))
        dx = ctx.layer.input_gradient(dy, x, ctx.weight.to(dy.dtype)) if ctx.needs_input_grad[2] else None
        return None, None, dx, None, None


class _Linear:
    """The weight is [out, in]."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def input_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return dy @ weight

    @staticmethod
    def factors(dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return dy.T, x

    @classmethod
    def add_gradients(cls, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        dy = dy.reshape(-1, dy.shape[-1])
        left, right = cls.factors(dy, x.reshape(-1, x.shape[-1]))
        if weight.grad is not None and weight.grad.dtype == dy.dtype and not weight.grad.is_sparse:
            weight.grad.addmm_(left, right)
        else:
            accumulate(weight, left @ right)
        if bias is not None and bias.requires_grad:
            accumulate(bias, dy.sum(0))


class _Transposed(_Linear):
    """The weight is [in, out], as in GPT-2."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        assert bias is not None
        return torch.addmm(bias, x, weight)

    @staticmethod
    def input_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return dy @ weight.T

    @staticmethod
    def factors(dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.T, dy


class _Convolution:
    def __init__(
        self, dims: int, stride: Any = (1,), padding: Any = (0,), dilation: Any = (1,), groups: int = 1
    ) -> None:
        steps = [list(sizes) * (dims // len(sizes)) for sizes in (stride, padding, dilation)]
        self._geometry = (*steps, False, [0] * dims, groups)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return aten.convolution(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), *self._geometry)

    def input_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Any:
        return aten.convolution_backward(dy, x, weight, None, *self._geometry, [True, False, False])[0]

    def add_gradients(self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        wanted = [False, True, bias is not None and bias.requires_grad]
        gradients = aten.convolution_backward(dy, x, weight.to(x.dtype), [len(weight)], *self._geometry, wanted)
        accumulate(weight, gradients[1])
        if bias is not None and wanted[2]:
            accumulate(bias, gradients[2])


def accumulate(parameter: Tensor, gradient: Tensor) -> None:
    """`gradient` is given away."""
    if parameter.grad is None:
        alike = gradient.dtype == parameter.dtype and gradient.stride() == parameter.stride()
        parameter.grad = gradient if alike else torch.empty_like(parameter).copy_(gradient)
    elif parameter.grad.is_sparse:
        parameter.grad = gradient.to(parameter.dtype) + parameter.grad
    else:
        parameter.grad.add_(gradient)


# A chunk: some consecutive levels of a graph, ready to run forward on a microbatch.


class Recomputing(NamedTuple):
    """What is recomputed beside the regions that the model checkpoints itself."""

    activations: Activations
    blocks: Collection[str]
    buffers: Mapping[str, BufferSlot]

    def unit_of(self, node: Node) -> Hashable:
        """None for a node that is not."""
        if node.region is not None or self.activations == "keep":
            return node.region
        path = node.module
        while path and path not in self.blocks:
            path = path.rpartition(".")[0]
        return path if path or not self.blocks else None


class _Unit(NamedTuple):
    replay: Replay
    recomputed: bool
    inputs: list[int]
    changed: list[int]
    """Buffers, which a checkpoint would refuse as inputs."""
    outputs: list[int]
    buffers: list[BufferSlot]


class Chunk:
    def __init__(
        self, levels: SplitPoints, some: slice, last: bool, recomputing: Recomputing, device: torch.device
    ) -> None:
        flow = levels.flow
        graph = levels.flow.graph
        self.inputs = levels.crossing[some.start - 1] if some.start else []
        self.outputs = graph.results if last else levels.crossing[some.stop - 1]
        self.differentiated = flow.differentiated
        bound = {node for nodes in levels.nodes[some] for node in nodes}
        read = [*self.outputs, *(value for node in bound for value in node.inputs)]
        free = needed(
            [node for node in graph.nodes if node not in flow.parameters], [v for v in read if not flow.is_sent(v)]
        )
        chosen = bound.union(free)
        self.nodes = [node for node in graph.nodes if node in chosen]
        sources = {value for value in (*read, *(value for node in free for value in node.inputs)) if value.source}
        self.sources = sorted(sources - set(self.inputs), key=lambda value: value.index)
        self.parameters = {v.source.name: v.index for v in self.sources if v.source and v.source.kind == "parameter"}
        self._recomputing = recomputing
        self._device = device

    def forward(self, tensors: Tensors, tasks: Tasks) -> list[Tensor]:
        """From the inputs and sources. Backward will leave the weights' gradients in `tasks`."""
        instead = {node: deferring(node, tasks) for node in self._deferred} if torch.is_grad_enabled() else {}
        weights = [tensors[index] for index in self.parameters.values()]
        for unit in self._units:
            if unit.recomputed:
                activations: Activations = "offload" if self._recomputing.activations == "offload" else "recompute"
                run = functools.partial(_run, unit, instead, {index: tensors[index] for index in unit.changed})
                with resident(weights):
                    results = run_unit(activations, unit.buffers, run, *(tensors[index] for index in unit.inputs))
                tensors |= zip(unit.outputs, results, strict=True)
            else:
                unit.replay(tensors, instead)
        return [tensors[value.index] for value in self.outputs]

    @functools.cached_property
    def _deferred(self) -> list[Node]:
        return [node for node in self.nodes if deferrable(node)]

    @functools.cached_property
    def _units(self) -> list[_Unit]:
        units = []
        later = set(self.outputs)
        for key, run in reversed([(k, [*run]) for k, run in itertools.groupby(self.nodes, self._recomputing.unit_of)]):
            units.append(self._unit(run, later, key is not None))
            later = later | {value for node in run for value in node.inputs}
        return units[::-1]

    def _unit(self, nodes: Sequence[Node], later: set[Value], recomputed: bool) -> _Unit:
        made = {value for node in nodes for value in node.outputs}
        inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
        written = {value.storage for node in nodes for value in node.mutated} & {value.storage for value in inputs}
        names = [
            storage.source.name if storage.source and storage.source.kind == "buffer" else None for storage in written
        ]
        return _Unit(
            Replay(nodes, later, self._device),
            recomputed and None not in names,  # One that changes its input can't run twice.
            [value.index for value in inputs if value.storage not in written],
            [value.index for value in inputs if value.storage in written],
            sorted(value.index for value in made & later),
            [self._recomputing.buffers[name] for name in names if name],
        )


def _run(unit: _Unit, instead: Mapping[Node, Callable[..., Any]], changed: Tensors, *inputs: Tensor) -> list[Tensor]:
    tensors = changed | dict(zip(unit.inputs, inputs, strict=True))
    unit.replay(tensors, instead)
    return [tensors[index] for index in unit.outputs]


_OF_THE_DEVICE = (aten.to, torch_compat.to_copy(), aten.type_as, aten.contiguous, aten.clone)


class StagedGraph:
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
        levels = SplitPoints(Flow(graph), of_parameter)
        self._widens = widens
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

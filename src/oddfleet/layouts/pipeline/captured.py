"""Stages that are parts of a captured graph. Every step captures the loss anew, and finds the program for its graph.

They can be cut inside a block, and split backward into B and W. They pay for that with the time of the capture,
which a GPU's host spends while the GPU works, where it safely can.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from oddfleet.comm.transfer import Kinds, Message
from oddfleet.config.options import Pipeline
from oddfleet.config.profile import Profile
from oddfleet.data.batch import Batch
from oddfleet.data.loss import checked, propagate
from oddfleet.data.modes import derive_seed
from oddfleet.data.splitting import Level
from oddfleet.data.trees import map_leaves
from oddfleet.graph.capture import capture, profile_of
from oddfleet.graph.ir import Graph, Value, counted_work, is_value
from oddfleet.graph.speculation import Speculation
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.driver import Context, Driver
from oddfleet.layouts.pipeline.cost import Clocks, LevelCosts, Levels, storage_costs, timed, together
from oddfleet.layouts.pipeline.program import Chunk, Recomputing, StagedGraph, Tasks, deferrable
from oddfleet.layouts.pipeline.runtime import Flight, Staged, TiedWeights
from oddfleet.layouts.pipeline.split_points import Flow, SplitPoints, rank_parameters
from oddfleet.layouts.pipeline.stages import Stages
from oddfleet.state.buffers import buffer_slots
from oddfleet.timer import both_clocks

_KEPT_PROGRAMS = 64
_USUAL_MICROBATCHES = 4  # A graph that has read its samples is captured for each.

Check = Callable[[range, bool, bool], None]
"""Hears of a microbatch whether its loss calls `all_rows`, and whether a layer takes statistics. It may refuse."""


class _Captured(NamedTuple):
    samples: range
    graph: Graph
    """For its constants and plain results. The program may have been made from an earlier one with the same key."""
    program: StagedGraph
    device: torch.device

    @property
    def signature(self) -> int:
        return self.program.signature

    @property
    def changed_buffers(self) -> Collection[str]:
        return self.program.changed_buffers

    def parameters(self, chunk: int) -> Collection[str]:
        return self.program.chunks[chunk].parameters

    def kinds(self, chunk: int) -> Kinds:
        return self._on_the_wire(self.program.chunks[chunk].inputs)

    def forward(self, chunk: int, batch: Batch, arrived: Message, weight: Callable[[str], Tensor]) -> Flight:
        graph = self.graph
        part = self.program.chunks[chunk]
        tensors = graph.bind(batch, self.samples, self.device, part.sources)
        tensors |= {index: weight(name) for name, index in part.parameters.items()}
        parameters = [tensors[index] for index in part.parameters.values()]
        inputs = []
        for value, tensor in zip(part.inputs, arrived.tensors, strict=True):
            assert tensor is not None
            tensor = tensor.detach()
            if torch.is_grad_enabled() and value in part.differentiated:
                inputs.append(tensor.requires_grad_())
            tensors[value.index] = tensor.to(value.dtype, copy=value.storage.mutated)
        tasks: Tasks = []
        outputs = part.forward(tensors, tasks)

        input_kinds = self._on_the_wire([value for value in part.inputs if value in part.differentiated])
        if chunk + 1 == len(self.program.chunks):
            results = dict(zip(graph.results, outputs, strict=True))
            answer = map_leaves(lambda _, x: results[x] if is_value(x) else x, graph.result, "", is_value)
            outcome = checked(answer, len(self.samples))
            return Flight(outcome, inputs, [outcome.mean], input_kinds, [], tasks, parameters)
        learning = {value: x for value, x in zip(part.outputs, outputs, strict=True) if value in part.differentiated}
        output_kinds = self._on_the_wire(list(learning))
        return Flight(Message(outputs), inputs, list(learning.values()), input_kinds, output_kinds, tasks, parameters)

    def _on_the_wire(self, values: Sequence[Value]) -> Kinds:
        return [(value.shape, self.program.wire_dtype(value)) for value in values]


class CapturedStages:
    def __init__(self, options: Pipeline, context: Context, check: Check) -> None:
        model = context.objective.model
        slots = {slot.name: slot for slot in buffer_slots(model)}
        self._recomputing = Recomputing(options.activations, repeated_blocks(model), slots)
        self._context = context
        self._check = check
        self._programs: dict[Hashable, StagedGraph] = {}
        self.speculation = Speculation()

    def levels(self, driver: Driver, few: range, stages: int) -> Levels:
        context = self._context
        batch = driver.batch
        state = context.sharded_state
        flow = Flow(together(context.group, functools.partial(capture, context.objective, batch, few, 0)))
        of_parameter = context.group.exchange("the levels", rank_parameters(flow, state.parameters))[0]
        split_points = SplitPoints(flow, of_parameter)
        start = time.perf_counter()
        graph = capture(context.objective, batch, few, 0)
        capture_seconds = time.perf_counter() - start  # Only the second is as quick as a step's.

        def time_levels(many: range) -> dict[int, numpy.ndarray]:
            trials = {few: split_points}
            if len(many) > len(few):
                trials[many] = SplitPoints(Flow(capture(context.objective, batch, many, 0)), of_parameter)
            return self._time(batch, trials)

        return Levels(
            of_parameter,
            graph_costs(
                split_points, of_parameter, state.parameters, state.stored_bytes(), self._recomputing, len(few)
            ),
            functools.partial(_level_of, flow, of_parameter),
            time_levels,
            flow.graph.couples_samples,
            _takes_statistics(flow.graph),
            capture_seconds * (_USUAL_MICROBATCHES if graph.of_these_samples else 1),
        )

    def adopt(self, of_parameter: Mapping[str, int], stages: Stages) -> None:
        self._of_parameter = of_parameter
        self._stages = stages
        self._programs = {}

    def profile(self, driver: Driver) -> Profile:
        samples = driver.batch.first(2)
        return profile_of(capture(self._context.objective, driver.batch, samples, 0), driver.batch, samples)

    def microbatches(self, driver: Driver, parts: Sequence[range], seed: int) -> Sequence[Staged]:
        context = self._context
        batch = driver.batch
        self.speculation.begin(batch, driver.samples, self._situation(driver, len(parts)))
        found: list[_Captured] = []
        for samples in parts:
            if found and len(found[-1].samples) == len(samples) and not found[-1].graph.of_these_samples:
                found.append(found[-1]._replace(samples=samples))
                continue
            fresh = functools.partial(capture, context.objective, batch, samples)
            is_noisy = bool(found) and found[0].graph.draws_arrays
            if not is_noisy:
                graph = self.speculation.graph(len(samples), functools.partial(fresh, seed))
            if is_noisy or (graph.draws_arrays and samples.start):  # Its own noise, which no other microbatch has.
                graph = fresh(derive_seed(seed, samples.start))
            self._check(samples, graph.couples_samples, _takes_statistics(graph))
            found.append(_Captured(samples, graph, self._program(graph), self._context.group.device))
        return found

    def running(self, tied: TiedWeights) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _situation(self, driver: Driver, count: int) -> object:
        """What shapes the graphs of so many microbatches, or None where the last step's must not be assumed."""
        backprop = driver.backprop
        splitting = driver.terms.splitting
        # A wrong guess repeats the step, whose earlier batches would then meet the very change that it has missed.
        may_repeat = backprop and backprop.reads_late and backprop.is_first
        is_plain = splitting.level == Level.COUNTS and not driver.batch.has_lists
        if not (may_repeat and is_plain and self._context.group.device.type == "cuda"):
            return None
        model = self._context.objective.model
        return splitting, count, model.training, [parameter.requires_grad for parameter in model.parameters()]

    def _program(self, graph: Graph) -> StagedGraph:
        replica = self._context.replica
        program = self._programs.pop(graph.key, None)
        if program is None:
            types = {member.device.partition(":")[0] for member in replica.members}
            widens = len(types) > 1 and self._context.objective.autocast_dtype is not None
            program = StagedGraph(graph, self._of_parameter, self._stages, self._recomputing, replica.device, widens)
        self._programs[graph.key] = program
        if len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program

    def _time(self, batch: Batch, trials: Mapping[range, SplitPoints]) -> dict[int, numpy.ndarray]:
        """On made-up weights and inputs, so the model needs neither room nor values."""
        device = self._context.group.device
        keys = [[tuple(node.key for node in nodes) for nodes in levels.nodes] for levels in trials.values()]
        runs: dict[Hashable, Callable[[], Clocks]] = {}
        for (samples, levels), own in zip(trials.items(), keys, strict=True):
            for level, key in enumerate(own):
                if key not in runs:
                    chunk = Chunk(levels, slice(level, level + 1), False, self._recomputing, device)
                    runs[key] = functools.partial(_time, chunk, levels.flow.graph, batch, samples, device)
        return dict(zip(map(len, trials), timed(keys, runs), strict=True))


def _takes_statistics(graph: Graph) -> bool:
    norms = (node for node in graph.nodes if getattr(node.op, "__name__", "") == "batch_norm.default")
    return graph.shares_statistics or any(node.args[5] for node in norms)


def _level_of(flow: Flow, of_parameter: Mapping[str, int], module: str) -> int:
    """A module without parameters begins its stage at the next that has some."""
    nodes = flow.bound
    first = next((n for n, node in enumerate(nodes) if f"{node.module}.".startswith(f"{module}.")), len(nodes))
    own = [level for parameter, level in of_parameter.items() if parameter.startswith(f"{module}.")]
    later = (of_parameter[parameter] for node in nodes[first:] for parameter in flow.parameters[node])
    return min(own) if own else next(later, 0)


# What the levels of a graph cost.


def graph_costs(
    levels: SplitPoints,
    of_parameter: Mapping[str, int],
    parameters: Mapping[str, Tensor],
    stored_bytes: Mapping[str, int],
    recomputing: Recomputing,
    samples: int,
) -> LevelCosts:
    users = [{name for node in nodes for name in levels.flow.parameters[node]} for nodes in levels.nodes]
    stored, loans, gradients = storage_costs(of_parameter, users, parameters, stored_bytes)
    crossing = [
        sum(value.nbytes for value in values) if levels.can_cut_after(level) else None
        for level, values in enumerate(levels.crossing)
    ]
    held, kept = _activation_bytes(levels, recomputing)
    return LevelCosts(samples, _counted(levels, recomputing), stored, held, kept, crossing, loans, gradients)


def _counted(levels: SplitPoints, recomputing: Recomputing) -> numpy.ndarray:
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


def _activation_bytes(levels: SplitPoints, recomputing: Recomputing) -> tuple[list[int], list[int]]:
    """From F to B, and from B to W. The first counts every new tensor, though autograd lets go of some."""
    held = [0] * levels.count
    kept = [0] * levels.count
    counted_already = set()
    for level, nodes in enumerate(levels.nodes):
        for node in nodes:
            if levels.flow.differentiated.isdisjoint(node.outputs):
                continue
            values = node.outputs
            unit = recomputing.unit_of(node)
            if unit is not None:
                values = [v for v in node.inputs if v.node and recomputing.unit_of(v.node) != unit]
            for value in values:
                if value.storage not in counted_already and not value.storage.source:
                    counted_already.add(value.storage)
                    held[level] += value.nbytes
            x = deferrable(node)
            if x is not None:
                kept[level] += x.nbytes + node.outputs[0].nbytes
    return held, kept


def _time(chunk: Chunk, graph: Graph, batch: Batch, samples: range, device: torch.device) -> Clocks:
    parameters = [value for value in chunk.sources if value.index in chunk.parameters.values()]
    tensors = graph.bind(batch, samples, device, chunk.sources)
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

"""From a graph and the fleet to the `Chain` on which stages are chosen."""

import bisect
import itertools
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from oddfleet.data.batch import Batch
from oddfleet.data.loss import propagate
from oddfleet.graph.ir import Value, counted_work
from oddfleet.layouts.driver import Context
from oddfleet.layouts.pipeline.program import Chunk, Recomputing, Tasks, deferrable
from oddfleet.layouts.pipeline.split_points import SplitPoints
from oddfleet.layouts.pipeline.stages import Chain
from oddfleet.timer import both_clocks

# How long each level of a graph takes on this device.
#
# Levels that do the same are timed once, on made-up weights and inputs, so the model needs neither room nor values.

_ROUNDS = (3, 6)
_ENOUGH_SECONDS = 1  # Many slices of a scheduler, so that a shared core shows as a slow one.


class Trial(NamedTuple):
    """The levels of some samples' graph."""

    levels: SplitPoints
    batch: Batch
    samples: range


def counted(levels: SplitPoints, recomputing: Recomputing) -> numpy.ndarray:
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


def timed(trials: Sequence[Trial], recomputing: Recomputing, device: torch.device) -> list[numpy.ndarray]:
    """The seconds of F, B and W in each level of each trial. They take turns, so that noise slows them alike."""
    keys = [[tuple(node.key for node in nodes) for nodes in trial.levels.nodes] for trial in trials]
    chunks: dict[Hashable, tuple[Chunk, Trial]] = {}
    for trial, own in zip(trials, keys, strict=True):
        for level, key in enumerate(own):
            if key not in chunks:
                chunks[key] = Chunk(trial.levels, slice(level, level + 1), False, recomputing, device), trial
    rounds: list[numpy.ndarray] = []  # Each is [chunk, pass, clock].
    start = time.perf_counter()
    while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[1] and time.perf_counter() - start < _ENOUGH_SECONDS):
        rounds.append(numpy.array([_time(chunk, trial, device) for chunk, trial in chunks.values()]))
    # The fastest rounds give the proportions, and all but the first the pace.
    least = numpy.min(rounds, axis=0)[..., 1] + 1e-7
    seconds = dict(zip(chunks, least * numpy.mean(rounds[1:], axis=0)[..., 0].sum() / least.sum(), strict=True))
    return [numpy.array([seconds[key] for key in own]) for own in keys]


def _time(chunk: Chunk, trial: Trial, device: torch.device) -> list[tuple[float, float]]:
    parameters = [value for value in chunk.sources if value.index in chunk.parameters.values()]
    tensors = trial.levels.flow.graph.bind(trial.batch, trial.samples, device, chunk.sources)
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


_USABLE = 0.85  # Of a budget. The rest is for temporaries and fragmentation.
_LEAST_OVERHEAD = 0.01  # What a microbatch costs beside its samples, in samples of the smallest trial.
# Where shares are fixed nothing is measured, so that every run makes the same plan. Only the ratio of these matters.
_NOMINAL_FLOPS, _NOMINAL_BYTES_PER_SECOND = 1e11, 1e9


class LevelCosts:
    """The bytes of a graph's levels, for any number of samples. A forecast and a real plan both build on this."""

    def __init__(
        self,
        levels: SplitPoints,
        of_parameter: Mapping[str, int],
        parameters: Mapping[str, Tensor],
        stored_bytes: Mapping[str, int],
        recomputing: Recomputing,
        samples: int,
        starts: Sequence[int] | None = None,
    ) -> None:
        """The graph is that of so many `samples`. With `starts`, the levels from each to the next count as one."""
        self._starts = starts or range(levels.count)
        self._samples = samples
        self._stored = self.merged(_level_bytes(levels, of_parameter, parameters, stored_bytes))
        self._held, self._kept = map(self.merged, _activation_bytes(levels, recomputing))
        crossing = crossing_bytes(levels)
        self._crossing = [crossing[stop - 1] for stop in [*self._starts[1:], levels.count]]
        self._loans = [
            [self.place_of(owner), self.place_of(user), size_bytes]
            for owner, user, size_bytes in _loans(levels, of_parameter, parameters)
        ]

    def place_of(self, level: int) -> int:
        return bisect.bisect_right(self._starts, level) - 1

    def merged(self, by_level: "numpy.typing.ArrayLike") -> numpy.ndarray:
        return numpy.add.reduceat(numpy.asarray(by_level, dtype=float), self._starts)

    def chain(
        self,
        samples: int,
        seconds: Sequence[numpy.ndarray],
        overheads: list[float],
        latencies: numpy.ndarray,
        rates: numpy.ndarray,
        budgets: list[float],
    ) -> Chain:
        """On some ranks. `seconds` has each one's [level, pass], and the links are [source, target]."""
        scale = samples / self._samples
        return Chain(
            samples,
            [each.tolist() for each in seconds],
            overheads,
            self._stored.tolist(),
            (scale * self._held).tolist(),
            (scale * self._kept).tolist(),
            [size_bytes and scale * size_bytes for size_bytes in self._crossing],
            latencies.tolist(),
            rates.tolist(),
            budgets,
            self._loans,
        )


def crossing_bytes(levels: SplitPoints) -> list[int | None]:
    """What a cut after each level would send, if one is possible."""
    return [
        sum(value.nbytes for value in values) if levels.can_cut_after(level) else None
        for level, values in enumerate(levels.crossing)
    ]


def make_chain(
    context: Context, trials: Sequence[Trial], samples: int, of_parameter: Mapping[str, int], recomputing: Recomputing
) -> Chain:
    """For `samples` samples, from trials of fewer, the smaller first. The slowest replica counts."""
    group = context.group
    size = context.replica.size
    levels = trials[0].levels
    scale = samples / len(trials[0].samples)
    latencies = numpy.zeros((size, size))
    rates = numpy.full((size, size), _NOMINAL_BYTES_PER_SECOND)
    if context.shares or size == 1:
        speeds = [sum(shares) or 1 for shares in context.by_place(context.shares or [1] * group.size)]
        seconds = [counted(levels, recomputing) * scale / (speed * _NOMINAL_FLOPS) for speed in speeds]
        overheads = [0.0] * size
    else:
        reports = group.exchange("the times of the levels", _measure(context, trials, samples, recomputing))
        slowest = [
            max(some, key=lambda report: numpy.sum(report[0])) for some in (reports[p::size] for p in range(size))
        ]
        seconds = [numpy.array(report[0]) for report in slowest]
        # A difference of two timings is noisy, and as a fraction it is much the same on all devices of one type.
        types = [member.device.partition(":")[0] for member in group.members]
        overheads = [min(r[1] for r, other in zip(reports, types, strict=True) if other == own) for own in types[:size]]
        for a, b in itertools.combinations(range(size), 2):
            link = context.probe.link(a, b).as_staged()
            latencies[a, b] = latencies[b, a] = link.latency_seconds
            rates[a, b] = rates[b, a] = link.bytes_per_second
    costs = LevelCosts(
        levels,
        of_parameter,
        context.sharded_state.parameters,
        context.sharded_state.stored_bytes(),
        recomputing,
        len(trials[0].samples),
    )
    budgets = [_USABLE * min(budgets) for budgets in context.by_place(context.budgets)]
    chain = costs.chain(samples, seconds, overheads, latencies, rates, budgets)
    return Chain(**group.exchange("the costs of the levels", vars(chain) if group.rank == 0 else None)[0])


def _measure(context: Context, trials: Sequence[Trial], samples: int, recomputing: Recomputing) -> list[object]:
    """Each level's seconds for `samples` samples, and what a microbatch adds to them."""
    context.group.exchange("the start of the timing")  # Ranks that share cores must be timed at the same moment.
    try:
        times = timed(trials, recomputing, context.group.device)
    except (
        RuntimeError,
        IndexError,
        ValueError,
    ):  # An operator may refuse made-up inputs. The first steps set it right.
        times = [counted(trial.levels, recomputing) / _NOMINAL_FLOPS for trial in trials]
    (few, many) = (len(trials[0].samples), len(trials[-1].samples))
    (short, long) = (times[0].sum(), times[-1].sum())
    per_sample = (long - short) / (many - few) if many > few else long / many
    per_sample = min(max(per_sample, 0.02 * long / many), long / many)
    fixed = max(long - many * per_sample, _LEAST_OVERHEAD * few * per_sample)
    return [(times[-1] * samples * per_sample / long).tolist(), float(fixed / (samples * per_sample))]


def _level_bytes(
    levels: SplitPoints,
    of_parameter: Mapping[str, int],
    parameters: Mapping[str, Tensor],
    stored_bytes: Mapping[str, int],
) -> list[float]:
    """What each level stores, with its copies of other levels' weights."""
    stored = [0.0] * levels.count
    for name, size_bytes in stored_bytes.items():
        stored[of_parameter[name]] += size_bytes
    for level, nodes in enumerate(levels.nodes):
        borrowed = {name for node in nodes for name in levels.flow.parameters[node] if of_parameter[name] != level}
        stored[level] += sum(parameters[name].nbytes * (1 + parameters[name].requires_grad) for name in borrowed)
    return stored


def _loans(levels: SplitPoints, of_parameter: Mapping[str, int], parameters: Mapping[str, Tensor]) -> list[list[int]]:
    """As `Chain` has them. A weight is priced for its last user, and a frozen one is sent only once."""
    last_users = {
        name: level for level, nodes in enumerate(levels.nodes) for n in nodes for name in levels.flow.parameters[n]
    }
    return [
        [of_parameter[name], level, parameters[name].nbytes]
        for name, level in sorted(last_users.items())
        if level != of_parameter[name] and parameters[name].requires_grad
    ]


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

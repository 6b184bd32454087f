"""From a graph and the fleet to the `Chain` on which stages are chosen."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

import numpy
from torch import Tensor

from oddfleet.layouts.context import Context
from oddfleet.layouts.pipeline.chunk import Recomputing
from oddfleet.layouts.pipeline.deferred import deferrable
from oddfleet.layouts.pipeline.levels import Levels
from oddfleet.layouts.pipeline.timing import Sample, counted, timed
from oddfleet.spec.stages import Chain

_USABLE = 0.85  # Of a budget. The rest is for temporaries and fragmentation.
_LEAST_OVERHEAD = 0.01  # What a microbatch costs beside its rows, in rows of the smallest sample.
# Where shares are fixed nothing is measured, so that every run makes the same plan. Only the ratio of these matters.
_NOMINAL_FLOPS, _NOMINAL_BYTES_PER_SECOND = 1e11, 1e9


class LevelCosts:
    """The bytes of a graph's levels, for any number of rows. A forecast and a real plan both build on this."""

    def __init__(
        self,
        levels: Levels,
        of_parameter: Mapping[str, int],
        parameters: Mapping[str, Tensor],
        stored_bytes: Mapping[str, int],
        recomputing: Recomputing,
        rows: int,
        starts: Sequence[int] | None = None,
    ) -> None:
        """The graph is that of so many `rows`. With `starts`, the levels from each to the next count as one."""
        self._starts = starts or range(levels.count)
        self._rows = rows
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
        rows: int,
        seconds: Sequence[numpy.ndarray],
        overheads: list[float],
        latencies: numpy.ndarray,
        rates: numpy.ndarray,
        budgets: list[float],
    ) -> Chain:
        """On some ranks. `seconds` has each one's [level, pass], and the links are [source, target]."""
        scale = rows / self._rows
        return Chain(
            rows,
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


def crossing_bytes(levels: Levels) -> list[int | None]:
    """What a cut after each level would send, if one is possible."""
    return [
        sum(value.nbytes for value in values) if levels.can_cut_after(level) else None
        for level, values in enumerate(levels.crossing)
    ]


def make_chain(
    context: Context, samples: Sequence[Sample], rows: int, of_parameter: Mapping[str, int], recomputing: Recomputing
) -> Chain:
    """For `rows` rows, from samples of fewer, the smaller first. The slowest replica counts."""
    group, size, levels = context.group, context.replica.size, samples[0].levels
    scale = rows / len(samples[0].rows)
    latencies, rates = numpy.zeros((size, size)), numpy.full((size, size), _NOMINAL_BYTES_PER_SECOND)
    if context.shares or size == 1:
        speeds = [sum(shares) or 1 for shares in context.by_place(context.shares or [1] * group.size)]
        seconds = [counted(levels, recomputing) * scale / (speed * _NOMINAL_FLOPS) for speed in speeds]
        overheads = [0.0] * size
    else:
        reports = group.exchange("the times of the levels", _measure(context, samples, rows, recomputing))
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
    holdings = context.holdings
    costs = LevelCosts(
        levels, of_parameter, holdings.parameters, holdings.stored_bytes(), recomputing, len(samples[0].rows)
    )
    budgets = [_USABLE * min(budgets) for budgets in context.by_place(context.budgets)]
    chain = costs.chain(rows, seconds, overheads, latencies, rates, budgets)
    return Chain(**group.exchange("the costs of the levels", vars(chain) if group.rank == 0 else None)[0])


def _measure(context: Context, samples: Sequence[Sample], rows: int, recomputing: Recomputing) -> list[object]:
    """Each level's seconds for `rows` rows, and what a microbatch adds to them."""
    context.group.exchange("the start of the timing")  # Ranks that share cores must be timed at the same moment.
    try:
        times = timed(samples, recomputing, context.group.device)
    except (
        RuntimeError,
        IndexError,
        ValueError,
    ):  # An operator may refuse made-up inputs. The first steps set it right.
        times = [counted(sample.levels, recomputing) / _NOMINAL_FLOPS for sample in samples]
    (few, many), (short, long) = (len(samples[0].rows), len(samples[-1].rows)), (times[0].sum(), times[-1].sum())
    per_row = (long - short) / (many - few) if many > few else long / many
    per_row = min(max(per_row, 0.02 * long / many), long / many)
    fixed = max(long - many * per_row, _LEAST_OVERHEAD * few * per_row)
    return [(times[-1] * rows * per_row / long).tolist(), float(fixed / (rows * per_row))]


def _level_bytes(
    levels: Levels, of_parameter: Mapping[str, int], parameters: Mapping[str, Tensor], stored_bytes: Mapping[str, int]
) -> list[float]:
    """What each level stores, with its copies of other levels' weights."""
    stored = [0.0] * levels.count
    for name, size_bytes in stored_bytes.items():
        stored[of_parameter[name]] += size_bytes
    for level, nodes in enumerate(levels.nodes):
        borrowed = {name for node in nodes for name in levels.flow.parameters[node] if of_parameter[name] != level}
        stored[level] += sum(parameters[name].nbytes * (1 + parameters[name].requires_grad) for name in borrowed)
    return stored


def _loans(levels: Levels, of_parameter: Mapping[str, int], parameters: Mapping[str, Tensor]) -> list[list[int]]:
    """As `Chain` has them. A weight is priced for its last user, and a frozen one is sent only once."""
    last_users = {
        name: level for level, nodes in enumerate(levels.nodes) for n in nodes for name in levels.flow.parameters[n]
    }
    return [
        [of_parameter[name], level, parameters[name].nbytes]
        for name, level in sorted(last_users.items())
        if level != of_parameter[name] and parameters[name].requires_grad
    ]


def _activation_bytes(levels: Levels, recomputing: Recomputing) -> tuple[list[int], list[int]]:
    """From F to B, and from B to W. The first counts every new tensor, though autograd lets go of some."""
    held, kept = [0] * levels.count, [0] * levels.count
    counted_already = set()
    for level, nodes in enumerate(levels.nodes):
        for node in nodes:
            if levels.flow.differentiated.isdisjoint(node.outputs):
                continue
            values = node.outputs
            if (unit := recomputing.unit_of(node)) is not None:
                values = [v for v in node.inputs if v.node and recomputing.unit_of(v.node) != unit]
            for value in values:
                if value.storage not in counted_already and not value.storage.source:
                    counted_already.add(value.storage)
                    held[level] += value.nbytes
            if (x := deferrable(node)) is not None:
                kept[level] += x.nbytes + node.outputs[0].nbytes
    return held, kept

"""From a model's levels and the fleet to the `Chain` on which stages are chosen, for either kind of stages."""

import bisect
import itertools
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.config.errors import NoGraph
from oddfleet.layouts.driver import Context
from oddfleet.layouts.pipeline.stages import Chain
from oddfleet.layouts.spmd.problem import FLOPS_PER_BYTE

_ROUNDS = (3, 6)
_ENOUGH_SECONDS = 1  # Many slices of a scheduler, so that a shared core shows as a slow one.
_USABLE = 0.85  # Of a budget. The rest is for temporaries and fragmentation.
_READS = 3  # Of a weight in a microbatch: forward, backward, and a copy into the form that a kernel wants.
_LEAST_OVERHEAD = 0.01  # What a microbatch costs beside its samples, in samples of the smallest trial.
# Where shares are fixed nothing is measured, so that every run makes the same plan. Only the ratio of these matters.
_NOMINAL_FLOPS, _NOMINAL_BYTES_PER_SECOND = 1e11, 1e9


@dataclass(frozen=True)
class LevelCosts:
    """What each level does and holds for so many samples. A forecast and a real plan both build on this."""

    samples: int
    work: numpy.ndarray
    """[level, pass], counted and not timed."""
    stored_bytes: Sequence[float]
    held_bytes: Sequence[float]
    """From F to B."""
    kept_bytes: Sequence[float]
    """From B to W."""
    crossing_bytes: Sequence[float | None]
    """What a cut after each would send, if one is possible."""
    loans: list[list[int]]

    def merged(self, starts: Sequence[int]) -> "LevelCosts":
        """With the levels from each start to the next as one."""
        work, stored, held, kept = (
            numpy.add.reduceat(numpy.asarray(by_level, dtype=float), starts)
            for by_level in (self.work, self.stored_bytes, self.held_bytes, self.kept_bytes)
        )
        crossing = [self.crossing_bytes[stop - 1] for stop in [*starts[1:], len(self.work)]]
        loans = [[*(bisect.bisect_right(starts, x) - 1 for x in levels), size] for *levels, size in self.loans]
        return LevelCosts(self.samples, work, stored.tolist(), held.tolist(), kept.tolist(), crossing, loans)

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
        scale = samples / self.samples
        return Chain(
            samples,
            [each.tolist() for each in seconds],
            overheads,
            list(self.stored_bytes),
            [scale * size_bytes for size_bytes in self.held_bytes],
            [scale * size_bytes for size_bytes in self.kept_bytes],
            [size_bytes and scale * size_bytes for size_bytes in self.crossing_bytes],
            latencies.tolist(),
            rates.tolist(),
            budgets,
            self.loans,
        )


def storage_costs(
    of_parameter: Mapping[str, int],
    users: Sequence[Collection[str]],
    parameters: Mapping[str, Tensor],
    stored_bytes: Mapping[str, int],
) -> tuple[list[float], list[list[int]]]:
    """From the parameters that each level uses: what it stores, with its copies of others' weights, and the loans.

    A loan is priced for its last user. A frozen weight is sent only once, so it makes none.
    """
    stored = [0.0] * len(users)
    for name, size_bytes in stored_bytes.items():
        stored[of_parameter[name]] += size_bytes
    last_users = {}
    for level, names in enumerate(users):
        for name in (name for name in names if of_parameter[name] != level):
            stored[level] += parameters[name].nbytes * (1 + parameters[name].requires_grad)
            last_users[name] = level
    trained = [name for name in sorted(last_users) if parameters[name].requires_grad]
    return stored, [[of_parameter[name], last_users[name], parameters[name].nbytes] for name in trained]


Clocks = Sequence[tuple[float, float]]
"""Of F, B and W, each by the wall and by this process's own clock."""


def timed(keys: Sequence[Sequence[Hashable]], runs: Mapping[Hashable, Callable[[], Clocks]]) -> list[numpy.ndarray]:
    """The seconds of each level of each trial. Levels with one key are timed once, and all take turns."""
    rounds: list[numpy.ndarray] = []  # Each is [key, pass, clock].
    start = time.perf_counter()
    while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[1] and time.perf_counter() - start < _ENOUGH_SECONDS):
        rounds.append(numpy.array([run() for run in runs.values()]))
    # The fastest rounds give the proportions, and all but the first the pace.
    least = numpy.min(rounds, axis=0)[..., 1] + 1e-7
    seconds = dict(zip(runs, least * numpy.mean(rounds[1:], axis=0)[..., 0].sum() / least.sum(), strict=True))
    return [numpy.array([seconds[key] for key in own]) for own in keys]


class Levels(NamedTuple):
    """A model as one kind of stages sees it: a chain of levels, between which it may be cut."""

    of_parameter: dict[str, int]
    costs: LevelCosts
    level_of: Callable[[str], int]
    """Where a stage begins that is to begin with the module of this name."""
    time: Callable[[], Mapping[int, numpy.ndarray]]
    """For one or two numbers of samples, the smaller first: the seconds of F, B and W in each level."""
    couples_samples: bool
    takes_statistics: bool
    """Whether a microbatch's samples affect each other, through BatchNorm or a balance loss."""
    step_seconds: float = 0
    """What a step costs beside its passes."""


def make_chain(context: Context, levels: Levels, samples: int) -> Chain:
    """For so many samples. The slowest replica counts."""
    group = context.group
    size = context.replica.size
    costs = levels.costs
    latencies = numpy.zeros((size, size))
    rates = numpy.full((size, size), _NOMINAL_BYTES_PER_SECOND)
    if context.shares or size == 1:
        speeds = [sum(shares) or 1 for shares in context.by_place(context.shares or [1] * group.size)]
        seconds = [costs.work * samples / costs.samples / (speed * _NOMINAL_FLOPS) for speed in speeds]
        overheads = [0.0] * size
    else:
        reports = group.exchange("the times of the levels", _measure(context, levels, samples))
        slowest = [
            max(some, key=lambda report: numpy.sum(report[0])) for some in (reports[p::size] for p in range(size))
        ]
        seconds = [numpy.array(report[0]) for report in slowest]
        # A difference of two timings is noisy, and as a fraction it is much the same on all devices of one type.
        types = [member.device.partition(":")[0] for member in group.members]
        overheads = [min(r[1] for r, other in zip(reports, types, strict=True) if other == own) for own in types[:size]]
        # Made-up weights stay in the caches, so no timing shows that each microbatch reads the real ones from memory.
        weight_bytes = sum(parameter.nbytes for parameter in context.sharded_state.parameters.values())
        reading = _READS * weight_bytes * FLOPS_PER_BYTE / (costs.work.sum() * samples / costs.samples)
        overheads = [max(overhead, reading) for overhead in overheads]
        for a, b in itertools.combinations(range(size), 2):
            link = context.probe.link(a, b).as_staged()
            latencies[a, b] = latencies[b, a] = link.latency_seconds
            rates[a, b] = rates[b, a] = link.bytes_per_second
    budgets = [_USABLE * min(budgets) for budgets in context.by_place(context.budgets)]
    chain = costs.chain(samples, seconds, overheads, latencies, rates, budgets)
    return Chain(**group.exchange("the costs of the levels", vars(chain) if group.rank == 0 else None)[0])


def _measure(context: Context, levels: Levels, samples: int) -> list[object]:
    """Each level's seconds for `samples` samples, and what a microbatch adds to them."""
    context.group.exchange("the start of the timing")  # Ranks that share cores must be timed at the same moment.
    try:
        times = levels.time()
    except (RuntimeError, IndexError, ValueError):
        # An operator may refuse made-up inputs. The first steps set it right.
        times = {levels.costs.samples: levels.costs.work / _NOMINAL_FLOPS}
    (few, many) = (min(times), max(times))
    (short, long) = (times[few].sum(), times[many].sum())
    per_sample = (long - short) / (many - few) if many > few else long / many
    per_sample = min(max(per_sample, 0.02 * long / many), long / many)
    fixed = max(long - many * per_sample, _LEAST_OVERHEAD * few * per_sample)
    return [(times[many] * samples * per_sample / long).tolist(), float(fixed / (samples * per_sample))]


T = TypeVar("T")


def together(group: Group, attempt: Callable[[], T]) -> T:
    """If it raises `NoGraph` on any rank, all raise that, and can go on to another kind of stages."""
    try:
        result = attempt()
    except NoGraph as error:
        group.exchange("the way to cut the model", str(error))
        raise
    if refusal := next(filter(None, group.exchange("the way to cut the model", None)), None):
        raise NoGraph(refusal)
    return result

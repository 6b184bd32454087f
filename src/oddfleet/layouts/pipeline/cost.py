"""From a model's levels and the fleet to the `Chain` on which stages are chosen, for either kind of stages."""

import bisect
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.config.errors import NoGraph
from oddfleet.config.options import Groups
from oddfleet.layouts.driver import Context
from oddfleet.layouts.pipeline.stages import Chain
from oddfleet.layouts.spmd.problem import FLOPS_PER_BYTE

_ROUNDS = (3, 6)
_ENOUGH_SECONDS = 0.7  # Many slices of a scheduler, so that a shared core shows as a slow one.
_USABLE = 0.85  # Of a budget. The rest is for temporaries and fragmentation.
_PEAK_OVER_HELD = 3  # A level that is timed has its inputs and its gradients too.
_MOST_TIMED_BYTES = 1e9
_READS = 3  # Of a weight in a microbatch: forward, backward, and a copy into the form that a kernel wants.
_LEAST_OVERHEAD = 0.01  # What a microbatch costs beside its samples, in samples of the smallest trial.
# Where shares are fixed nothing is measured, so that every run makes the same plan. Only the ratio of these matters.
_NOMINAL_FLOPS, _NOMINAL_BYTES_PER_SECOND = 1e11, 1e9
_NO_SHARE = 1e-9  # The speed of a rank that is to do nothing.

Replicas = Sequence[tuple[int, ...]]
"""The workers of some replicas that are laid out alike."""


class Shape(NamedTuple):
    """Of some replicas that are laid out alike."""

    replicas: Replicas
    groups: Groups
    """By their places in a replica. A rank that is in none has no stage."""
    cuts: list[str]
    """The user's, if any."""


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
    gradient_bytes: Sequence[float]

    def merged(self, starts: Sequence[int]) -> "LevelCosts":
        """With the levels from each start to the next as one."""
        work, stored, held, kept, gradients = (
            numpy.add.reduceat(numpy.asarray(by_level, dtype=float), starts)
            for by_level in (self.work, self.stored_bytes, self.held_bytes, self.kept_bytes, self.gradient_bytes)
        )
        crossing = [self.crossing_bytes[stop - 1] for stop in [*starts[1:], len(self.work)]]
        loans = [[*(bisect.bisect_right(starts, x) - 1 for x in levels), size] for *levels, size in self.loans]
        return LevelCosts(
            self.samples, work, stored.tolist(), held.tolist(), kept.tolist(), crossing, loans, gradients.tolist()
        )

    def chain(
        self,
        samples: int,
        seconds: Sequence[numpy.ndarray],
        overheads: list[float],
        latencies: numpy.ndarray,
        rates: numpy.ndarray,
        budgets: list[float],
        start_seconds: Sequence[float] = (),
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
            list(self.gradient_bytes),
            list(start_seconds),
        )


def storage_costs(
    of_parameter: Mapping[str, int],
    users: Sequence[Collection[str]],
    parameters: Mapping[str, Tensor],
    stored_bytes: Mapping[str, int],
) -> tuple[list[float], list[list[int]], list[float]]:
    """From each level's parameters: what it stores with its copies of others' weights, the loans, and its gradients.

    A loan is priced for its last user. A frozen weight is sent only once, so it makes none.
    """
    stored = [0.0] * len(users)
    gradients = [0.0] * len(users)
    for name, size_bytes in stored_bytes.items():
        stored[of_parameter[name]] += size_bytes
        gradients[of_parameter[name]] += parameters[name].nbytes * parameters[name].requires_grad
    last_users = {}
    for level, names in enumerate(users):
        for name in (name for name in names if of_parameter[name] != level):
            stored[level] += parameters[name].nbytes * (1 + parameters[name].requires_grad)
            last_users[name] = level
    trained = [name for name in sorted(last_users) if parameters[name].requires_grad]
    return stored, [[of_parameter[name], last_users[name], parameters[name].nbytes] for name in trained], gradients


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
    time: Callable[[range], Mapping[int, numpy.ndarray]]
    """The seconds of F, B and W in each level, by number of samples: its own, and these if they are more."""
    couples_samples: bool
    takes_statistics: bool
    """Whether a microbatch's samples affect each other, through BatchNorm or a balance loss."""
    start_seconds: float = 0
    """What a step costs before its passes."""


def rates_between(groups: Groups, direct: numpy.ndarray, staged: numpy.ndarray) -> numpy.ndarray:
    """The bytes a second that a chain counts on, from those of each pair as a sync sends, and as a pipeline does.

    Several pairs send from one group to the next at once. That helps where the way through the host is the limit, and
    not where the link is, which they may share.
    """
    rates = staged.copy()
    for one, other in itertools.product(groups, repeat=2):
        pairs = numpy.ix_(one, other)
        side_by_side = math.inf if one == other else min(len(one), len(other))
        rates[pairs] = numpy.maximum(numpy.minimum(direct[pairs], staged[pairs] * side_by_side), staged[pairs])
    return rates


def is_timed(context: Context) -> bool:
    return not context.shares and len(context.replicas) < context.group.size


def make_chains(context: Context, levels: Levels, samples: int, many: range, shapes: Sequence[Shape]) -> list[Chain]:
    """For so many samples, one for each set of replicas that are laid out alike. The slowest of a set counts.

    Beside those of the levels, `many` samples are timed.
    """
    group = context.group
    costs = levels.costs
    if is_timed(context):
        reports = group.exchange("the times of the levels", _measure(context, levels, samples, many))
        seconds = [numpy.array(report[0]) for report in reports]
        # A difference of two timings is noisy, and as a fraction it is much the same on all devices of one type.
        types = [member.device.partition(":")[0] for member in group.members]
        overheads = [min(r[1] for r, other in zip(reports, types, strict=True) if other == own) for own in types]
        # Made-up weights stay in the caches, so no timing shows that each microbatch reads the real ones from memory.
        weight_bytes = sum(parameter.nbytes for parameter in context.sharded_state.parameters.values())
        reading = _READS * weight_bytes * FLOPS_PER_BYTE / (costs.work.sum() * samples / costs.samples)
        overheads = [max(overhead, float(reading)) for overhead in overheads]

    def chain(replicas: Replicas, groups: Groups) -> Chain:
        places = list(zip(*replicas, strict=True))
        latencies = numpy.zeros((len(places), len(places)))
        rates = numpy.full_like(latencies, _NOMINAL_BYTES_PER_SECOND)
        budgets = [_USABLE * min(context.budgets[rank] for rank in ranks) for ranks in places]
        if not is_timed(context):
            shares = context.shares or [1] * group.size
            speeds = [sum(shares[rank] for rank in ranks) or _NO_SHARE for ranks in places]
            speeds = speeds if max(speeds) > _NO_SHARE else [1] * len(places)
            counted = [costs.work * samples / costs.samples / (speed * _NOMINAL_FLOPS) for speed in speeds]
            return costs.chain(samples, counted, [0.0] * len(places), latencies, rates, budgets)
        direct = rates.copy()
        for (a, source), (b, target) in itertools.combinations(enumerate(replicas[0]), 2):
            link = context.probe.link(source, target)
            staged = link.as_staged()
            direct[a, b] = direct[b, a] = link.bytes_per_second
            latencies[a, b] = latencies[b, a] = staged.latency_seconds
            rates[a, b] = rates[b, a] = staged.bytes_per_second
        slowest = [max((seconds[rank] for rank in ranks), key=numpy.sum) for ranks in places]
        starts = [max(reports[rank][2] for rank in ranks) for ranks in places]
        own = [overheads[rank] for rank in replicas[0]]
        return costs.chain(samples, slowest, own, latencies, rates_between(groups, direct, rates), budgets, starts)

    mine = [dataclasses.asdict(chain(shape.replicas, shape.groups)) for shape in shapes]
    return [Chain(**fields) for fields in group.exchange("the costs of the levels", None if group.rank else mine)[0]]


def _measure(context: Context, levels: Levels, samples: int, timed_samples: range) -> list[object]:
    """Each level's seconds for `samples` samples, what a microbatch adds to them, and what a step does."""
    context.group.exchange("the start of the timing")  # Ranks that share cores must be timed at the same moment.
    costs = levels.costs
    held_bytes = sum(shard.tensor.nbytes for shard in context.sharded_state.shards)
    room_bytes = _USABLE * context.budgets[context.group.rank] - held_bytes - max(costs.stored_bytes)
    level_bytes = _PEAK_OVER_HELD * max(map(sum, zip(costs.held_bytes, costs.kept_bytes, strict=True))) / costs.samples
    fitting = int(max(min(room_bytes, _MOST_TIMED_BYTES), 0) / (level_bytes or 1))
    try:
        times = levels.time(timed_samples[:fitting])
    except (RuntimeError, IndexError, ValueError):
        # An operator may refuse made-up inputs. The first steps set it right.
        times = {costs.samples: costs.work / _NOMINAL_FLOPS}
    (few, many) = (min(times), max(times))
    (short, long) = (times[few].sum(), times[many].sum())
    per_sample = (long - short) / (many - few) if many > few else long / many
    per_sample = min(max(per_sample, 0.02 * long / many), long / many)
    fixed = max(long - many * per_sample, _LEAST_OVERHEAD * few * per_sample)
    return [
        (times[many] * samples * per_sample / long).tolist(),
        float(fixed / (samples * per_sample)),
        levels.start_seconds,
    ]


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

"""Choosing a pipeline's stages: the order of the devices, the cuts, and the number of microbatches.

A model is a chain of levels, each the operators around one use of new parameters. For each order of the devices, a
dynamic program finds the cuts with the least bottleneck, be that a device or a link. The simulator then picks among
the best orders and the numbers of microbatches.
"""

import bisect
import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy

from oddfleet.config.errors import Error
from oddfleet.config.units import format_bytes
from oddfleet.layouts.pipeline.schedule import PassCosts, Schedule, chunk_devices, simulate
from oddfleet.layouts.pipeline.schedule_search import bounded_seconds, make_schedule

_MICROBATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MOST_SIMULATED = 512  # Stages times microbatches. Beyond that a bound is close enough, and far quicker.
_ALL_ORDERS, _SIMULATED_ORDERS = 4, 3
_EXPOSED = 0.1  # About this part of a cut's transfers is not hidden: the first, the last, and the copying of all.
_DOUBT = 0.15
_UNEQUAL = 0.01  # What microbatches of two sizes cost: a second capture, and a schedule that fits neither.
_WORTH_MORE = 0.995  # More microbatches, or another order, must gain more than noise.


@dataclass(frozen=True)
class Chain:
    """What each level costs. Seconds, and all bytes but the stored ones, are for `samples` samples."""

    rows: int
    seconds: list[list[list[float]]]
    """By rank and level: F, B and W."""
    overhead: list[float]
    """By rank: what every microbatch adds to its seconds, as a fraction of them."""
    stored_bytes: list[float]
    held_bytes: list[float]
    kept_bytes: list[float]
    crossing_bytes: list[float | None]
    """From each level to the next. None where no cut can be."""
    latency_seconds: list[list[float]]
    """From each rank to each."""
    bytes_per_second: list[list[float]]
    budgets: list[float]
    loans: list[list[int]] = dataclasses.field(default_factory=list)
    """Tied weights, by the name that plans store. For each trained one: its two levels, and its bytes."""

    def scaled(self, factors: Sequence[float]) -> "Chain":
        """With each rank slower by its factor."""
        seconds = [
            (numpy.array(levels) * factor).tolist() for levels, factor in zip(self.seconds, factors, strict=True)
        ]
        return dataclasses.replace(self, seconds=seconds)


@dataclass(frozen=True)
class Stages:
    kind: str
    order: tuple[int, ...]
    """The ranks, from the first stage."""
    cuts: tuple[int, ...]
    """The first level of each chunk but the first."""
    microbatches: int = 1
    warmup: int | None = None

    @property
    def ranks(self) -> list[int]:
        """Of each chunk."""
        return [self.order[device] for device in chunk_devices(self.kind, len(self.order))]

    def levels(self, count: int) -> list[slice]:
        """Of each chunk."""
        return [slice(*edges) for edges in itertools.pairwise([0, *self.cuts, count])]


def choose_stages(
    chain: Chain,
    wanted: Stages,
    any_order: bool,
    any_cuts: bool,
    microbatches: Sequence[int],
    to_beat: float = math.inf,
) -> tuple[Stages, float]:
    """The fastest, with its seconds. What may not be chosen freely is as in `wanted`.

    Those that are clearly slower than `to_beat` are compared by a bound, and not simulated.
    """
    found = []
    for order in _orders(chain, wanted.order) if any_order else [wanted.order]:
        stages = dataclasses.replace(wanted, order=order)
        seconds, cuts = _best_cuts(chain, stages) if any_cuts else (0.0, wanted.cuts)
        if seconds < math.inf and min(_rooms(chain, stages := dataclasses.replace(stages, cuts=cuts))) >= 0:
            found.append((seconds, stages))
    if not found:
        raise Error(_no_room(chain, wanted, any_cuts))
    best = found[0][1]
    least = math.inf
    for _, stages in sorted(found, key=lambda each: each[0])[:_SIMULATED_ORDERS]:
        for count in microbatches:
            candidate = dataclasses.replace(stages, microbatches=count)
            seconds = likely_seconds(chain, candidate, to_beat)
            if seconds < _WORTH_MORE * least:
                best = candidate
                least = seconds
    return (best, least) if least < math.inf else (dataclasses.replace(best, microbatches=microbatches[-1]), least)


def likely_seconds(chain: Chain, stages: Stages, to_beat: float = math.inf) -> float:
    """The mean if the first or the last rank is a little slower than measured.

    A slow first stage hides any bubble, so a plan made for exact speeds would often take too few microbatches.
    """
    ends = dict.fromkeys((stages.order[0], stages.order[-1]))
    seconds = [step_seconds(chain, stages, {rank: 1 + _DOUBT}, to_beat * (1 + _DOUBT)) for rank in ends]
    return sum(seconds) / len(seconds) * (1 + _UNEQUAL * (chain.rows % stages.microbatches > 0))


def microbatch_counts(fewest: int, most: int, stages: int) -> list[int]:
    most = max(min(most, max(64, 8 * stages)), fewest)
    return sorted({min(max(count, fewest), most) for count in _MICROBATCHES})


def peak_bytes(chain: Chain, stages: Stages) -> list[float]:
    """Of each rank, with its activations."""
    costs = costs_of(chain, stages, stages.microbatches)
    peaks = [0.0] * len(chain.budgets)
    held = [min(room, stages.microbatches * one) for room, one in zip(costs.memory, costs.held, strict=False)]
    if len(stages.ranks) * stages.microbatches <= _MOST_SIMULATED:
        held = list(simulate(schedule_for(chain, stages, stages.microbatches, 1, 1), costs).peaks)
    for rank, room, activations in zip(stages.order, costs.memory, held, strict=True):
        peaks[rank] = chain.budgets[rank] - room + activations
    return peaks


def step_seconds(
    chain: Chain, stages: Stages, slowness: Mapping[int, float] | None = None, rough_above: float = math.inf
) -> float:
    """Infinite if the activations don't fit."""
    costs = costs_of(chain, stages, stages.microbatches)
    factors = [(slowness or {}).get(rank, 1) for rank in stages.ranks]
    forward, backward, weight = (
        tuple(map(operator.mul, seconds, factors)) for seconds in (costs.forward, costs.backward, costs.weight)
    )
    costs = dataclasses.replace(costs, forward=forward, backward=backward, weight=weight)
    if stages.kind == "auto":
        bound = bounded_seconds(stages.microbatches, costs) + _lending_seconds(chain, stages)
        if len(stages.ranks) * stages.microbatches > _MOST_SIMULATED or bound > rough_above:
            return bound
    try:
        timeline = simulate(
            make_schedule(stages.kind, len(stages.order), stages.microbatches, costs, stages.warmup), costs
        )
    except Error:
        return math.inf
    return timeline.seconds + _lending_seconds(chain, stages) if timeline.fits else math.inf


def _lending_seconds(chain: Chain, stages: Stages) -> float:
    """A tied weight holds up the first microbatch on its way to another stage, and its gradient follows the last."""
    seconds = 0.0
    ranks = stages.ranks
    for *levels, size_bytes in chain.loans:
        owner, user = (ranks[bisect.bisect_right(stages.cuts, level)] for level in levels)
        if owner != user:
            seconds += 2 * size_bytes / _rate(chain, owner, user) + chain.latency_seconds[owner][user]
    return seconds


def schedule_for(chain: Chain, stages: Stages, count: int, size: float, room: float) -> Schedule:
    """For `count` microbatches that are `size` times the chain's samples in all, in this part of the free memory."""
    costs = costs_of(chain, stages, count, size)
    least = [
        sum(max(pair) for rank, *pair in zip(stages.ranks, costs.held, costs.kept, strict=True) if rank == device)
        for device in stages.order
    ]
    # Estimates are rough, so one microbatch is always tried.
    memory = tuple(max(room * most, one) for most, one in zip(costs.memory, least, strict=True))
    costs = dataclasses.replace(costs, memory=(math.inf,) * len(memory) if stages.warmup else memory)
    return make_schedule(stages.kind, len(stages.order), count, costs, stages.warmup)


def costs_of(chain: Chain, stages: Stages, count: int, size: float = 1) -> PassCosts:
    ranks = stages.ranks
    levels = stages.levels(len(chain.stored_bytes))
    part = size / count
    passes = [
        [sum(level[kind] for level in chain.seconds[rank][some]) * (part + chain.overhead[rank]) for kind in range(3)]
        for rank, some in zip(ranks, levels, strict=True)
    ]
    pairs = list(itertools.pairwise(ranks))
    occupied = [
        part * (chain.crossing_bytes[cut - 1] or 0) / _rate(chain, a, b)
        for cut, (a, b) in zip(stages.cuts, pairs, strict=True)
    ]
    forward, backward, weight = zip(*passes, strict=True)
    return PassCosts(
        forward,
        backward,
        weight,
        delay=tuple(busy + chain.latency_seconds[a][b] for busy, (a, b) in zip(occupied, pairs, strict=True)),
        occupied=tuple(occupied),
        held=tuple(part * sum(chain.held_bytes[some]) for some in levels),
        kept=tuple(part * sum(chain.kept_bytes[some]) for some in levels),
        memory=tuple(_rooms(chain, stages)),
    )


def busy_seconds(chain: Chain, stages: Stages, count: int, size: float = 1) -> dict[int, float]:
    """Of each rank that has a stage."""
    costs = costs_of(chain, stages, count, size)
    busy = dict.fromkeys(stages.order, 0.0)
    for rank, *passes in zip(stages.ranks, costs.forward, costs.backward, costs.weight, strict=True):
        busy[rank] += count * sum(passes)
    return busy


def _rooms(chain: Chain, stages: Stages) -> list[float]:
    """What each device has left for activations."""
    rooms = {rank: chain.budgets[rank] for rank in stages.order}
    for rank, some in zip(stages.ranks, stages.levels(len(chain.stored_bytes)), strict=True):
        rooms[rank] -= sum(chain.stored_bytes[some])
    return list(rooms.values())


def _rate(chain: Chain, a: int, b: int) -> float:
    return math.inf if a == b else min(chain.bytes_per_second[a][b], chain.bytes_per_second[b][a])


def _orders(chain: Chain, ranks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if len(ranks) <= _ALL_ORDERS:
        yield from itertools.permutations(ranks)
        return
    for first in (ranks[0], max(ranks, key=lambda rank: chain.budgets[rank])):
        order = [first]  # Always on to the nearest, which keeps the ranks of a host together.
        while rest := [rank for rank in ranks if rank not in order]:
            order.append(max(rest, key=lambda rank: _rate(chain, order[-1], rank)))
        yield from (tuple(order), tuple(reversed(order)))
    yield ranks


def _best_cuts(chain: Chain, stages: Stages) -> tuple[float, tuple[int, ...]]:
    """Where a device has two chunks, each gets half of its time and memory."""
    ranks = stages.ranks
    count = len(chain.stored_bytes)
    crossing = numpy.array([0, *(math.inf if size is None else size for size in chain.crossing_bytes)])
    too_few = numpy.isfinite(crossing[1:]).sum() < len(ranks)
    ranks, turns = (ranks[: len(stages.order)], 1) if too_few else (ranks, len(ranks) // len(stages.order))

    def between(values: Sequence[float]) -> numpy.ndarray:
        sums = numpy.concatenate([[0], numpy.cumsum(values)])
        return numpy.asarray(sums[None, :] - sums[:, None])  # [first level, end]

    stored = between(chain.stored_bytes)
    one_sample = between(chain.held_bytes) / chain.rows
    empty = numpy.tril(numpy.ones((count + 1, count + 1), dtype=bool))
    least = numpy.array([0, *[math.inf] * count])
    starts = []
    coming = numpy.zeros(count + 1)
    for chunk, rank in enumerate(ranks):
        rate = _rate(chain, rank, ranks[chunk + 1]) if chunk + 1 < len(ranks) else math.inf
        leaving = numpy.where(numpy.isfinite(crossing), numpy.nan_to_num(crossing, posinf=0) * turns / rate, math.inf)
        own = turns * between([sum(level) for level in chain.seconds[rank]])
        seconds = numpy.maximum(own + _EXPOSED * (coming[:, None] + leaving[None, :]), leaving[None, :])
        # A stage needs its weights, and a sample for each stage from it on, or else those wait for it.
        needed_bytes = turns * (stored + one_sample * (len(ranks) - chunk))
        seconds = seconds * numpy.where(needed_bytes > chain.budgets[rank], len(ranks), 1)
        seconds[empty | (turns * (stored + one_sample) > chain.budgets[rank])] = math.inf
        # The small sum settles the cuts that the bottleneck leaves free.
        options = numpy.maximum(least[:, None], seconds) + 1e-3 * seconds
        least = options.min(0)
        coming = leaving
        starts.append(options.argmin(0))
    edges = [count]
    for start in reversed(starts[1:]):
        edges.insert(0, int(start[edges[0]]))
    return float(least[count]), (*edges[:-1], *[count] * (len(stages.ranks) - len(ranks)))


def _no_room(chain: Chain, stages: Stages, any_cuts: bool) -> str:
    needed_bytes = sum(chain.stored_bytes) + sum(chain.held_bytes) / chain.rows
    budgets = " + ".join(format_bytes(chain.budgets[rank]) for rank in stages.order)
    return (
        f"The model doesn't fit in a pipeline{'' if any_cuts else ' with these cuts'}. With gradients, optimizer state "
        f"and one row it needs {format_bytes(needed_bytes)}, of which {format_bytes(max(chain.stored_bytes))} can't be "
        f"cut, and the ranks have {budgets}. Add a rank, raise memory, train fewer parameters, or use the "
        "layout sharded."
    )

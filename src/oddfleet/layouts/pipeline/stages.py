"""Choosing a pipeline's stages: the order of the devices, the cuts, and the number of microbatches.

A model is a chain of levels, each the operators around one use of new parameters. For each order of the devices, a
dynamic program finds the cuts with the least bottleneck, be that a device or a link. The simulator then picks among
the best orders and the numbers of microbatches. While cuts are chosen, the ranks of one stage count as one device.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import ArrayLike

from oddfleet.config.errors import Error, NoRoom
from oddfleet.config.options import SCHEDULES, Groups
from oddfleet.config.units import format_bytes
from oddfleet.layouts.pipeline.routing import Member, deal, rough_seconds, route_passes
from oddfleet.layouts.pipeline.schedule import Action, PassCosts, Simulation, chunk_devices, simulate
from oddfleet.layouts.pipeline.schedule_search import bounded_seconds, make_schedule

_MICROBATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MOST_SIMULATED = 512  # Stages times microbatches. Beyond that a bound is close enough, and far quicker.
_ALL_ORDERS, _SIMULATED_ORDERS = 4, 3
_SIMULATED = 6  # Pairs of an order and a number of microbatches.
_EXPOSED = 0.1  # About this part of a cut's transfers is not hidden: the first, the last, and the copying of all.
_EXPOSED_SUM = 0.5  # Of a stage's sum of gradients. The rest travels during its last passes.
_MOST_REFINED = 4  # Stages. With more, one level more or less on a stage is of little account.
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
    gradient_bytes: list[float] = dataclasses.field(default_factory=list)
    """By level. The ranks of a stage sum them."""
    start_seconds: list[float] = dataclasses.field(default_factory=list)
    """By rank: before its first pass, to capture the loss."""
    compression: list[list[float]] = dataclasses.field(default_factory=list)
    """From each rank to each: by how much activations shrink on the way, if any do."""

    def sent_bytes(self, stages: "Stages") -> list[float]:
        """Across each cut, one way."""
        pairs = zip(stages.cuts, itertools.pairwise(stages.ranks), strict=True)
        return [(self.crossing_bytes[cut - 1] or 0) / self.shrinking(a, b) for cut, (a, b) in pairs]

    def shrinking(self, source: int, target: int) -> float:
        return self.compression[source][target] if self.compression else 1

    def without_a_graph(self, starts: Collection[int]) -> "Chain":
        """As stages without a graph would have it, which begin only at these levels, and run B and W as one."""
        return dataclasses.replace(
            self,
            seconds=[[[f, b + w, 0] for f, b, w in levels] for levels in self.seconds],
            kept_bytes=[0] * len(self.kept_bytes),
            crossing_bytes=[
                size if level in starts or level == len(self.crossing_bytes) else None
                for level, size in enumerate(self.crossing_bytes, start=1)
            ],
            start_seconds=[],
        )

    @functools.cached_property
    def totals(self) -> list[list[list[float]]]:
        """By rank: the seconds of F, B and W before each level, and after the last."""
        return [numpy.cumsum([[0, 0, 0], *levels], axis=0).tolist() for levels in self.seconds]

    @functools.cached_property
    def _pools(self) -> dict[Groups, "Chain"]:
        return {}

    def pooled(self, groups: Groups) -> "Chain":
        """With each group's first rank as fast as the whole group, as small as its smallest, and as far as any."""
        if groups and groups not in self._pools:
            seconds, overhead, budgets = list(self.seconds), list(self.overhead), list(self.budgets)
            latencies, rates = numpy.array(self.latency_seconds), numpy.array(self.bytes_per_second)
            for group in groups:
                first = group[0]
                seconds[first] = (numpy.array(self.seconds[first]) / self.slowness(group)[0]).tolist()
                overhead[first] = max(self.overhead[rank] for rank in group)
                budgets[first] = min(self.budgets[rank] for rank in group)
            for one, other in itertools.permutations(groups, 2):
                latencies[one[0], other[0]] = max(self.latency_seconds[a][b] for a in one for b in other)
                rates[one[0], other[0]] = min(self.bytes_per_second[a][b] for a in one for b in other)
            links = {"latency_seconds": latencies.tolist(), "bytes_per_second": rates.tolist()}
            self._pools[groups] = dataclasses.replace(
                self, seconds=seconds, overhead=overhead, budgets=budgets, **links
            )
        return self._pools.get(groups, self)

    def slowness(self, group: Sequence[int]) -> list[float]:
        """The time that each rank takes for a batch, over that which they take together."""
        wholes = [sum(self.totals[rank][-1]) for rank in group]
        speed = sum(1 / seconds for seconds in wholes)
        return [seconds * speed for seconds in wholes]

    def summing_pace(self, group: Sequence[int]) -> float:
        """The seconds in which the ranks of a stage sum a byte of gradients."""
        ring = zip(group, [*group[1:], group[0]], strict=True)
        return 2 * (len(group) - 1) / len(group) / min(_rate(self, a, b) for a, b in ring)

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
    groups: Groups = ()
    """If any stage has several ranks: those of each, in any order of the stages. `order` has each group's first."""

    @classmethod
    def on(cls, groups: Groups, kind: str, cuts: tuple[int, ...], warmup: int | None) -> "Stages":
        has_groups = any(len(group) > 1 for group in groups)
        return cls(kind, tuple(group[0] for group in groups), cuts, warmup=warmup, groups=groups if has_groups else ())

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Stages":
        tuples = {name: tuple(fields[name]) for name in ("order", "cuts")}
        return cls(**{**fields, **tuples, "groups": tuple(map(tuple, fields.get("groups", ())))})

    def members(self, first: int) -> tuple[int, ...]:
        """The ranks of that one's stage."""
        return next((group for group in self.groups if group[0] == first), (first,))

    @property
    def workers(self) -> list[int]:
        """All ranks, stage after stage."""
        return [rank for first in self.order for rank in self.members(first)]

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

    Only the few with the best bounds are simulated, and none that is clearly slower than `to_beat`.
    """
    found = []
    for order in _orders(chain.pooled(wanted.groups), wanted.order) if any_order else [wanted.order]:
        stages = dataclasses.replace(wanted, order=order)
        seconds, cuts = _best_cuts(chain, stages) if any_cuts else (0.0, wanted.cuts)
        if seconds < math.inf and min(_rooms(chain, stages := dataclasses.replace(stages, cuts=cuts))) >= 0:
            found.append((seconds, stages))
    if not found:
        raise NoRoom(_no_room(chain, wanted, any_cuts))
    orders = [stages for _, stages in sorted(found, key=lambda each: each[0])[: _SIMULATED_ORDERS if to_beat else 1]]
    candidates = [dataclasses.replace(stages, microbatches=count) for stages in orders for count in microbatches]
    bounds = [likely_seconds(chain, stages, 0) for stages in candidates]
    simulated = sorted(range(len(candidates)), key=bounds.__getitem__)[:_SIMULATED]
    best = orders[0]
    least = math.inf
    for number in sorted(simulated):  # Fewer microbatches first.
        if bounds[number] < _WORTH_MORE * least:
            seconds = likely_seconds(chain, candidates[number], to_beat) if to_beat else bounds[number]
            if seconds < _WORTH_MORE * least:
                best = candidates[number]
                least = seconds
    if least == math.inf:
        return dataclasses.replace(best, microbatches=microbatches[-1]), least
    if any_cuts and len(best.order) <= _MOST_REFINED and least < to_beat * (1 + _DOUBT):
        return _refined(chain, best, least)
    return best, least


def may_fold(stages: Stages) -> bool:
    """Whether `folded` would try."""
    return stages.kind == "auto" and not stages.warmup and 1 < len(stages.order) <= _MOST_REFINED


def folded(chain: Chain, stages: Stages, any_order: bool, microbatches: Sequence[int]) -> Stages:
    """These stages, or `zb-v` if that is faster. Its first rank has both ends of the model, so a weight that ties them
    stays where it is. That costs the activations a second way across each link.
    """
    if may_fold(stages) and _lending_seconds(chain, stages):
        with contextlib.suppress(NoRoom):
            v, seconds = choose_stages(chain, dataclasses.replace(stages, kind="zb-v"), any_order, True, microbatches)
            if seconds < _WORTH_MORE * likely_seconds(chain, stages):
                return v
    return stages


def _refined(chain: Chain, stages: Stages, seconds: float) -> tuple[Stages, float]:
    """Equal loads are not the best, since the later stages start late. So each cut tries its neighbours.

    Where a rank has two chunks, only their sum counts. Those cuts may have far to go, and try until none gains.
    """
    start = stages
    for number, cut in enumerate(stages.cuts):
        edges = [0, *stages.cuts, len(chain.stored_bytes)]
        sizes = {level: chain.crossing_bytes[level - 1] for level in range(edges[number] + 1, edges[number + 2])}
        cheap = [level for level, size in sizes.items() if size is not None and size <= 2 * (sizes.get(cut) or 0)]
        for level in [*[x for x in cheap if x < cut][-2:], *[x for x in cheap if x > cut][:2]]:
            moved = dataclasses.replace(stages, cuts=(*stages.cuts[:number], level, *stages.cuts[number + 1 :]))
            if min(_rooms(chain, moved)) >= 0 and (then := likely_seconds(chain, moved)) < _WORTH_MORE * seconds:
                stages, seconds = moved, then
    goes_on = stages != start and len(stages.ranks) > len(stages.order)
    return _refined(chain, stages, seconds) if goes_on else (stages, seconds)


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


def peak_bytes(chain: Chain, stages: Stages, *, is_rough: bool = False) -> list[float]:
    """Of each rank, with its activations."""
    costs = costs_of(chain, stages, stages.microbatches)
    members = [member for stage in _members(chain, stages) for member in stage]
    one_each = [one for one, first in zip(costs.held, stages.order, strict=False) for _ in stages.members(first)]
    held = [
        min(member.memory, math.ceil(stages.microbatches / member.slowness) * one)
        for member, one in zip(members, one_each, strict=True)
    ]
    if len(stages.ranks) * stages.microbatches <= _MOST_SIMULATED and not is_rough:
        held = list(timetable(chain, stages, stages.microbatches, 1, 1).timeline.peaks)
    peaks = [0.0] * len(chain.budgets)
    for rank, member, activations in zip(stages.workers, members, held, strict=True):
        peaks[rank] = chain.budgets[rank] - member.memory + activations
    return peaks


def step_seconds(
    chain: Chain, stages: Stages, slowness: Mapping[int, float] | None = None, rough_above: float = math.inf
) -> float:
    """Infinite if the activations don't fit."""
    count = stages.microbatches
    costs = costs_of(chain, stages, count)
    factors = [(slowness or {}).get(rank, 1) for rank in stages.ranks]
    forward, backward, weight = (
        tuple(map(operator.mul, seconds, factors)) for seconds in (costs.forward, costs.backward, costs.weight)
    )
    costs = dataclasses.replace(costs, forward=forward, backward=backward, weight=weight)
    members = _members(chain, stages)
    sums = zip(summing_seconds(chain, stages), stages.order, strict=True)
    # The next step begins only once the first stage has heard of each other's end.
    tails = [_EXPOSED_SUM * seconds + chain.latency_seconds[first][stages.order[0]] for seconds, first in sums]
    besides = _lending_seconds(chain, stages) + _starting_seconds(chain, stages, costs)
    if stages.kind == "auto":
        together = tuple(sum(member.memory for member in stage) for stage in members)
        bound = bounded_seconds(count, dataclasses.replace(costs, memory=together)) + besides
        if stages.groups:
            fits = all(max(pair) <= room for *pair, room in zip(costs.held, costs.kept, costs.memory, strict=True))
            bound += rough_seconds(members, count, costs) + tails[0] if fits else math.inf
        if len(stages.workers) * count > _MOST_SIMULATED or bound > rough_above:
            return bound
    try:
        timeline = _timetable(stages, count, costs, members).timeline
    except Error:
        return math.inf
    tails = [seconds for seconds, stage in zip(tails, members, strict=True) for _ in stage]
    ends = (passes[-1].end + tail for passes, tail in zip(timeline.passes, tails, strict=True) if passes)
    return max(ends) + besides if timeline.fits else math.inf


def summing_seconds(chain: Chain, stages: Stages) -> list[float]:
    """Of each stage's gradients, among its ranks."""
    seconds = dict.fromkeys(stages.order, 0.0)
    for first, some in zip(stages.ranks, stages.levels(len(chain.stored_bytes)), strict=True) if stages.groups else ():
        seconds[first] += sum(chain.gradient_bytes[some]) * chain.summing_pace(stages.members(first))
    return list(seconds.values())


def _starting_seconds(chain: Chain, stages: Stages, costs: PassCosts) -> float:
    """A later stage captures while it waits for its first microbatch."""
    arrivals = itertools.accumulate(map(operator.add, costs.forward, costs.delay), initial=0)
    starts = (max(chain.start_seconds[rank] for rank in stages.members(first)) for first in stages.order)
    return max(map(operator.sub, starts, arrivals)) if chain.start_seconds else 0


def _lending_seconds(chain: Chain, stages: Stages) -> float:
    """A tied weight holds up the first microbatch on its way to another stage, and its gradient follows the last."""
    seconds = 0.0
    ranks = stages.ranks
    for *levels, size_bytes in chain.loans:
        owner, user = (ranks[bisect.bisect_right(stages.cuts, level)] for level in levels)
        if owner != user:
            copies = len(stages.members(user))
            seconds += 2 * copies * size_bytes / _rate(chain, owner, user) + chain.latency_seconds[owner][user]
    return seconds


@dataclass(frozen=True)
class Timetable:
    workers: Sequence[int]
    timeline: Simulation
    """With the passes of each of those."""
    joined: bool
    """Whether B and W are one pass."""

    def order_of(self, rank: int) -> list[Action]:
        return [each.action for each in self.timeline.passes[self.workers.index(rank)]] if rank in self.workers else []

    @functools.cached_property
    def routes(self) -> dict[tuple[int, int], int]:
        """The rank that runs each chunk for each microbatch."""
        by_rank = zip(self.workers, self.timeline.passes, strict=True)
        return {(each.action.chunk, each.action.microbatch): rank for rank, passes in by_rank for each in passes}


def timetable(chain: Chain, stages: Stages, count: int, size: float, room: float) -> Timetable:
    """For `count` microbatches that are `size` times the chain's samples in all, in this part of the free memory."""
    costs = costs_of(chain, stages, count, size)
    members = []
    for first, stage in zip(stages.order, _members(chain, stages), strict=True):
        # Estimates are rough, so one microbatch is always tried.
        one = sum(max(pair) for rank, *pair in zip(stages.ranks, costs.held, costs.kept, strict=True) if rank == first)
        members.append([x._replace(memory=math.inf if stages.warmup else max(room * x.memory, one)) for x in stage])
    memory = tuple(min(member.memory for member in stage) for stage in members)
    return _timetable(stages, count, dataclasses.replace(costs, memory=memory), members)


def _timetable(stages: Stages, count: int, costs: PassCosts, members: Sequence[Sequence[Member]]) -> Timetable:
    if stages.groups and stages.kind == "auto" and not stages.warmup:
        return Timetable(stages.workers, route_passes(members, count, costs), False)
    warmup = stages.warmup
    if stages.groups and stages.kind in SCHEDULES and stages.kind != "gpipe":  # Every rank needs a microbatch.
        warmup = warmup or len(stages.workers) * (1 if stages.kind in ("1f1b", "zb-h1") else 2)
    schedule = make_schedule(stages.kind, len(stages.order), count, costs, warmup)
    timeline = route_passes(members, count, costs, schedule) if stages.groups else simulate(schedule, costs)
    return Timetable(stages.workers, timeline, schedule.joined)


def _members(chain: Chain, stages: Stages) -> list[list[Member]]:
    """Of each stage."""
    found = []
    for first, room in zip(stages.order, _rooms(chain, stages), strict=True):
        group = stages.members(first)
        stored_bytes = min(chain.budgets[rank] for rank in group) - room
        paces = zip(group, chain.slowness(group), strict=True)
        found.append([Member(slowness, chain.budgets[rank] - stored_bytes) for rank, slowness in paces])
    return found


def costs_of(chain: Chain, stages: Stages, count: int, size: float = 1) -> PassCosts:
    """The ranks of a stage count as one device."""
    chain = chain.pooled(stages.groups)
    ranks = stages.ranks
    levels = stages.levels(len(chain.stored_bytes))
    part = size / count
    passes = []
    for rank, some in zip(ranks, levels, strict=True):
        before, after = chain.totals[rank][some.start], chain.totals[rank][some.stop]
        passes.append([(after[kind] - before[kind]) * (part + chain.overhead[rank]) for kind in range(3)])
    pairs = list(itertools.pairwise(ranks))
    occupied = [part * sent / _rate(chain, *pair) for sent, pair in zip(chain.sent_bytes(stages), pairs, strict=True)]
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
    busy = dict.fromkeys(stages.workers, 0.0)
    members = dict(zip(stages.order, _members(chain, stages), strict=True))
    for first, *passes in zip(stages.ranks, costs.forward, costs.backward, costs.weight, strict=True):
        route = deal(members[first], count)
        for number, (rank, member) in enumerate(zip(stages.members(first), members[first], strict=True)):
            busy[rank] += route.count(number) * member.slowness * sum(passes)
    return busy


def _rooms(chain: Chain, stages: Stages) -> list[float]:
    """What the smallest rank of each stage has left for activations."""
    rooms = {first: min(chain.budgets[rank] for rank in stages.members(first)) for first in stages.order}
    for rank, some in zip(stages.ranks, stages.levels(len(chain.stored_bytes)), strict=True):
        rooms[rank] -= sum(chain.stored_bytes[some])
    return list(rooms.values())


def _rate(chain: Chain, a: int, b: int) -> float:
    return math.inf if a == b else min(chain.bytes_per_second[a][b], chain.bytes_per_second[b][a])


def _orders(chain: Chain, ranks: tuple[int, ...]) -> list[tuple[int, ...]]:
    """One of each set that differs only in ranks that are alike."""
    distinct: dict[Hashable, tuple[int, ...]] = {}
    for order in _plausible_orders(chain, ranks):
        devices = [(*chain.totals[rank][-1], chain.budgets[rank]) for rank in order]
        distinct.setdefault((*devices, *(_rate(chain, a, b) for a, b in itertools.pairwise(order))), order)
    return list(distinct.values())


def _plausible_orders(chain: Chain, ranks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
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
    summing_paces = {first: chain.summing_pace(stages.members(first)) for first in stages.order}
    chain = chain.pooled(stages.groups)
    ranks = stages.ranks
    count = len(chain.stored_bytes)
    crossing = numpy.array([0, *(math.inf if size is None else size for size in chain.crossing_bytes)])
    too_few = numpy.isfinite(crossing[1:]).sum() < len(ranks)
    ranks, turns = (ranks[: len(stages.order)], 1) if too_few else (ranks, len(ranks) // len(stages.order))

    def between(values: ArrayLike) -> numpy.ndarray:
        sums = numpy.concatenate([[0], numpy.cumsum(values)])
        return numpy.asarray(sums[None, :] - sums[:, None])  # [first level, end]

    stored = between(chain.stored_bytes)
    one_sample = between(chain.held_bytes) / chain.rows
    empty = numpy.tril(numpy.ones((count + 1, count + 1), dtype=bool))
    least = numpy.array([0, *[math.inf] * count])
    starts = []
    coming = numpy.zeros(count + 1)
    for chunk, rank in enumerate(ranks):
        following = ranks[min(chunk + 1, len(ranks) - 1)]
        rate = _rate(chain, rank, following) * chain.shrinking(rank, following)
        leaving = numpy.where(numpy.isfinite(crossing), numpy.nan_to_num(crossing, posinf=0) * turns / rate, math.inf)
        own = turns * between(numpy.sum(chain.seconds[rank], axis=1))
        if summing_paces[rank]:
            own += between(chain.gradient_bytes) * summing_paces[rank] * _EXPOSED_SUM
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

"""Planning a pipeline: from the user's options and the first batch, and again as speeds change."""

import contextlib
import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

from torch import nn

from oddfleet.config.errors import Error, NoRoom
from oddfleet.config.options import SCHEDULES, Groups, Pipeline, order_text
from oddfleet.config.profile import Profile
from oddfleet.config.units import format_bytes, format_names, format_table
from oddfleet.layouts.driver import Context, Driver
from oddfleet.layouts.pipeline.cost import LevelCosts, Levels, Replicas, Shape, is_timed, make_chains
from oddfleet.layouts.pipeline.dataflow import units_of
from oddfleet.layouts.pipeline.quantization import compression
from oddfleet.layouts.pipeline.runtime import Staged, TiedWeights
from oddfleet.layouts.pipeline.schedule import check_written, chunk_devices
from oddfleet.layouts.pipeline.stages import (
    Chain,
    Stages,
    busy_seconds,
    choose_stages,
    folded,
    likely_seconds,
    microbatch_counts,
    step_seconds,
)
from oddfleet.layouts.rebalancing import PaceWindow, pays_off

# What the user asked of a pipeline, checked against the fleet and the model.


def read_shapes(options: Pipeline, model: nn.Module, ranks: int, shares: Sequence[float] | None) -> list[Shape]:
    """For so many workers."""
    replicas = options.replicas_among(ranks)
    if options.are_unlike:
        kinds: list[tuple[Replicas, Groups]] = [
            ([own], tuple(tuple(map(own.index, group)) for group in groups))
            for own, groups in zip(replicas, options.listed_groups(), strict=True)
        ]
    else:
        kinds = [(replicas, _read_order(options, replicas, shares))]
    cuts = options.cuts.split(":") if options.cuts else [""] * len(kinds)
    if len(cuts) != len(kinds):
        raise Error(
            f"The option cuts is '{options.cuts}', and order lists {len(kinds)} replica{'s' * (len(kinds) > 1)}. Give "
            "each its own, with colons between, and nothing for one whose cuts are to be chosen."
        )
    for _, groups in kinds if options.schedule not in SCHEDULES else ():
        count = check_written(options.schedule, len(groups))
        if options.warmup or options.microbatches not in (None, count):
            raise Error(f"The schedule has its own warm-up, and {count} microbatches. Leave those two options out.")
    return [Shape(*kind, _read_cuts(options, own, model, len(kind[1]))) for kind, own in zip(kinds, cuts, strict=True)]


def _read_order(options: Pipeline, replicas: Replicas, shares: Sequence[float] | None) -> Groups:
    places = list(zip(*replicas, strict=True))
    working = [place for place, ranks in enumerate(places) if not shares or any(shares[rank] for rank in ranks)]
    if not options.order:
        return tuple((place,) for place in working)
    (groups,) = options.listed_groups()
    listed = sum(groups, ())
    if sorted(listed) != (list(range(len(places))) if options.has_groups else working) or any(
        set(group).isdisjoint(working) for group in groups
    ):
        raise Error(
            f"The option order is '{options.order}'. List each rank of a replica that has a share once, from the first "
            f"stage on, as in order={'/'.join(map(str, reversed(working)))}. Where a plus joins the ranks of one "
            "stage, list all ranks, and give every stage a share."
        )
    return groups


def _read_cuts(options: Pipeline, text: str, model: nn.Module, stages: int) -> list[str]:
    names = [name.strip() for name in text.split("/")] if text.strip() else []
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name] if names else []
    for name in names:
        if name not in modules:
            near = [other for other in modules if other.endswith(f".{name}")]
            near = near or [other for other in modules if other.count(".") == name.count(".")] or modules
            raise Error(
                f"The option cuts names '{name}', which is no module of the model. It has {format_names(near, 8)}. "
                "Name one of those, or leave cuts out to have them chosen."
            )
    if names and len(names) != (needed := len(chunk_devices(options.schedule, stages)) - 1):
        raise Error(
            f"The option cuts names {len(names)} modules, and {options.schedule} on {stages} "
            f"{'stages' if options.has_groups else 'ranks'} needs {needed}. Name the module at which each chunk but "
            "the first begins, or leave cuts out to have them chosen."
        )
    return names


def _levels_of_cuts(names: list[str], levels: Levels) -> tuple[int, ...]:
    cuts = [levels.level_of(name) for name in names]
    for name, (before, cut) in zip(names, itertools.pairwise([0, *cuts]), strict=True):
        if cut <= before:
            raise Error(
                f"The cut at {name} leaves a stage with no parameters of its own. Name modules in the order in which "
                "they run, with a layer between any two, or leave cuts out to have them chosen."
            )
    return tuple(cuts)


def check_stage_count(costs: LevelCosts, stages: int) -> None:
    most = 1 + sum(size_bytes is not None for size_bytes in costs.crossing_bytes[:-1])
    if most < stages:
        raise Error(
            f"This model can be cut into {most} stage{'s' * (most > 1)} at most, since each needs parameters of its "
            f"own, and {stages} are asked for. Use the layout data or sharded, the option replicas, or "
            "shares of 0 for some ranks."
        )


_SETTLING_STEPS = 4  # The first is slow for reasons of its own.
_WINDOW_STEPS = 6
_DRIFT = 1.1
_CLEAR_DELAY = 1.15  # A smaller one may be an error of the first timing.
_MOST_UNTIMED = 3  # What a microbatch may turn out to cost beside its samples, over what was timed.
_GAIN_A_MOVE, _PAYBACK_STEPS = 0.04, 50


@dataclasses.dataclass
class StagePlan:
    """A pipeline's plan: made from the first batch, and made again when the devices' speeds turn out otherwise."""

    of_parameter: dict[str, int]
    """Each one's level."""
    chain: Chain
    stages: Stages
    microbatch_counts: list[int]
    """Those that may be chosen."""
    any_order: bool
    any_cuts: bool
    is_eager: bool = False
    """Whether its stages do without a graph."""
    is_rough: dataclasses.InitVar[bool] = False
    """Whether a bound will do for its seconds."""

    def __post_init__(self, is_rough: bool) -> None:
        self._rough_above = 0 if is_rough else math.inf
        self._slowness = PaceWindow(_WINDOW_STEPS)
        self._steps = 0
        self._describe()

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        chain = Chain(**state["chain"])
        counts = state["microbatch_counts"]
        flags = {name: state[name] for name in ("any_order", "any_cuts", "is_eager") if name in state}
        return cls(state["of_parameter"], chain, Stages.from_json(state["stages"]), counts, **flags)

    def decided_options(self) -> dict[str, Any]:
        """With these and each rank's share of the work, a pipeline that measures nothing comes out alike."""
        stages = self.stages
        is_usual = list(stages.order) == sorted(stages.order) and not stages.groups
        order = "" if is_usual else order_text([tuple(map(stages.members, stages.order))])
        decided = {"schedule": stages.kind, "microbatches": stages.microbatches, "order": order}
        return decided | ({"stages": "eager"} if self.is_eager else {})

    def rank_of_levels(self, stages: Stages) -> list[int]:
        """The first rank of each one's stage."""
        count = len(self.chain.stored_bytes)
        return [rank for rank, some in zip(stages.ranks, stages.levels(count), strict=True) for _ in range(count)[some]]

    def follow(self, seconds: Sequence[float], count: int, size: float) -> bool:
        """Take in each rank's busy seconds in a step of `count` microbatches. Returns whether the plan changed."""
        expected = busy_seconds(self.chain, self.stages, count, size)
        self._steps = self._steps + 1
        if self._steps == 1:
            return False
        self._slowness.add([took / expected[rank] if expected.get(rank) else 1 for rank, took in enumerate(seconds)])
        settles = self._steps == _SETTLING_STEPS
        if not settles and not (self._slowness.is_full and self._slowness.has_drifted(self._timed(expected), _DRIFT)):
            return False
        if settles:  # The timing before the first step is one more opinion on how the ranks compare.
            mean = statistics.fmean(each or 1 for each in self._slowness.typical(statistics.fmean))
            self._slowness.add([mean] * len(seconds))
        factors = [each or 1 for each in self._slowness.typical()]
        if settles:
            factors = self._learn_overhead(factors, self._timed(expected), count / size)
        self.chain = self.chain.scaled(factors)
        self._slowness.clear()

        old = self.stages
        for any_order, any_cuts in dict.fromkeys(
            [(False, False), (False, self.any_cuts), (self.any_order, self.any_cuts)]
        ):
            new, seconds_then = choose_stages(self.chain, self.stages, any_order, any_cuts, self.microbatch_counts)
            moving_seconds = self._moving_seconds(old, new)
            least_gain = _GAIN_A_MOVE if moving_seconds else 0
            if pays_off(
                likely_seconds(self.chain, self.stages), seconds_then, moving_seconds, _PAYBACK_STEPS, least_gain
            ):
                self.stages = new
        self._describe()
        return self.stages is not old or bool(old.groups)  # Whose routes follow the speeds.

    def _learn_overhead(self, factors: list[float], ranks: Sequence[int], count: float) -> list[float]:
        """The levels were timed without the messages and the glue around them, which each microbatch pays for.

        So a delay that all ranks have had in every step is put down to the microbatches. One that comes and goes is
        another program's. Returns what is left of the factors.
        """
        least = self._slowness.typical(min)
        shared = min((least[rank] or 1 for rank in ranks), default=1)
        if shared < _CLEAR_DELAY:
            return factors
        before = self.chain.overhead
        after = [min(each + (shared - 1) * (1 / count + each), _MOST_UNTIMED * each) for each in before]
        self.chain = dataclasses.replace(self.chain, overhead=after)
        return [f * (1 + count * old) / (1 + count * new) for f, old, new in zip(factors, before, after, strict=True)]

    def _timed(self, expected: Mapping[int, float]) -> list[int]:
        return [rank for rank in self.stages.workers if expected[rank]]

    def _moving_seconds(self, old: Stages, new: Stages) -> float:
        moves = zip(self.chain.stored_bytes, self.rank_of_levels(old), self.rank_of_levels(new), strict=True)
        return sum(size_bytes / self.chain.bytes_per_second[a][b] for size_bytes, a, b in moves if a != b)

    def _describe(self) -> None:
        chain = self.chain
        stages = self.stages
        seconds = step_seconds(chain, stages, rough_above=self._rough_above)
        self.seconds = seconds if seconds < math.inf else None
        busiest = max(busy_seconds(chain, stages, stages.microbatches).values())
        self.bubble_seconds = (self.seconds or busiest) - busiest
        work = [0.0] * len(chain.budgets)
        slowness = {first: chain.slowness(stages.members(first)) for first in stages.order}
        for level, first in enumerate(self.rank_of_levels(stages)):
            for rank, factor in zip(stages.members(first), slowness[first], strict=True):
                work[rank] += sum(chain.seconds[stages.order[0]][level]) / factor
        self.work_shares = [part / sum(work) for part in work]

    def text(self, ranks: Sequence[int]) -> str:
        """`ranks` are the names of a replica's places."""
        chain = self.chain
        stages = self.stages
        firsts = {level: name.rpartition(".")[0] or name for name, level in reversed(self.of_parameter.items())}
        if self.is_eager:  # Its levels are whole blocks.
            firsts = {level: re.sub(r"(\.\d+)\..*", r"\1", name) for level, name in firsts.items()}
        sent = [*map(format_bytes, chain.sent_bytes(stages)), ""]
        rows = [
            (
                number,
                " + ".join(str(ranks[place]) for place in stages.members(first)),
                firsts.get(some.start, "the end"),
                format_bytes(sum(chain.stored_bytes[some])),
                sent[number],
            )
            for number, (first, some) in enumerate(
                zip(stages.ranks, stages.levels(len(chain.stored_bytes)), strict=True)
            )
        ]
        kind = stages.kind if stages.kind in SCHEDULES else "as written"
        title = f"Schedule {kind}, with {stages.microbatches} microbatch{'es' * (stages.microbatches > 1)}"
        title += ", in stages without a graph" * self.is_eager
        return f"{title}\n{format_table(('stage', 'rank', 'begins at', 'stores', 'sends on a step'), rows)}"


def described(plans: Sequence[StagePlan], shapes: Sequence[Shape]) -> str:
    """What a plan prints of its stages."""
    if len(plans) == 1:
        return plans[0].text(range(len(shapes[0].replicas[0])))
    pairs = enumerate(zip(plans, shapes, strict=True))
    return "\n".join(f"Replica {number}. {plan.text(shape.replicas[0])}" for number, (plan, shape) in pairs)


def decided_options(plans: Sequence[StagePlan], shapes: Sequence[Shape]) -> dict[str, Any]:
    """Unlike replicas each have their own number of microbatches, which no option says."""
    if len(plans) == 1:
        return plans[0].decided_options()
    orders = [
        tuple(tuple(shape.replicas[0][place] for place in plan.stages.members(first)) for first in plan.stages.order)
        for plan, shape in zip(plans, shapes, strict=True)
    ]
    return {"order": order_text(orders)} | ({"stages": "eager"} if plans[0].is_eager else {})


# Planning a pipeline from the first batch: find the levels, measure, and choose.

_FEWEST_SAMPLES_FOR_STATISTICS = 8
_MICROBATCHES_A_STAGE = 4  # Where nothing is measured.
_TRIALS = (16, 4)  # The parts of a replica's samples that are timed.


class StageKind(Protocol):
    """`captured.py` and `eager.py` each have one. All ranks call each method, and it may raise `NoGraph`."""

    def levels(self, driver: Driver, few: range, stages: int) -> Levels:
        """For so many stages, from `few` samples."""

    def adopt(self, of_parameter: Mapping[str, int], stages: Stages) -> None: ...

    def profile(self, driver: Driver) -> Profile: ...

    def microbatches(self, driver: Driver, parts: Sequence[range], seed: int) -> Sequence[Staged]:
        """The ranks of a replica pass the same `seed`."""

    def running(self, tied: TiedWeights) -> AbstractContextManager[None]:
        """Around all of a rank's passes."""


def plan_stages(
    options: Pipeline, context: Context, shapes: Sequence[Shape], kind: StageKind, driver: Driver
) -> list[StagePlan]:
    """One for each shape, for batches like the driver's. All ranks get the same."""
    group = context.group
    batch = driver.batch
    samples = max(driver.split)
    limit = min(group.exchange("the most rows in a pass", context.limit.samples(batch)))
    fewest = 1 if batch.holds_microbatches else 2
    # Two sizes, however small the batch, since their difference is what a microbatch costs beside its samples.
    sizes = (max(samples // _TRIALS[0], fewest), max(samples // _TRIALS[1], 2 * fewest))
    few, many = (batch.first(max(min(size, samples, limit), fewest)) for size in sizes)
    most_stages = max(len(shape.groups) for shape in shapes)
    levels = kind.levels(driver, few, most_stages)
    check_stage_count(levels.costs, most_stages)
    cuts = [_levels_of_cuts(shape.cuts, levels) for shape in shapes]

    plans = []
    chains = make_chains(context, levels, samples, many, shapes)
    hosts = [(member.host, member.address) for member in group.members]
    sites = [next(site for site in group.sites if rank in site) for rank in range(group.size)]
    for shape, own_cuts, chain in zip(shapes, cuts, chains, strict=True):
        chain = compressed(chain, options, context.objective.model, shape, hosts, sites if group.sites[1:] else hosts)
        counts = _counts(options, context, levels, samples, -(-samples // limit), len(sum(shape.groups, ())))
        counts = group.exchange("the numbers of microbatches", [1] if batch.collation == "none" else counts)[0]
        wanted = Stages.on(shape.groups, options.schedule, own_cuts, options.warmup)
        any_order = (context.may_reorder or not options.order) and not (context.shares or shape.cuts)
        stages, _ = choose_stages(chain, wanted, any_order, not shape.cuts, counts)
        if is_timed(context) and not shape.cuts and len(shapes) == 1:  # Unlike replicas have one option for all.
            stages = folded(chain, stages, any_order, counts)
        is_eager = options.stages == "eager"
        plans.append(StagePlan(levels.of_parameter, chain, stages, counts, any_order, not shape.cuts, is_eager))
    return plans


def compressed(
    chain: Chain,
    options: Pipeline,
    model: nn.Module,
    shape: Shape,
    hosts: Sequence[Hashable],
    sites: Sequence[Hashable],
) -> Chain:
    """With what the option `bits` saves. `hosts` and `sites` are each worker's."""
    places = {"ranks": range(len(hosts)), "hosts": hosts, "sites": sites}[options.bits_between]
    width = next((p.element_size() for p in model.parameters() if p.is_floating_point()), 4)
    factors = compression(options.bits, width, [places[rank] for rank in shape.replicas[0]])
    return dataclasses.replace(chain, compression=factors)


def is_faster_without_a_graph(plans: Sequence[StagePlan], model: nn.Module) -> bool:
    """Judged from the timings of captured stages, since a second timing would differ more by noise than by kind."""
    starts = unit_starts(model, plans[0].of_parameter)
    speeds = [0.0, 0.0]
    for plan in plans:
        speeds[0] += 1 / likely_seconds(plan.chain, plan.stages)
        with contextlib.suppress(NoRoom):
            chain = plan.chain.without_a_graph(starts)
            if plan.any_cuts or {*plan.stages.cuts} <= {*starts}:
                speeds[1] += (
                    1 / choose_stages(chain, plan.stages, plan.any_order, plan.any_cuts, plan.microbatch_counts)[1]
                )
    return bool(speeds[1] > speeds[0])


def unit_starts(model: nn.Module, of_parameter: Mapping[str, int]) -> list[int]:
    """The levels of a graph at which stages without one can begin."""
    by_id = {id(parameter): of_parameter[name] for name, parameter in model.named_parameters()}
    firsts = {min((by_id[id(p)] for p in unit.parameters()), default=0) for unit in units_of(model).values()}
    return sorted({0, *firsts})


def given_microbatches(options: Pipeline) -> int | None:
    return options.microbatches if options.schedule in SCHEDULES else options.schedule.split("/")[0].count("F")


def _counts(options: Pipeline, context: Context, levels: Levels, samples: int, fewest: int, ranks: int) -> list[int]:
    if given_microbatches(options) or levels.couples_samples:
        return [max(given_microbatches(options) or 1, fewest)]
    most = samples // _FEWEST_SAMPLES_FOR_STATISTICS if levels.takes_statistics else samples
    if context.shares and ranks > 1:
        fewest = max(fewest, min(_MICROBATCHES_A_STAGE * ranks, most))
    return microbatch_counts(fewest, most, ranks)

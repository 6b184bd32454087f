"""Planning a pipeline: from the user's options and the first batch, and again as speeds change."""

import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

from torch import nn

from oddfleet.config.errors import Error
from oddfleet.config.options import Pipeline
from oddfleet.config.profile import Profile
from oddfleet.config.units import format_bytes, format_names, format_table
from oddfleet.layouts.driver import Context, Driver
from oddfleet.layouts.pipeline.cost import LevelCosts, Levels, make_chain
from oddfleet.layouts.pipeline.runtime import Staged, TiedWeights
from oddfleet.layouts.pipeline.schedule import chunk_devices
from oddfleet.layouts.pipeline.stages import (
    Chain,
    Stages,
    busy_seconds,
    choose_stages,
    likely_seconds,
    microbatch_counts,
    step_seconds,
)
from oddfleet.layouts.rebalancing import PaceWindow, pays_off

# What the user asked of a pipeline, checked against the fleet and the model.


def read_order(options: Pipeline, context: Context) -> tuple[int, ...]:
    """The ranks of a replica that get a stage."""
    places = context.by_place(context.shares or [1] * context.group.size)
    working = tuple(place for place, shares in enumerate(places) if any(shares))
    if not options.order:
        return working
    order = tuple(int(word) if word.strip().isdecimal() else -1 for word in options.order.split("/"))
    if sorted(order) != list(working):
        raise Error(
            f"The option order is '{options.order}'. List each rank of a replica that has a share once, from the first "
            f"stage on, as in order={'/'.join(map(str, reversed(working)))}."
        )
    return order


def read_cuts(options: Pipeline, model: nn.Module, stages: int) -> list[str]:
    names = [name.strip() for name in options.cuts.split("/")] if options.cuts else []
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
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
            f"The option cuts names {len(names)} modules, and {options.schedule} on {stages} ranks needs {needed}. "
            "Name the module at which each chunk but the first begins, or leave cuts out to have them chosen."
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
            f"own, and there are {stages} ranks for it. Use the layout data or sharded, the option replicas, or "
            "shares of 0 for some ranks."
        )


_SETTLING_STEPS = 4  # The first is slow for reasons of its own.
_WINDOW_STEPS = 6
_DRIFT = 1.1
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

    def __post_init__(self) -> None:
        self._slowness = PaceWindow(_WINDOW_STEPS)
        self._steps = 0
        self._describe()

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        stages: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in state["stages"].items()}
        chain = Chain(**state["chain"])
        counts = state["microbatch_counts"]
        flags = {name: state[name] for name in ("any_order", "any_cuts", "is_eager") if name in state}
        return cls(state["of_parameter"], chain, Stages(**stages), counts, **flags)

    def decided_options(self) -> dict[str, Any]:
        """With these and each rank's share of the work, a pipeline that measures nothing comes out alike."""
        stages = self.stages
        order = "" if list(stages.order) == sorted(stages.order) else "/".join(map(str, stages.order))
        return {"microbatches": stages.microbatches, "order": order} | ({"stages": "eager"} if self.is_eager else {})

    def rank_of_levels(self, stages: Stages) -> list[int]:
        count = len(self.chain.stored_bytes)
        return [rank for rank, some in zip(stages.ranks, stages.levels(count), strict=True) for _ in range(count)[some]]

    def follow(self, seconds: Sequence[float], count: int, size: float) -> bool:
        """Take in each rank's busy seconds in a step of `count` microbatches. Returns whether the stages changed."""
        expected = busy_seconds(self.chain, self.stages, count, size)
        self._steps = self._steps + 1
        if self._steps == 1:
            return False
        self._slowness.add([took / expected[rank] if expected.get(rank) else 1 for rank, took in enumerate(seconds)])
        settles = self._steps == _SETTLING_STEPS
        if not settles and not (self._slowness.is_full and self._slowness.has_drifted(self.stages.order, _DRIFT)):
            return False
        if settles:  # The timing before the first step is one more opinion on how the ranks compare.
            mean = statistics.fmean(each or 1 for each in self._slowness.typical(statistics.fmean))
            self._slowness.add([mean] * len(seconds))
        self.chain = self.chain.scaled([each or 1 for each in self._slowness.typical()])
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
        return self.stages is not old

    def _moving_seconds(self, old: Stages, new: Stages) -> float:
        moves = zip(self.chain.stored_bytes, self.rank_of_levels(old), self.rank_of_levels(new), strict=True)
        return sum(size_bytes / self.chain.bytes_per_second[a][b] for size_bytes, a, b in moves if a != b)

    def _describe(self) -> None:
        chain = self.chain
        stages = self.stages
        count = len(self.chain.stored_bytes)
        seconds = step_seconds(chain, stages)
        self.seconds = seconds if seconds < math.inf else None
        work = [0.0] * len(chain.budgets)
        for level, rank in enumerate(self.rank_of_levels(stages)):
            work[rank] += sum(chain.seconds[stages.order[0]][level])
        self.work_shares = [part / sum(work) for part in work]

        firsts = {level: name.rpartition(".")[0] or name for name, level in reversed(self.of_parameter.items())}
        if self.is_eager:  # Its levels are whole blocks.
            firsts = {level: re.sub(r"(\.\d+)\..*", r"\1", name) for level, name in firsts.items()}
        samples = [
            (
                number,
                rank,
                firsts.get(some.start, "the end"),
                format_bytes(sum(chain.stored_bytes[some])),
                format_bytes(chain.crossing_bytes[some.stop - 1] or 0) if number + 1 < len(stages.ranks) else "",
            )
            for number, (rank, some) in enumerate(zip(stages.ranks, stages.levels(count), strict=True))
        ]
        title = f"Schedule {stages.kind}, with {stages.microbatches} microbatch{'es' * (stages.microbatches > 1)}"
        title += ", in stages without a graph" * self.is_eager
        self.text = f"{title}\n{format_table(('stage', 'rank', 'begins at', 'stores', 'sends on a step'), samples)}"


# Planning a pipeline from the first batch: find the levels, measure, and choose.

_FEWEST_SAMPLES_FOR_STATISTICS = 8
_MICROBATCHES_A_STAGE = 4  # Where nothing is measured.
_TRIALS = (16, 4)  # The parts of a replica's samples that are timed.


class StageKind(Protocol):
    """`captured.py` and `eager.py` each have one. All ranks call each method, and it may raise `NoGraph`."""

    def levels(self, driver: Driver, few: range, many: range) -> Levels:
        """From `few` samples. They are timed, and so are `many` if those are more."""

    def adopt(self, of_parameter: Mapping[str, int], stages: Stages) -> None: ...

    def profile(self, driver: Driver) -> Profile: ...

    def microbatches(self, driver: Driver, parts: Sequence[range], seed: int) -> Sequence[Staged]:
        """The ranks of a replica pass the same `seed`."""

    def running(self, tied: TiedWeights) -> AbstractContextManager[None]:
        """Around all of a rank's passes."""


def plan_stages(options: Pipeline, context: Context, kind: StageKind, driver: Driver) -> tuple[StagePlan, float]:
    """For batches like the driver's, with the likely seconds of a step. All ranks get the same."""
    group = context.group
    batch = driver.batch
    samples = max(driver.split)
    order = read_order(options, context)
    names = read_cuts(options, context.objective.model, len(order))
    limit = min(group.exchange("the most rows in a pass", context.limit.samples(batch)))
    fewest = 1 if batch.holds_microbatches else 2
    # Two sizes, however small the batch, since their difference is what a microbatch costs beside its samples.
    sizes = (max(samples // _TRIALS[0], fewest), max(samples // _TRIALS[1], 2 * fewest))
    few, many = (batch.first(max(min(size, samples, limit), fewest)) for size in sizes)
    levels = kind.levels(driver, few, few if context.shares or context.replica.size == 1 else many)
    check_stage_count(levels.costs, len(order))
    wanted = Stages(options.schedule, order, _levels_of_cuts(names, levels), warmup=options.warmup)

    chain = make_chain(context, levels, samples)
    counts = _counts(options, context, levels, samples, -(-samples // limit), len(order))
    counts = group.exchange("the numbers of microbatches", [1] if batch.collation == "none" else counts)[0]
    any_order = not (options.order or context.shares or names)
    stages, seconds = choose_stages(chain, wanted, any_order, not names, counts)
    seconds += max(group.exchange("the cost of a step", levels.step_seconds))
    return StagePlan(
        levels.of_parameter, chain, stages, counts, any_order, not names, options.stages == "eager"
    ), seconds


def _counts(options: Pipeline, context: Context, levels: Levels, samples: int, fewest: int, stages: int) -> list[int]:
    if options.microbatches or levels.couples_samples:
        return [max(options.microbatches or 1, fewest)]
    most = samples // _FEWEST_SAMPLES_FOR_STATISTICS if levels.takes_statistics else samples
    if context.shares and stages > 1:
        fewest = max(fewest, min(_MICROBATCHES_A_STAGE * stages, most))
    return microbatch_counts(fewest, most, stages)

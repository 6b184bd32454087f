"""A pipeline's plan: made from the first batch, and made again when the devices' speeds turn out otherwise."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, Self

from oddfleet.spec.balance import PaceWindow, pays_off
from oddfleet.spec.stages import Chain, Stages, busy_seconds, choose_stages, likely_seconds, step_seconds
from oddfleet.spec.text import format_bytes, format_table

_SETTLING_STEPS = 4  # The first is slow for reasons of its own.
_WINDOW_STEPS = 6
_DRIFT = 1.1
_GAIN_A_MOVE, _PAYBACK_STEPS = 0.04, 50


@dataclasses.dataclass
class Staging:
    of_parameter: dict[str, int]
    """Each one's level."""
    chain: Chain
    stages: Stages
    microbatch_counts: list[int]
    """Those that may be chosen."""
    any_order: bool
    any_cuts: bool

    def __post_init__(self) -> None:
        self._slowness = PaceWindow(_WINDOW_STEPS)
        self._steps = 0
        self._describe()

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        stages: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in state["stages"].items()}
        chain, counts = Chain(**state["chain"]), state["microbatch_counts"]
        return cls(state["of_parameter"], chain, Stages(**stages), counts, state["any_order"], state["any_cuts"])

    def rank_of_levels(self, stages: Stages) -> list[int]:
        count = len(self.chain.stored_bytes)
        return [rank for rank, some in zip(stages.ranks, stages.levels(count), strict=True) for _ in range(count)[some]]

    def follow(self, seconds: Sequence[float], count: int, size: float) -> bool:
        """Take in each rank's busy seconds in a step of `count` microbatches. Returns whether the stages changed."""
        expected, self._steps = busy_seconds(self.chain, self.stages, count, size), self._steps + 1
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
        chain, stages, count = self.chain, self.stages, len(self.chain.stored_bytes)
        seconds = step_seconds(chain, stages)
        self.seconds = seconds if seconds < math.inf else None
        work = [0.0] * len(chain.budgets)
        for level, rank in enumerate(self.rank_of_levels(stages)):
            work[rank] += sum(chain.seconds[stages.order[0]][level])
        self.work_shares = [part / sum(work) for part in work]

        firsts = {level: name.rpartition(".")[0] or name for name, level in reversed(self.of_parameter.items())}
        rows = [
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
        self.text = f"{title}\n{format_table(('stage', 'rank', 'begins at', 'stores', 'sends on a step'), rows)}"

"""From what each rank measured of a contender to its figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, pstdev
from typing import Literal, Self, TypedDict

PHASES = ("forward", "backward", "optimizer", "wait")
TERA = 1e12

Status = Literal["ok", "does not fit", "failed"]
Memory = dict[str, dict[str, int | None]]
"""Bytes by moment ("start", "build", "wrap", a phase, "peak"), and then "allocated", "reserved" and "host"."""


class Turn(TypedDict):
    """Some steps of one contender on one rank. All but `step_seconds` are their sums."""

    seconds: float
    """Until the last rank was done."""
    step_seconds: list[float]
    phase_seconds: Mapping[str, float]
    counted_bytes: int
    measured_bytes: int | None
    skipped: int


@dataclass
class Record:
    """Of one contender on one rank."""

    build_seconds: float
    wrap_seconds: float
    first_step_seconds: float
    memory: Memory
    turns: list[Turn] = field(default_factory=list)

    def steps(self) -> list[float]:
        return [seconds for turn in self.turns for seconds in turn["step_seconds"]]

    def seconds(self) -> float:
        """A step of the median turn."""
        return median(turn["seconds"] / len(turn["step_seconds"]) for turn in self.turns)


@dataclass(frozen=True)
class Spread:
    mean: float
    median: float
    deviation: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(fmean(values), median(values), pstdev(values))


@dataclass(frozen=True)
class RankFigures:
    rank: int
    build_seconds: float
    wrap_seconds: float
    step_seconds: Spread
    phases: dict[str, float]
    """Each one's share of the step, with "other" for the rest."""
    bytes_sent: int
    memory: Memory


@dataclass(frozen=True)
class Figures:
    """All but the first few are None for a contender that could not be timed."""

    status: Status
    reason: str | None = None
    notes: tuple[str, ...] = ()
    heat: int | None = None
    seconds: float | None = None
    build_seconds: float | None = None
    wrap_seconds: float | None = None
    first_step_seconds: float | None = None
    over_steps: Spread | None = None
    over_ranks: Spread | None = None
    rows_per_second: float | None = None
    tokens_per_second: float | None = None
    tflop_per_step: float | None = None
    tflops_per_device: float | None = None
    phases: dict[str, float] | None = None
    bytes_sent: int | None = None
    """In a step, by the mean rank."""
    bytes_source: Literal["measured", "counted", "derived"] | None = None
    peak_bytes: int | None = None
    trace: str | None = None
    ranks: tuple[RankFigures, ...] = ()


@dataclass(frozen=True)
class Work:
    """Of a step."""

    rows: int
    length: int | None
    flops: float | None


def summarize(records: Mapping[int, Record], work: Work, gpus: Sequence[bool], *, ours: bool, apart: bool) -> Figures:
    """A step takes as long as its slowest rank. Ranks that work `apart` each do it all, and the fastest counts."""
    measured = all(turn["measured_bytes"] is not None for record in records.values() for turn in record.turns)
    ranks = {rank: _of_rank(rank, record, measured) for rank, record in records.items()}
    over_ranks = Spread.of([figures.step_seconds.mean for figures in ranks.values()])
    leader = min(records, key=lambda rank: records[rank].seconds()) if apart else min(records)
    counted = [leader] if apart else list(records)
    seconds, skipped = records[leader].seconds(), sum(turn["skipped"] for turn in records[leader].turns)
    return Figures(
        "ok",
        notes=(f"{skipped} timed steps had no finite gradient, and made no update.",) if skipped else (),
        seconds=seconds,
        build_seconds=max(records[rank].build_seconds for rank in counted),
        wrap_seconds=max(records[rank].wrap_seconds for rank in counted),
        first_step_seconds=max(records[rank].first_step_seconds for rank in counted),
        over_steps=Spread.of([max(each) for each in zip(*(records[rank].steps() for rank in counted), strict=True)]),
        over_ranks=over_ranks,
        rows_per_second=work.rows / seconds,
        tokens_per_second=work.rows * work.length / seconds if work.length else None,
        tflop_per_step=work.flops and work.flops / TERA,
        tflops_per_device=work.flops and work.flops / TERA / seconds / len(counted),
        phases={phase: fmean(ranks[rank].phases[phase] for rank in counted) for phase in (*PHASES, "other")},
        bytes_sent=round(fmean(ranks[rank].bytes_sent for rank in counted)),
        bytes_source=None if apart or len(gpus) == 1 else "measured" if measured else "counted" if ours else "derived",
        peak_bytes=max(records[rank].memory["peak"]["reserved" if gpus[rank] else "host"] or 0 for rank in counted),
        ranks=tuple(ranks.values()),
    )


def limit_seconds(alone: Sequence[Record]) -> float:
    """The step with the work split perfectly and free links: the ranks' speeds alone add up."""
    return 1 / sum(1 / record.seconds() for record in alone)


def _of_rank(rank: int, record: Record, measured: bool) -> RankFigures:
    steps = record.steps()
    seconds = {phase: sum(turn["phase_seconds"].get(phase, 0) for turn in record.turns) for phase in PHASES}
    # A rank that is done first waits for the others, if not in its step then after it.
    seconds["wait"] += sum(turn["seconds"] for turn in record.turns) - sum(steps)
    total = max(sum(turn["seconds"] for turn in record.turns), sum(seconds.values()))
    seconds["other"] = total - sum(seconds.values())
    sent = sum(turn["measured_bytes"] or 0 if measured else turn["counted_bytes"] for turn in record.turns)
    shares = {phase: value / total for phase, value in seconds.items()}
    return RankFigures(
        rank,
        record.build_seconds,
        record.wrap_seconds,
        Spread.of(steps),
        shares,
        round(sent / len(steps)),
        record.memory,
    )

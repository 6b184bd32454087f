"""From what each rank measured of a contender to its figures."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, median, pstdev
from typing import Any, Literal, Self, TypedDict

from oddfleet.config import stored
from oddfleet.config.units import format_bytes, format_seconds, format_table
from oddfleet.tools.bench.options import Setup

PHASES = ("forward", "backward", "optimizer", "wait")
TERA = 1e12

Status = Literal["ok", "does not fit", "failed"]
MemoryFigures = dict[str, dict[str, int | None]]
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
class RankRecord:
    """Of one contender on one rank."""

    build_seconds: float
    wrap_seconds: float
    first_step_seconds: float
    memory: MemoryFigures
    turns: list[Turn] = field(default_factory=list)

    def steps(self) -> list[float]:
        return [seconds for turn in self.turns for seconds in turn["step_seconds"]]

    def seconds(self) -> float:
        """A step of the median turn."""
        return median(turn["seconds"] / len(turn["step_seconds"]) for turn in self.turns)


@dataclass(frozen=True)
class Variation:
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
    step_seconds: Variation
    phases: dict[str, float]
    """Each one's share of the step, with "other" for the rest."""
    bytes_sent: int
    memory: MemoryFigures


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
    over_steps: Variation | None = None
    over_ranks: Variation | None = None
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
class StepWork:
    """Of a step."""

    rows: int
    length: int | None
    flops: float | None


def summarize(
    records: Mapping[int, RankRecord], work: StepWork, gpus: Sequence[bool], *, ours: bool, apart: bool
) -> Figures:
    """A step takes as long as its slowest rank. Ranks that work `apart` each do it all, and the fastest counts."""
    measured = all(turn["measured_bytes"] is not None for record in records.values() for turn in record.turns)
    ranks = {rank: _of_rank(rank, record, measured) for rank, record in records.items()}
    over_ranks = Variation.of([figures.step_seconds.mean for figures in ranks.values()])
    leader = min(records, key=lambda rank: records[rank].seconds()) if apart else min(records)
    counted = [leader] if apart else list(records)
    seconds = records[leader].seconds()
    skipped = sum(turn["skipped"] for turn in records[leader].turns)
    return Figures(
        "ok",
        notes=(f"{skipped} timed steps had no finite gradient, and made no update.",) if skipped else (),
        seconds=seconds,
        build_seconds=max(records[rank].build_seconds for rank in counted),
        wrap_seconds=max(records[rank].wrap_seconds for rank in counted),
        first_step_seconds=max(records[rank].first_step_seconds for rank in counted),
        over_steps=Variation.of([max(each) for each in zip(*(records[rank].steps() for rank in counted), strict=True)]),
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


def limit_seconds(alone: Sequence[RankRecord]) -> float:
    """The step with the work split perfectly and free links: the ranks' speeds alone add up."""
    return 1 / sum(1 / record.seconds() for record in alone)


def _of_rank(rank: int, record: RankRecord, measured: bool) -> RankFigures:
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
        Variation.of(steps),
        shares,
        round(sent / len(steps)),
        record.memory,
    )


ALONE = "alone"
LIMIT = "limit"
MOMENTS = ("start", "build", "wrap", "forward", "backward", "optimizer", "peak")
MEMORY_KINDS = ("allocated", "reserved", "host")


@dataclass(frozen=True)
class Comparison:
    """The result of one benchmark, and its forms for programs: JSON and CSV."""

    model: str
    parameters: int
    rows: int
    length: int | None
    backend: str
    devices: tuple[str, ...]
    seconds: dict[str, float]
    """A step of each contender that could be timed, of `alone` and of `limit`."""
    tflop_per_step: float | None
    budgets: tuple[int, ...]
    setup: Setup
    contenders: dict[str, Figures]

    def to_json(self) -> str:
        return stored.to_json(self, "bench", 1)

    def to_csv(self) -> str:
        """A line for each contender and rank, or one for a contender that wasn't timed, with fixed columns."""
        setup = {name: getattr(self, name) for name in ("model", "parameters", "rows", "length", "backend")}
        setup |= {name: getattr(self.setup, name) for name in ("optimizer", "precision", "dtype")}
        setup["limit_seconds"] = self.seconds.get(LIMIT)
        text = io.StringIO()
        writer = csv.DictWriter(text, ["contender", *_columns(), "device", *setup], lineterminator="\n")
        writer.writeheader()
        for name, figures in self.contenders.items():
            fields: dict[str, Any] = asdict(figures) | {"notes": " ".join(figures.notes)}
            for rank in fields.pop("ranks") or [{}]:
                place = {"rank": rank["rank"], "device": self.devices[rank.pop("rank")]} if rank else {}
                writer.writerow({"contender": name, **dict(_flat(fields | {"rank": rank})), **place, **setup})
        return text.getvalue()


def _columns() -> list[str]:
    spread = Variation(0, 0, 0)
    phases = dict.fromkeys((*PHASES, "other"), 0.0)
    rank = asdict(RankFigures(0, 0, 0, spread, phases, 0, dict.fromkeys(MOMENTS, dict.fromkeys(MEMORY_KINDS, 0))))
    fields = asdict(Figures("ok", over_steps=spread, over_ranks=spread, phases=phases))
    del fields["ranks"], rank["rank"]
    names = [name for name, _ in _flat({name: value or 0 for name, value in fields.items()})]
    return [*names, "rank", *(name for name, _ in _flat({"rank": rank}))]


def _flat(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}_")
        elif value is not None:
            yield prefix + name, value


_NONE = "-"


def format_comparison(comparison: Comparison) -> str:
    """A comparison as people read it: the result first, then the times, the phases and the memory."""
    timed = {name: figures for name, figures in comparison.contenders.items() if figures.status == "ok"}
    parts = [
        _title(comparison),
        _results(comparison),
        *([_times(timed), _phases(timed), _memory(timed)] if timed else []),
    ]
    return "\n\n".join(filter(None, [*parts, _notes(timed)]))


def _title(comparison: Comparison) -> str:
    setup = comparison.setup
    words = [
        comparison.model,
        f"{comparison.parameters:,} parameters" + f" in {setup.dtype}" * (setup.dtype != "float32"),
    ]
    words.append(f"{comparison.rows} rows" + (f" of {comparison.length} tokens" if comparison.length else ""))
    words += [setup.optimizer] + [setup.precision] * (setup.precision != "none")
    words += [f"{_number(comparison.tflop_per_step)} TFLOP a step"] * bool(comparison.tflop_per_step)
    return f"{', '.join(words)}, on {', '.join(comparison.devices)} ({comparison.backend})"


def _results(comparison: Comparison) -> str:
    limit = comparison.seconds.get(LIMIT)
    unit = "tokens" if comparison.length else "rows"
    header = ("contender", "step", f"{unit}/s", "TFLOP/s a device", "sent a rank", "peak memory", "of the limit")
    rows = []
    for name, figures in comparison.contenders.items():
        sent = _shown(format_bytes, figures.bytes_sent) + f" {figures.bytes_source}" if figures.bytes_source else _NONE
        rows.append(
            [
                name,
                _shown(format_seconds, figures.seconds),
                _number(figures.tokens_per_second or figures.rows_per_second),
                _number(figures.tflops_per_device),
                sent,
                _shown(format_bytes, figures.peak_bytes),
                f"{limit / figures.seconds:.0%}" if limit and figures.seconds else _NONE,
            ]
        )
    if limit:
        speed = comparison.rows * (comparison.length or 1) / limit
        rows.append([LIMIT, format_seconds(limit), _number(speed), _NONE, _NONE, _NONE, "100%"])
    lines = format_table(header, rows).splitlines()
    for index, (name, figures) in enumerate(comparison.contenders.items(), start=1):
        if figures.reason:  # It runs across the columns.
            lines[index] = f"{name:{lines[0].index('step')}}{figures.status}: {figures.reason}"
    return "\n".join(lines)


def _times(timed: Mapping[str, Figures]) -> str:
    header = (
        "time",
        "build",
        "wrap",
        "first step",
        "steps: mean",
        "median",
        "deviation",
        "ranks: mean",
        "median",
        "deviation",
    )
    rows = []
    for name, figures in timed.items():
        seconds = [figures.build_seconds, figures.wrap_seconds, figures.first_step_seconds]
        seconds += [*_spread(figures.over_steps), *_spread(figures.over_ranks)]
        rows.append([name, *(_shown(format_seconds, each) for each in seconds)])
    return format_table(header, rows)


def _phases(timed: Mapping[str, Figures]) -> str:
    phases = (*PHASES, "other")
    rows = [
        [
            name * (rank is figures.ranks[0]),
            rank.rank,
            *(f"{rank.phases[phase]:.0%}" for phase in phases),
            format_bytes(rank.bytes_sent),
        ]
        for name, figures in timed.items()
        for rank in figures.ranks
    ]
    return format_table(("phases", "rank", *phases, "sent"), rows)


def _memory(timed: Mapping[str, Figures]) -> str:
    rows = []
    for name, figures in timed.items():
        for rank in figures.ranks:
            kinds = [kind for kind in MEMORY_KINDS if rank.memory["peak"][kind] is not None]
            for kind in kinds:
                labels = [name * (rank is figures.ranks[0]), str(rank.rank)] if kind == kinds[0] else ["", ""]
                cells = [_shown(format_bytes, rank.memory.get(moment, {}).get(kind)) for moment in MOMENTS]
                rows.append([*labels, kind, *cells])
    return format_table(("memory", "rank", "", *MOMENTS), rows)


def _notes(timed: Mapping[str, Figures]) -> str:
    lines = [f"{name}: {note}" for name, figures in timed.items() for note in figures.notes]
    lines += [f"{name}: The trace is in {figures.trace}." for name, figures in timed.items() if figures.trace]
    bench_rounds: dict[int | None, list[str]] = {}
    for name, figures in timed.items():
        bench_rounds.setdefault(figures.heat, []).append(name)
    if len(bench_rounds) > 1:
        listed = " | ".join(" ".join(names) for names in bench_rounds.values())
        lines.append(f"For want of memory, only the contenders of one heat took turns: {listed}")
    return "\n".join(lines)


def _spread(spread: Variation | None) -> list[float | None]:
    return [spread.mean, spread.median, spread.deviation] if spread else [None] * 3


def _number(value: float | None) -> str:
    return _NONE if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _shown(form: Callable[[float], str], value: float | None) -> str:
    return _NONE if value is None else form(value)

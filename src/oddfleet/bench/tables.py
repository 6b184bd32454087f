"""A comparison as people read it: the result first, then the times, the phases and the memory."""

from collections.abc import Callable, Mapping

from oddfleet.bench.comparison import LIMIT, MEMORY_KINDS, MOMENTS, Comparison
from oddfleet.bench.figures import PHASES, Figures, Spread
from oddfleet.spec.text import format_bytes, format_seconds, format_table

_NONE = "-"


def format_comparison(comparison: Comparison) -> str:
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
    limit, unit = comparison.seconds.get(LIMIT), "tokens" if comparison.length else "rows"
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
    heats: dict[int | None, list[str]] = {}
    for name, figures in timed.items():
        heats.setdefault(figures.heat, []).append(name)
    if len(heats) > 1:
        listed = " | ".join(" ".join(names) for names in heats.values())
        lines.append(f"For want of memory, only the contenders of one heat took turns: {listed}")
    return "\n".join(lines)


def _spread(spread: Spread | None) -> list[float | None]:
    return [spread.mean, spread.median, spread.deviation] if spread else [None] * 3


def _number(value: float | None) -> str:
    return _NONE if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _shown(form: Callable[[float], str], value: float | None) -> str:
    return _NONE if value is None else form(value)

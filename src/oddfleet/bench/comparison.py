"""The result of one benchmark, and its forms for programs: JSON and CSV."""

import csv
import io
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from oddfleet.bench.figures import PHASES, Figures, RankFigures, Spread
from oddfleet.bench.setup import Setup
from oddfleet.spec import stored

ALONE, LIMIT = "alone", "limit"
MOMENTS = ("start", "build", "wrap", "forward", "backward", "optimizer", "peak")
MEMORY_KINDS = ("allocated", "reserved", "host")


@dataclass(frozen=True)
class Comparison:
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
    spread, phases = Spread(0, 0, 0), dict.fromkeys((*PHASES, "other"), 0.0)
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

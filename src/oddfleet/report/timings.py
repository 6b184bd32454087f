"""The time that steps spend in each phase: its mean, deviation and count over a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oddfleet.spec import stored


@dataclass
class Timings:
    phases: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, line: Mapping[str, Any]) -> None:
        """From a line of `metrics.jsonl`, by Welford's update."""
        for name, seconds in {"step_seconds": line.get("seconds"), **line.get("diagnostics", {})}.items():
            if name.endswith("_seconds") and seconds is not None:
                old = self.phases.get(name, {"mean": 0.0, "deviation": 0.0, "count": 0})
                count = old["count"] + 1
                mean = old["mean"] + (seconds - old["mean"]) / count
                squares = old["deviation"] ** 2 * old["count"] + (seconds - old["mean"]) * (seconds - mean)
                self.phases[name] = {"mean": mean, "deviation": math.sqrt(max(squares, 0) / count), "count": count}

    def to_json(self) -> str:
        return stored.to_json(self, "timings", 1)

"""Draws held-out loss against bytes from the lines that sync_quality.py prints, and prints their means as a table.

    python benchmarks/sync_picture.py RESULTS.jsonl docs/syncs.svg

Each run is compared with the exact one of the same seed. Only runs on two ranks, of the default length, are drawn.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

Run = dict[str, Any]
Point = tuple[float, list[float]]
"""A method's bytes a step, and by how many percent each seed's loss is above exact training's."""


def points_of(runs: list[Run]) -> dict[tuple[str, int], Point]:
    """By method and number of ranks."""
    runs = [run for run in runs if "steps" not in run]
    exact = {run["seed"]: run["loss"] for run in runs if run["method"] == "exact"}
    grouped = defaultdict(list)
    for run in runs:
        grouped[run["method"], run["ranks"]].append(run)
    return {
        key: (fmean(run["bytes_a_step"] for run in own), [100 * (run["loss"] / exact[run["seed"]] - 1) for run in own])
        for key, own in grouped.items()
    }


def draw(points: dict[str, Point], file: str) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for number, (method, (size_bytes, rises)) in enumerate(sorted(points.items(), key=lambda item: item[1][0])):
        colour = "tab:orange" if method.startswith("pipeline") else "tab:blue"
        axes.vlines(size_bytes, min(rises), max(rises), colour, alpha=0.4)
        axes.plot(size_bytes, fmean(rises), "o", color=colour)
        offset = (0, -14 if number % 2 else 8)  # Neighbours take turns.
        axes.annotate(method, (size_bytes, fmean(rises)), offset, textcoords="offset points", ha="center", size=9)
    axes.set(xscale="log", xlabel="Bytes of a step on the wire", ylabel="Held-out loss above exact, in %")
    axes.margins(0.14)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    results, picture = sys.argv[1:]
    points = points_of([json.loads(line) for line in Path(results).read_text().splitlines() if line.startswith("{")])
    for (method, ranks), (size_bytes, rises) in points.items():
        print(f"| `{method}` | {ranks} | {len(rises)} | {fmean(rises):+.2f}% | {size_bytes:,.0f} |")
    draw({method: point for (method, ranks), point in points.items() if ranks == 2 and method != "never"}, picture)


if __name__ == "__main__":
    main()

"""The whole page: the verdict and the main figures, then the sections. Several runs share their charts."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from markupsafe import Markup

from oddfleet.report.page.experts import experts_section
from oddfleet.report.page.learning import figures_section, loss_section
from oddfleet.report.page.plan import fleet_section, plan_section
from oddfleet.report.page.time_spent import step_times, time_section
from oddfleet.report.page.widgets import TEMPLATES, Html, colour, html
from oddfleet.report.run import Run
from oddfleet.report.verdict import verdict
from oddfleet.spec.errors import Error
from oddfleet.spec.plan import layout_text
from oddfleet.spec.stored import write_whole
from oddfleet.spec.text import format_bytes, format_seconds
from oddfleet.spec.version import __version__


def write_report(runs: Sequence[Run], path: Path) -> None:
    try:
        write_whole(path, draw_report(runs))
    except OSError as error:
        raise Error(f"Can't write the report to {path}: {error.strerror}. Name another file with --out.") from None


def draw_report(runs: Sequence[Run]) -> str:
    package = files(__package__)
    script = package.joinpath("hover.js").read_text(encoding="utf-8")
    keys = [html.key(run.name, colour(index), "line" if index < 8 else "dashed") for index, run in enumerate(runs)]
    page = TEMPLATES.get_template("page.html").render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        runs=[_described(run) | {"key": key} for run, key in zip(runs, keys, strict=True)],
        overview=_overview(runs, keys),
        loss=loss_section(runs) or "",
        speed=html.section("Speed", step_times(runs)) if len(runs) > 1 else "",
        other_figures=figures_section(runs),
        version=__version__,
        style=package.joinpath("style.css").read_text(encoding="utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return f"{page}\n".encode(errors="replace").decode()  # A file's name need not be Unicode.


def _described(run: Run) -> dict[str, Any]:
    model = run.plan and run.plan.model
    details = [plan_section(run), experts_section(run), fleet_section(run), html.folded("config.toml", run.settings)]
    return {
        "name": run.name,
        "facts": {"model": str(model or ""), "layout": _layout(run), "sync": run.sync, "ranks": str(run.ranks)},
        "verdict": verdict(run),
        "problems": run.problems,
        "figures": _figures(run),
        "time": time_section(run),
        "details": Markup().join(filter(None, details)),
    }


def _overview(runs: Sequence[Run], keys: Sequence[Markup]) -> Html:
    names = list(_figures(runs[0]))
    rows = [(key, _layout(run), run.sync, *_figures(run).values()) for key, run in zip(keys, runs, strict=True)]
    return html.card("Side by side", html.table(["Run", "Layout", "Sync", *names], rows, names), wide=True)


def _layout(run: Run) -> str:
    return layout_text(run.plan) if run.plan else str(run.history.start.get("layout", ""))


def _figures(run: Run) -> dict[str, str]:
    """Empty where one doesn't apply."""
    step, seconds, _ = run.history.position
    step_seconds, sent = run.per_step("seconds"), run.per_step("bytes_sent")
    return {
        "Steps": f"{step:,.0f}",
        "Skipped": f"{run.skipped:,}" if run.skipped else "",
        "Time": _duration(seconds) if seconds else "",
        "Loss": f"{run.loss:.4g}" if run.loss is not None else "not finite" * bool(run.history.buckets),
        "Held-out loss": "" if run.eval_loss is None else f"{run.eval_loss:.4g}",
        "A step": format_seconds(step_seconds) if step_seconds else "",
        "Predicted": format_seconds(run.predicted_seconds) if run.predicted_seconds else "",
        "Sent a step": format_bytes(sent) if sent else "",
    }


def _duration(seconds: float) -> str:
    if seconds < 120:
        return format_seconds(seconds) if seconds < 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"

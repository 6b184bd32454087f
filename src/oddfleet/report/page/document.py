"""The whole page: the verdict and the main figures, then the sections. Several runs share their charts."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from oddfleet.report.page.experts import experts_section
from oddfleet.report.page.learning import figures_section, loss_section
from oddfleet.report.page.markup import Html, card, colour, folded, join, key, section, table, tag
from oddfleet.report.page.plan import fleet_section, plan_section
from oddfleet.report.page.time_spent import step_times, time_section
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
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("style.css", "hover.js")
    )
    # Should text ever slip through as markup, the browser would still run no other script and fetch nothing.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'\">"
        '<link rel="icon" href="data:,">'
    )
    content = _one(runs[0]) if len(runs) == 1 else _several(runs)
    page = tag(
        "html",
        tag("head", head, tag("title", f"{title} · oddfleet report"), tag("style", Html(style))),
        tag("body", tag("main", content, tag("footer", f"oddfleet {__version__}")), tag("script", Html(script))),
        lang="en",
    )
    return f"<!doctype html>\n{page}\n".encode(errors="replace").decode()  # A file's name need not be Unicode.


def _one(run: Run) -> Html:
    tiles = [tag("div", tag("dt", name), tag("dd", value)) for name, value in _figures(run).items() if value]
    header = tag("header", tag("h1", run.name), _chips(run), _verdict(run), tag("dl.tiles", *tiles))
    return join([header, loss_section([run]), time_section(run), figures_section([run]), _details(run)])


def _several(runs: Sequence[Run]) -> Html:
    names = list(_figures(runs[0]))
    keys = [key(run.name, colour(index), "line" if index < 8 else "dashed") for index, run in enumerate(runs)]
    rows = [(name, _layout(run), run.sync, *_figures(run).values()) for name, run in zip(keys, runs, strict=True)]
    overview = card("Side by side", table(["Run", "Layout", "Sync", *names], rows, names), wide=True)
    each = [
        tag(
            "details.run",
            tag("summary", name, tag("span", verdict(run))),
            _chips(run),
            time_section(run),
            _details(run),
        )
        for name, run in zip(keys, runs, strict=True)
    ]
    problems = [tag("p.problem", f"{run.name}: {problem}") for run in runs for problem in run.problems]
    return join(
        [
            tag("header", tag("h1", f"{len(runs)} runs"), *problems, overview),
            loss_section(runs),
            section("Speed", step_times(runs)),
            figures_section(runs),
            tag("section", tag("h2", "Each run, and what limits it"), *each),
        ]
    )


def _details(run: Run) -> Html:
    return join([plan_section(run), experts_section(run), fleet_section(run), folded("config.toml", run.settings)])


def _verdict(run: Run) -> Html:
    lead, colon, rest = verdict(run).partition(":")
    return join([tag("p.verdict", tag("strong", lead + colon), rest), *(tag("p.problem", p) for p in run.problems)])


def _layout(run: Run) -> str:
    return layout_text(run.plan) if run.plan else str(run.history.start.get("layout", ""))


def _chips(run: Run) -> Html:
    model = run.plan and run.plan.model
    facts = {"model": str(model or ""), "layout": _layout(run), "sync": run.sync, "ranks": str(run.ranks)}
    return tag("p.chips", *(tag("span", f"{name} ", tag("b", value)) for name, value in facts.items() if value))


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

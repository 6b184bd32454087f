"""`oddfleet report`: one HTML page for one or more runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from oddfleet.cli.invocation import Json
from oddfleet.report.run import REPORT, Run, read_runs
from oddfleet.report.verdict import rank_times, verdict
from oddfleet.spec.errors import Error


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders that hold some.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Default: {REPORT} in DIR, or here if there are several.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw runs on one HTML page that needs no network, and say what limits each."""
    from oddfleet.report.page.document import write_report

    runs = read_runs(folders)
    out = out or (folders[0] / REPORT if len(folders) == 1 else Path(REPORT))
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise Error(f"--out takes the name of an HTML file, such as {out / REPORT if out.is_dir() else REPORT}.")
    write_report(runs, out)
    if as_json:
        print(json.dumps({"report": str(out), "runs": [_figures(run) for run in runs]}, indent=1))
        return
    for run in runs:
        for problem in run.problems:
            typer.echo(_printable(f"{run.name}: {problem}"), err=True)
        print(_printable(f"{run.name}: {verdict(run)}"))
    print(_printable(f"Wrote {out}"))


def _figures(run: Run) -> dict[str, object]:
    return {
        "name": run.name,
        "verdict": verdict(run),
        "steps": round(run.history.position.step),
        "skipped": run.skipped,
        "seconds": run.history.position.seconds,
        "loss": run.loss,
        "eval_loss": run.eval_loss,
        "step_seconds": run.per_step("seconds"),
        "predicted_seconds": run.predicted_seconds,
        "step_bytes_sent": run.per_step("bytes_sent"),
        "ranks": [{f"{name}_seconds": value for name, value in time._asdict().items()} for time in rank_times(run)],
        "problems": run.problems,
    }


def _printable(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)

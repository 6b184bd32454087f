"""The commands that work on what runs have left: `report`, `export` and `cache`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from oddfleet.cli.display import quieten_hugging_face
from oddfleet.cli.flags import Json
from oddfleet.config.errors import Error
from oddfleet.config.stored import cache_folder
from oddfleet.config.units import format_bytes, format_table
from oddfleet.launch.local import announce
from oddfleet.recipes.job.folder import ASSETS, checkpoint_at, run_of, saved_steps
from oddfleet.report.run import REPORT, RecordedRun, rank_times, read_runs, verdict
from oddfleet.system.cache import CacheEntry, code_folder, find_entries, remove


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


def _figures(run: RecordedRun) -> dict[str, object]:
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


def export(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, or a run folder for its newest one.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder for the weights.")],
    weights: Annotated[
        str | None, typer.Option(metavar="ema", help="Export the average of the weights in their place.")
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge a LoRA adapter into its base, and write the whole model.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run's export in OUT.")] = False,
) -> None:
    """Turn a checkpoint into weights that load without oddfleet."""
    if weights not in (None, "ema"):
        raise Error(f"Unknown weights '{weights}'. Give --weights ema, or leave it out for the model's own.")
    if not checkpoint.is_dir():
        raise Error(f"There is no folder {checkpoint}. Name a checkpoint's folder, or a run folder.")
    if steps := saved_steps(checkpoint):
        checkpoint = checkpoint_at(checkpoint, steps[-1])
    from oddfleet.checkpoint.export import export_checkpoint

    if merge:
        quieten_hugging_face()
    run = run_of(checkpoint)
    assets = run / ASSETS if run and (run / ASSETS).is_dir() else None
    names = export_checkpoint(
        checkpoint, out, average=weights == "ema", merge=merge, overwrite=overwrite, assets=assets
    )
    print(f"Exported {checkpoint} to {out}: {', '.join(names)}")


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove them. Do so while no run is using them.")] = False,
    as_json: Json = False,
) -> None:
    """List or clear this machine's caches, and the code that --ray has sent here."""
    groups: defaultdict[tuple[str, Path], list[int]] = defaultdict(list)
    try:
        for entry in find_entries():
            size_bytes = entry.size_bytes()
            if not clear or _remove(entry):
                groups[entry.kind, entry.folder].append(size_bytes)
    except OSError as error:
        raise Error(f"Can't {'remove' if clear else 'read'} {error.filename}: {error.strerror}.") from error
    rows = [
        {"kind": kind, "entries": len(sizes), "bytes": sum(sizes), "folder": str(folder)}
        for (kind, folder), sizes in groups.items()
    ]
    print(json.dumps(rows, indent=1) if as_json else _describe(rows, clear))


def _remove(entry: CacheEntry) -> bool:
    is_removed = remove(entry)
    if not is_removed:
        announce(f"Left {entry.paths[0]}, which a run is writing.")
    return is_removed


def _describe(rows: list[dict[str, Any]], are_removed: bool) -> str:
    if not rows:
        return f"There is nothing to clear in {cache_folder()} or {code_folder()}."
    cells = [(row["folder"], row["kind"], row["entries"], format_bytes(row["bytes"])) for row in rows]
    total = format_bytes(sum(row["bytes"] for row in rows))
    summary = f"Removed {total}." if are_removed else f"{total} in all. `oddfleet cache --clear` removes it."
    return f"{format_table(('Folder', 'Kind', 'Entries', 'Size'), cells)}\n{summary}"

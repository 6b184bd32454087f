"""`oddfleet cache`: list and clear what oddfleet keeps on this machine."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from oddfleet.cli.invocation import Json
from oddfleet.launch.supervise import announce
from oddfleet.spec.cache import Entry, code_folder, find_entries, remove
from oddfleet.spec.errors import Error
from oddfleet.spec.stored import cache_folder
from oddfleet.spec.text import format_bytes, format_table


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


def _remove(entry: Entry) -> bool:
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

"""Choosing among the copies that ranks have under one path. After a failure, any rank may have the newest."""

import warnings
from pathlib import Path
from typing import Any

from oddfleet.checkpoint.folder import open_tensors, read_manifest
from oddfleet.comm.group import Group
from oddfleet.pieces.tensor_reader import TensorReader
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import Manifest


def open_newest(group: Group, folder: Path) -> tuple[int, Manifest | None, TensorReader | None]:
    """The rank with the newest copy that passes its checksums, and on that rank the copy."""
    manifest: Manifest | None
    found: dict[str, Any]
    try:
        manifest = read_manifest(folder)
        found = {"run": manifest.run, "steps": manifest.steps, "saved_at": manifest.saved_at}
    except Error as error:
        manifest, found = None, {"error": str(error), "exists": folder.exists()}
    reports = group.exchange("the start", found)
    if not (copies := {rank: report for rank, report in enumerate(reports) if "run" in report}):
        raise Error(max(reports, key=lambda report: report["exists"])["error"])
    run = max(copies.values(), key=lambda report: report["saved_at"])["run"]
    ours = [rank for rank, report in copies.items() if report["run"] == run]
    others = [f"Rank {group.name(rank)} has an earlier one there, of another run." for rank in copies.keys() - ours]

    damage: list[str] = []
    for source in sorted(ours, key=lambda rank: (-copies[rank]["saved_at"], -copies[rank]["steps"])):
        reader, problem = None, ""
        if group.rank == source and manifest:
            try:
                reader = open_tensors(folder, manifest)
            except Error as error:
                problem = f"On rank {group.name(source)}: {error}" if group.size > 1 else str(error)
        if problem := group.exchange("the check of the files", problem)[source]:
            damage.append(problem)
            continue
        if (doubts := damage or others) and group.rank == 0:
            chosen = f"{folder} is loaded from rank {group.name(source)}, at step {copies[source]['steps']}."
            warnings.warn(f"{chosen} {doubts[0]}", stacklevel=5)
        return source, manifest if reader else None, reader
    raise Error(damage[0])

"""The file of a trace: Chrome's JSON, gzipped if its name ends in .gz, and replaced in one rename."""

import gzip
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from oddfleet.spec.errors import Error


class Part(TypedDict):
    """What one rank brings."""

    events: list[dict[str, Any]]
    gpu: dict[str, Any]


def check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise Error(f"Can't write a trace to {path}, which is a folder. Name a file, such as run.pt.trace.json.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise Error(f"Can't write a trace to {path}: {error.strerror}. Name another file.") from error


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode()


def write_trace(path: Path, parts: Sequence[Part], notes: dict[str, Any]) -> None:
    trace = {
        "schemaVersion": 1,
        "displayTimeUnit": "ms",
        "otherData": {"version": 1, **notes},
        "deviceProperties": [part["gpu"] for part in parts],
        "traceEvents": [event for part in parts for event in part["events"]],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    try:
        draft.write_bytes(gzip.compress(encode(trace), 6) if path.suffix == ".gz" else encode(trace))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""Dataclasses as versioned JSON files. Every stored document names its format and that format's version."""

import contextlib
import fcntl
import json
import os
import re
import secrets
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from oddfleet.spec.errors import Error

T = TypeVar("T")


def cache_folder() -> Path:
    if chosen := os.environ.get("ODDFLEET_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oddfleet"


def flush_to_disk(descriptor: int) -> None:
    """So that it outlasts a power cut. On macOS, `fsync` only reaches the drive's own cache."""
    os.fsync(descriptor)
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):  # Not every file system has it.
            fcntl.fcntl(descriptor, full_sync)


def write_whole(path: Path, text: str | bytes) -> None:
    """A kill leaves the old file or the new one, and several processes may write it at once."""
    content = text.encode() if isinstance(text, str) else text
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        path.write_bytes(content)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            flush_to_disk(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def clear_partials(folder: Path, names: Collection[str]) -> None:
    """Remove what kills have left of `write_whole` on these files."""
    for path in folder.glob(".*.partial"):
        match = re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.partial", path.name)
        if match and match[1] in names:
            path.unlink(missing_ok=True)


def to_json(value: Any, kind: str, version: int) -> str:
    """Of a dataclass, or of a dict of its fields."""
    fields = value if isinstance(value, dict) else asdict(value)
    return json.dumps({"format": f"oddfleet-{kind}", "version": version, **fields}, indent=1) + "\n"


def from_json(cls: type[T], text: str | bytes, kind: str, version: int, source: str) -> T:
    """Read what `to_json` wrote. `source` names the text in errors."""
    from pydantic import TypeAdapter, ValidationError  # Slow to import, and most runs read nothing.

    try:
        fields = json.loads(text)
    except ValueError as error:
        raise Error(f"{source} is cut short or is not JSON ({error}). Use another copy of it.") from None
    if not isinstance(fields, dict) or fields.pop("format", None) != f"oddfleet-{kind}":
        raise Error(f"{source} is not an oddfleet {kind}. Check the path.")
    found = fields.pop("version", None)
    if found != version:
        raise Error(
            f"{source} has version {found} of the {kind} format, and this oddfleet reads version {version}. "
            "Upgrade oddfleet to read a newer format."
        )
    try:
        return TypeAdapter(cls).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise Error(f"{source} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None

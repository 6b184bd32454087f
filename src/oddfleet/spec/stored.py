"""Dataclasses as versioned JSON. Every stored document names its format and that format's version."""

import json
from dataclasses import asdict
from typing import Any, TypeVar

from oddfleet.spec.errors import Error

T = TypeVar("T")


def to_json(value: Any, kind: str, version: int) -> str:
    return json.dumps({"format": f"oddfleet-{kind}", "version": version, **asdict(value)}, indent=1) + "\n"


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

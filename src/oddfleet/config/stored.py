"""Dataclasses as files: versioned JSON that oddfleet writes, and files that people write or edit."""

import contextlib
import dataclasses
import difflib
import fcntl
import json
import os
import re
import secrets
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from oddfleet.config import units
from oddfleet.config.errors import Error

# Dataclasses as versioned JSON files. Every stored document names its format and that format's version.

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


# Files that people write or edit, read into dataclasses. A mistake gets the file, the key and the fix.

KeyPath = Sequence[str | int]

_MOST_BYTES = 1 << 27
_MOST_TOML_CHARACTERS = 2**20
# The parser recurses into brackets, and takes time and memory by the square of a dotted key's parts.
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_UNITS: dict[str, Callable[[object], float]] = {  # By the end of a key.
    "bytes_per_second": units.read_bandwidth,
    "flops_per_second": units.read_flops,
    "_bytes": lambda text: round(units.read_bytes(text)),
    "_seconds": units.read_seconds,
}
_WANTED = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text in quotes",
    tuple: "a list in square brackets",
}


def read_text(path: Path, kind: str) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES)
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise Error(f"Can't read the {kind} file {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not text in UTF-8. Check the path, or save the {kind} file as UTF-8.") from None


def parse_toml(text: str, source: str, advice: str) -> dict[str, Any]:
    if len(text) > _MOST_TOML_CHARACTERS:
        raise Error(f"{source} has more than {_MOST_TOML_CHARACTERS:,} characters, the most for TOML. Check the path.")
    try:
        if _LONG_DOTTED_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise Error(f"{source} is nested too deeply: keys and brackets may have 32 levels. {advice}") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise Error(f"{source} is not TOML: {error} in {line.strip()[:80]!r}. {advice}") from None


def read_json(text: str, kind: str, version: int, source: str) -> dict[str, Any]:
    """The fields of what `stored.to_json` wrote. A quantity may have been replaced by text with a unit."""

    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            keys = [key for key, _ in pairs]
            raise Error(f"{source}: `{max(keys, key=keys.count)}` is given twice. Keep one.")
        return table

    try:
        fields = json.loads(text, object_pairs_hook=once)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()[:80]
        raise Error(
            f"{source} is not JSON: {error.msg} in line {error.lineno}, {line!r}. Check the commas, double quotes and "
            "brackets there and in the line before, and that the file is whole. JSON takes no comments."
        ) from None
    except RecursionError:
        raise Error(f"{source} is nested too deeply to be a {kind}. Check the path.") from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise Error(f'{source}: `format` is missing. Check the path, or add "format": "oddfleet-{kind}".')
    found = fields.pop("format")
    if found != f"oddfleet-{kind}":
        raise mistake(source, ["format"], found, f'A {kind} has "oddfleet-{kind}". Check the path.')
    if "version" not in fields:
        raise Error(f'{source}: `version` is missing. Add "version": {version}.')
    check_version(fields.pop("version"), version, source)
    return fields


def check_version(found: object, version: int, source: str) -> None:
    if str(found) not in (str(version), str(float(version))):
        fix = f"This oddfleet reads version {version}. Upgrade it to read a newer format."
        raise mistake(source, ["version"], found, fix)


def build(cls: type[T], fields: Mapping[str, Any], source: str, hints: Mapping[str, str] | None = None) -> T:
    """`hints` has the fix for keys that people may expect, and that don't exist."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # Slow to import, and most runs read nothing.

    # A dataclass takes a configuration only from a type around it.
    adapter = TypeAdapter(tuple[cls], config=ConfigDict(extra="forbid", allow_inf_nan=False))  # type: ignore[valid-type]
    try:
        return adapter.validate_python([_with_units(fields, [], source)])[0]
    except ValidationError as error:
        # A misspelt key also shows as a missing one.
        first = min(error.errors(), key=lambda each: each["type"] != "unexpected_keyword_argument")
    place = first["loc"][1:]
    if first["type"] == "unexpected_keyword_argument":
        key = str(place[-1])
        known = get_type_hints(_type_at(cls, place[:-1]))
        fix = (hints or {}).get(key) if key.lower() not in known else None
        raise Error(f"{source}: unknown key `{name_of(place)}`. {fix or suggestion(key, known)}")
    kind = _type_at(cls, place)
    is_table = dataclasses.is_dataclass(kind) or get_origin(kind) is dict
    wanted = "a table of keys and values" if is_table else _WANTED.get(get_origin(kind) or kind, _WANTED[str])
    if first["type"] == "missing":
        raise Error(f"{source}: `{name_of(place)}` is missing. Add it, as {wanted}.")
    fix = str(first["ctx"]["error"]) if first["type"] == "value_error" else f"Write {wanted}."
    raise mistake(source, place, first["input"], fix)


def mistake(source: str, place: KeyPath, value: object, fix: str) -> Error:
    shown = json.dumps(value, default=str, ensure_ascii=False)
    return Error(f"{source}: `{name_of(place)}` is {shown if len(shown) < 80 else shown[:76] + ' ...'}. {fix}")


def name_of(place: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).removeprefix(".")


def suggestion(word: str, known: Collection[str]) -> str:
    close = closest(word, known)
    return f"Did you mean `{close}`?" if close else f"The known ones: {', '.join(known)}."


def closest(word: str, known: Collection[str]) -> str | None:
    by_lower = {name.lower(): name for name in known}
    return next((by_lower[close] for close in difflib.get_close_matches(word.lower(), by_lower, n=1)), None)


def _with_units(value: Any, place: KeyPath, source: str, key: str = "") -> Any:
    if isinstance(value, Mapping) and key != "decisions":
        return {name: _with_units(inner, [*place, name], source, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_units(inner, [*place, index], source, key) for index, inner in enumerate(value)]
    read = next((read for end, read in _UNITS.items() if key.endswith(end)), None) if isinstance(value, str) else None
    try:
        return read(value) if read else value
    except ValueError as error:
        raise mistake(source, place, value, str(error)) from None


def _type_at(kind: Any, place: KeyPath) -> Any:
    for part in place:
        if isinstance(part, int) and get_origin(kind) is tuple:
            kind = get_args(kind)[0]
        elif dataclasses.is_dataclass(kind):
            kind = get_type_hints(kind)[str(part)]
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
    return kind

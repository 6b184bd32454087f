"""Settings from flags and from TOML, checked where they come in; and `config.toml` as a run stores it."""

import dataclasses
import difflib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from oddfleet.spec.edited import parse_toml
from oddfleet.spec.errors import Error
from oddfleet.zoo.job.config import Config
from oddfleet.zoo.readers.decoding import read_chunks, read_start
from oddfleet.zoo.tasks.options import flag

VERSION = 1
_MOST_CHUNKS = 32  # More than `parse_toml` takes, so that an endless file is refused without being read.
_KEYS = [field.name for field in dataclasses.fields(Config)]
_ONLY_FLAGS = (
    *("out", "resume", "config", "ranks", "devices", "backend", "timeout", "json", "dry_run"),
    *("join", "ray", "nodes", "max_restarts", "secret_file", "trusted_network"),
)
_OTHER_NAMES = {"learning_rate": "lr", "warmup_steps": "warmup", "max_steps": "steps", "num_workers": "workers"}
_TYPES = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "tuple_type": "a list in square brackets",
}


def read_settings(path: Path) -> dict[str, Any]:
    """The settings that a file gives, and no defaults."""
    if not path.is_file():
        raise Error(f"There is no file {path}. Give --config a TOML file, with lines such as: steps = 100")
    if read_start(path)[1] is None:
        raise Error(f"{path} is a binary file. Give --config a TOML file, with lines such as: steps = 100")
    text = "".join(itertools.islice(read_chunks(path), _MOST_CHUNKS))
    table = parse_toml(text, str(path), 'Write a setting a line, as in: model = "gpt"')
    if table.keys() >= {"version", "augment"} and "flip" not in table:
        # A run stored this before these settings existed. It goes on with the rows that it began with.
        table = {"flip": table["augment"], "overflow": "split", "all_files": True} | table
    if (version := table.pop("version", VERSION)) != VERSION:
        raise Error(f"{path} has version {version!r}, and this oddfleet reads version {VERSION}. Upgrade oddfleet.")
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in _KEYS:
            raise Error(f"{path}: unknown key `{key}`. {_advice(name, value)}")
        if name in settings:
            raise Error(f"{path}: `{name}` is given twice, once as `{key}`. Keep one.")
        settings[name] = value
    return checked(settings, path)


def checked(settings: Mapping[str, Any], path: Path | None = None) -> dict[str, Any]:
    """The same settings with their proper types. Without a `path`, they come from flags."""
    try:
        config = Config(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        value, subject = settings[name], "each entry" if isinstance(first["loc"][-1], int) else "it"
        need = _TYPES.get(first["type"]) or first["msg"].removeprefix("Input should be ")
        if path is None:
            raise Error(f"{flag(name)} is {value}, but {subject} must be {need}.") from None
        unquote = " Leave the quotes out." * (isinstance(value, str) and first["type"] in _TYPES and subject == "it")
        raise Error(f"{path}: `{name}` is {value!r}, but {subject} must be {need}.{unquote}") from None
    except Error as error:
        raise Error(f"{path}: {error}" if path else str(error)) from None
    return {name: getattr(config, name) for name in settings}


def to_toml(config: Config) -> str:
    settings = {name: value for name in _KEYS if (value := getattr(config, name)) not in (None, ())}
    if len(config.sync) == 1:
        settings["sync"] = config.sync[0]
    return tomli_w.dumps({"version": VERSION, **settings})


def _advice(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"The file has no sections: remove the line [{name}]."
    if name in _ONLY_FLAGS:
        return f"Give it on the command line, as {flag(name)}."
    close = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, _KEYS, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The known ones: {', '.join(_KEYS)}."

"""A checkpoint's manifest: the one file that says what the checkpoint is. See docs/checkpoints.md."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oddfleet.config import stored
from oddfleet.config.errors import Error

MANIFEST = "manifest.json"
UNFINISHED = ".manifest.json.partial"
"""It stands in a folder while a save or a removal is under way. Tensors without it or a manifest have lost theirs."""
TENSOR_FILE = re.compile(r"(state|frozen)-[0-9a-f]{12}\.safetensors")
DRAFT_FILE = re.compile(rf"{TENSOR_FILE.pattern}|\.mark-[0-9a-f]{{12}}|{re.escape(UNFINISHED)}")
"""Whatever a save writes before its manifest."""
USE_ANOTHER = "Use another checkpoint, or copy this one again."
_KIND = "checkpoint"
_VERSION = 1


@dataclass(frozen=True)
class StoredFile:
    name: str
    size_bytes: int
    sha256: str

    def size_problem(self, folder: Path) -> str:
        path = folder / self.name
        try:
            size_bytes = path.stat().st_size
        except OSError:
            return f"{path} is missing from its checkpoint. {USE_ANOTHER}"
        if size_bytes == self.size_bytes:
            return ""
        return f"{path} has {size_bytes} bytes in place of {self.size_bytes}: it was cut or altered. {USE_ANOTHER}"


@dataclass(frozen=True)
class Recipe:
    """How to export the weights without the model's code."""

    weights_file: str
    keys: dict[str, str]
    """Each exported key's tensor, by its name in the model."""
    files: dict[str, str]
    """The text of the files that stand beside the weights."""
    base_files: dict[str, str] = field(default_factory=dict)
    """Those of an adapter's base model."""
    needs_base: bool = False
    """Whether the adapter doesn't fit its base as that is stored, so that the export must bring the base along."""


@dataclass(frozen=True)
class Manifest:
    run: str
    steps: int
    files: list[StoredFile]
    follows: dict[str, str]
    """For each tensor that is cut like a parameter or buffer, the name of that."""
    values: dict[str, Any]
    """Everything but tensors, which it refers to by name."""
    recipe: Recipe | None
    checksum: str = ""

    @property
    def saved_at(self) -> float:
        """Seconds since 1970. Within a run it only grows, whatever the machines' clocks do."""
        return float(self.values["saved_at"])


def manifest_to_json(manifest: Manifest) -> str:
    """A key a line. Indenting all of it would be done in Python, and keep the interpreter from a thread that trains."""
    fields = {"format": f"oddfleet-{_KIND}", "version": _VERSION, **vars(manifest)}
    fields["checksum"] = _checksum(fields)
    lines = (f' "{key}": {json.dumps(value, default=vars)}' for key, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def manifest_from_json(text: str | bytes, source: str) -> Manifest:
    manifest = stored.from_json(Manifest, text, _KIND, _VERSION, source)
    recipe = manifest.recipe
    beside = [recipe.weights_file, *recipe.files, *recipe.base_files] if recipe else []
    plain_names = all(TENSOR_FILE.fullmatch(file.name) for file in manifest.files) and all(
        re.fullmatch(r"\w[\w.-]*", name) for name in beside
    )
    if manifest.checksum != _checksum(json.loads(text)) or not plain_names:
        raise Error(f"{source} was altered after it was written. Use another checkpoint, or another copy of this one.")
    return manifest


def _checksum(fields: dict[str, Any]) -> str:
    covered = {key: value for key, value in fields.items() if key not in ("format", "version")}
    text = json.dumps(covered | {"checksum": ""}, sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()

"""A checkpoint's manifest: the one file that says what the checkpoint is. See docs/checkpoints.md."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from oddfleet.spec import stored
from oddfleet.spec.errors import Error

MANIFEST = "manifest.json"
TENSOR_FILE = re.compile(r"(state|frozen)-[0-9a-f]{12}\.safetensors")
DRAFT_FILE = re.compile(rf"{TENSOR_FILE.pattern}|\.mark-[0-9a-f]{{12}}|\.manifest\.json\.partial")
"""Whatever a save writes before its manifest."""
_KIND, _VERSION = "checkpoint", 1


@dataclass(frozen=True)
class StoredFile:
    name: str
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Recipe:
    """How to export the weights without the model's code."""

    weights_file: str
    keys: dict[str, str]
    """Each exported key's tensor, by its name in the model."""
    files: dict[str, str]
    """The text of the files that stand beside the weights."""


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
        """Seconds since 1970, or 0 if it doesn't say. Within a run it only grows, whatever the machines' clocks do."""
        return float(self.values.get("saved_at", 0))


def manifest_to_json(manifest: Manifest) -> str:
    """A key a line. Indenting all of it would be done in Python, and keep the interpreter from a thread that trains."""
    fields = {"format": f"oddfleet-{_KIND}", "version": _VERSION, **vars(manifest), "checksum": _checksum(manifest)}
    lines = (f' "{key}": {json.dumps(value, default=vars)}' for key, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def manifest_from_json(text: str | bytes, source: str) -> Manifest:
    manifest = stored.from_json(Manifest, text, _KIND, _VERSION, source)
    recipe = manifest.recipe
    beside = [recipe.weights_file, *recipe.files] if recipe else []
    plain_names = all(TENSOR_FILE.fullmatch(file.name) for file in manifest.files) and all(
        re.fullmatch(r"\w[\w.-]*", name) for name in beside
    )
    if manifest.checksum != _checksum(manifest) or not plain_names:
        raise Error(f"{source} was altered after it was written. Use another checkpoint, or another copy of this one.")
    return manifest


def _checksum(manifest: Manifest) -> str:
    text = json.dumps(vars(manifest) | {"checksum": ""}, sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()

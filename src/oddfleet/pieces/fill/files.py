"""Finding the safetensors files that `weights=` names: a file, a folder with or without an index, or a hub name."""

import glob
import json
import os
import re
from pathlib import Path

from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.pieces.tensor_reader import TensorReader
from oddfleet.rows.generators import derive_seed
from oddfleet.spec.errors import Error

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADVICE = "Give a safetensors file, a folder of them, or a model's name on the Hugging Face hub."
_SAMPLE = 64


def open_files(group: Group, weights: object) -> tuple[TensorReader | None, list[int]]:
    """The files, if this rank has them, and the ranks that do. Copies that differ from the first count as none."""
    if weights is not None and not isinstance(weights, str | os.PathLike):
        raise Error(f"weights must be a path or a name, not a {type(weights).__name__}. {_ADVICE}")
    problems: list[str | None] = []
    for downloader in (None, 0):
        reader = problem = None
        try:
            reader = None if weights is None else TensorReader(_paths(weights, download=group.rank == downloader))
        except (Error, OSError) as error:
            problem = str(error)
        marks, problems = zip(*group.exchange("the weights' files", [reader and _mark(reader), problem]), strict=True)  # type: ignore[assignment]
        if first := next(filter(None, marks), None):
            readers = [rank for rank, mark in enumerate(marks) if mark == first]
            return reader if group.rank in readers else None, readers
    raise Error(next(filter(None, problems)))


def _mark(reader: TensorReader) -> int:
    """Tells files apart by their tensors' names and shapes, and by the first values of each."""
    samples = []
    for name, shape, dtype in sorted(reader.entries.values()):
        corner = tuple((0, _SAMPLE if dim == len(shape) else 1) for dim in range(1, len(shape) + 1))
        samples.append((name, shape, str(dtype), checksum(reader.read(name, corner))))
    return 1 + derive_seed(samples)


def _paths(weights: str | os.PathLike[str], *, download: bool) -> list[Path]:
    path = Path(weights).expanduser()
    if path.is_file():
        return _indexed(path) if path.suffix == ".json" else [path]
    if path.is_dir():
        return _in_folder(path)
    if not isinstance(weights, str) or not _HUB_NAME.fullmatch(weights) or path.suffix in (".safetensors", ".json"):
        raise Error(f"No rank has the weights {weights}. {_ADVICE}")
    try:
        from huggingface_hub import snapshot_download

        def fetch(*names: str) -> Path:
            patterns = [glob.escape(name) for name in names]
            return Path(snapshot_download(weights, allow_patterns=patterns, local_files_only=not download))

        # Each file says which to fetch next, so shards may have any names, and no other weights are downloaded.
        folder = fetch("config.json", _SINGLE, _INDEX)
        if named := _named_in_config(folder):
            fetch(named)
        if (main := _main_file(folder)) and main.suffix == ".json":
            fetch(*_listed(main))
    except Exception as error:  # The library raises many kinds, from HTTP too, with no common base.
        raise Error(f"The weights {weights} are on no rank's disk, and not to be had from the hub: {error}") from error
    return _in_folder(folder)


def _named_in_config(folder: Path) -> str | None:
    """A model of transformers may name its file of weights, or their index."""
    try:
        name = json.loads((folder / "config.json").read_bytes())["transformers_weights"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return name if isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts else None


def _main_file(folder: Path) -> Path | None:
    """The one that `from_pretrained` would open."""
    names = [named] if (named := _named_in_config(folder)) else [_SINGLE, _INDEX]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _in_folder(folder: Path) -> list[Path]:
    if main := _main_file(folder) or min(folder.glob("*.safetensors.index.json"), default=None):
        return _indexed(main) if main.suffix == ".json" else [main]
    if paths := sorted(folder.glob("*.safetensors")):
        return paths
    raise Error(f"{folder} holds no safetensors files, and oddfleet reads no other kind. {_ADVICE}")


def _listed(index: Path) -> list[str]:
    try:
        return sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{index} is no index of safetensors files ({error!r}). {_ADVICE}") from None


def _indexed(index: Path) -> list[Path]:
    paths = [index.parent / name for name in _listed(index)]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise Error(f"{missing} is missing, though {index.name} lists it. Copy or download the weights again.")
    return paths

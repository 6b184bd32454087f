"""Opens `hf:NAME` and `hf:NAME:CONFIG` through the datasets library. NAME is on the hub, or a local folder."""

import glob
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oddfleet.config.errors import Error
from oddfleet.recipes.readers.cache import cached, digest, fingerprint
from oddfleet.recipes.readers.files import HELD_OUT_NAMES, TRAINING_NAMES, split_of

PREFIX = "hf:"


def import_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f'{purpose} needs the {module} library ({error}). Run `pip install ".[hf]"` in oddfleet\'s folder.'
        ) from error


def open_splits(data: str, *, strict: bool = True) -> tuple[Any, Any | None]:
    """The training split, and the held-out one if there is one. If `strict`, a test split alone is refused."""
    name, _, config = data.removeprefix(PREFIX).partition(":")
    if not name:
        raise Error(f"{data} names no data set. Write hf:NAME or hf:NAME:CONFIG.")
    folder = Path(name).expanduser()
    splits = _load(data, str(folder) if folder.is_dir() else name, name=config or None)
    if not isinstance(splits, dict):
        return splits, None
    training = _find(splits, TRAINING_NAMES)
    held_out = _find(splits, HELD_OUT_NAMES)
    if len(splits) == 1 and (held_out is None or not strict):
        return next(iter(splits.values())), None
    if training is None and (strict or held_out is None):
        fix = "To train on that, add --all-files." if len(splits) == 1 else "Save the one to train on to a file."
        raise Error(f"{data} has no split named train, only: {', '.join(splits)}. {fix}")
    return (held_out, None) if training is None else (training, held_out)


def open_tables(files: Sequence[Path]) -> Any:
    """Parquet or Arrow files as one split, whose rows can be read in any order."""
    kind = "parquet" if files[0].suffix.lower() in (".parquet", ".pq") else "arrow"
    return _load(str(files[0]), kind, data_files=[glob.escape(str(file)) for file in files], split="train")


def _load(data: str, path: str, **options: Any) -> Any:
    datasets = import_extra("datasets", data)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A request whose only purpose is to change a count on the hub.
    if Path(path).is_dir() or "data_files" in options:  # The library's own cache is open to all users.
        options["cache_dir"] = str(cached("datasets", data, lambda _: None)[0])
    try:
        if Path(path, "dataset_dict.json").is_file() or Path(path, "state.json").is_file():
            return datasets.load_from_disk(path)
        return datasets.load_dataset(path, **options)
    except Exception as error:  # The library raises many kinds, from Arrow and HTTP too, with no common base.
        raise Error(
            f"Cannot load {data}: {error.__cause__ or error}\n"
            "Give whole files, or write hf:NAME or hf:NAME:CONFIG, where NAME is on the hub or a local folder."
        ) from error


def _find(splits: Any, names: tuple[str, ...]) -> Any | None:
    return next((splits[split] for name in names for split in splits if split_of(split) == name), None)


def split_fingerprint(split: Any) -> str:
    return digest([len(split), fingerprint([Path(file["filename"]) for file in split.cache_files])])

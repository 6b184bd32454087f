"""Opens `hf:NAME` and `hf:NAME:CONFIG` through the datasets library. NAME is on the hub, or a local folder."""

import importlib
from pathlib import Path
from typing import Any

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import digest, fingerprint
from oddfleet.zoo.readers.files import HELD_OUT_NAMES, TRAINING_NAMES

PREFIX = "hf:"


def import_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f'{purpose} needs the {module} library ({error}). Run `pip install ".[hf]"` in oddfleet\'s folder.'
        ) from error


def open_splits(data: str) -> tuple[Any, Any | None]:
    """The training split, and the held-out one if there is one."""
    datasets = import_extra("datasets", data)
    name, _, config = data.removeprefix(PREFIX).partition(":")
    if not name:
        raise Error(f"{data} names no data set. Write hf:NAME or hf:NAME:CONFIG.")
    folder = Path(name).expanduser()
    try:
        if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
            splits = datasets.load_from_disk(str(folder))
        else:
            splits = datasets.load_dataset(str(folder) if folder.is_dir() else name, config or None)
    except Exception as error:  # The library raises many kinds, from Arrow and HTTP too, with no common base.
        raise Error(
            f"Cannot load {data}: {error.__cause__ or error}\n"
            "Write hf:NAME or hf:NAME:CONFIG, where NAME is a data set on the hub or a local folder."
        ) from error
    if isinstance(splits, datasets.Dataset):
        return splits, None
    if len(splits) == 1:
        return next(iter(splits.values())), None
    training, held_out = _find(splits, TRAINING_NAMES), _find(splits, HELD_OUT_NAMES)
    if training is None:
        raise Error(f"{data} has no split named train, only: {', '.join(splits)}.")
    return training, held_out


def _find(splits: Any, names: tuple[str, ...]) -> Any | None:
    return next((splits[split] for name in names for split in splits if split.partition("_")[0] == name), None)


def split_fingerprint(split: Any) -> str:
    return digest([len(split), fingerprint([Path(file["filename"]) for file in split.cache_files])])

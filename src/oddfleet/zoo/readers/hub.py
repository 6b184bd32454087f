"""Opens `hf:NAME` and `hf:NAME:CONFIG` through the datasets library. NAME is on the hub, or a local folder."""

import importlib
from pathlib import Path
from typing import Any

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import digest, fingerprint
from oddfleet.zoo.readers.files import HELD_OUT_NAMES, TRAINING_NAMES, split_of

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
    datasets = import_extra("datasets", data)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A request whose only purpose is to change a count on the hub.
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
    training, held_out = _find(splits, TRAINING_NAMES), _find(splits, HELD_OUT_NAMES)
    if len(splits) == 1 and (held_out is None or not strict):
        return next(iter(splits.values())), None
    if training is None and (strict or held_out is None):
        fix = "To train on that, add --all-files." if len(splits) == 1 else "Save the one to train on to a file."
        raise Error(f"{data} has no split named train, only: {', '.join(splits)}. {fix}")
    return (held_out, None) if training is None else (training, held_out)


def _find(splits: Any, names: tuple[str, ...]) -> Any | None:
    return next((splits[split] for name in names for split in splits if split_of(split) == name), None)


def split_fingerprint(split: Any) -> str:
    return digest([len(split), fingerprint([Path(file["filename"]) for file in split.cache_files])])

"""Turns what `--data` names into labelled pictures, for training and held out."""

import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oddfleet.spec.errors import Error
from oddfleet.spec.text import format_names
from oddfleet.zoo.readers import hub
from oddfleet.zoo.readers.cache import cached, fingerprint
from oddfleet.zoo.readers.files import TRAINING_NAMES, list_files, split_files, split_of
from oddfleet.zoo.readers.formats import ARROW_SUFFIXES, read_json, read_table
from oddfleet.zoo.readers.packed import open_packed
from oddfleet.zoo.readers.pictures import SUFFIXES, Pictures, decode, survey
from oddfleet.zoo.readers.records import Fields, plain_name

FORMATS = "a folder with a folder of images for each class, Parquet, CIFAR-10's binary files, IDX files, or hf:NAME"
_METADATA = {"metadata.csv": read_table, "metadata.jsonl": read_json}


def open_images(data: str, *, strict: bool = True) -> tuple[Pictures, Pictures | None]:
    """The training pictures, and the held-out ones if the data has a split for them. If `strict`, a clear one."""
    if data.startswith(hub.PREFIX):
        return _read_splits(data, *hub.open_splits(data, strict=strict))
    path = Path(data).expanduser().absolute()
    files = list_files(path)
    if packed := open_packed(files, strict=strict and path.is_dir()):
        return packed
    if path.is_dir() and (found := [file for file in files if file.suffix.lower() in SUFFIXES]):
        labels = _read_metadata([file for file in files if file.name in _METADATA])
        if others := [file for file in sorted(set(files) - set(found)) if file.name not in _METADATA]:
            logging.getLogger(__name__).warning("Skipped %d file(s), not images, such as %s.", len(others), others[0])
        return _open_folder(found, path, labels, strict)
    if found := [file for file in files if file.suffix.lower() in ARROW_SUFFIXES]:
        training, held_out = split_files(found, path, strict=strict)
        return _read_splits(data, hub.open_tables(training), hub.open_tables(held_out) if held_out else None)
    raise Error(f"{data} holds no labelled images. Give {FORMATS}.")


def _read_metadata(files: Sequence[Path]) -> dict[Path, str]:
    """The `label` of each `file_name`, as the datasets library lays out image folders."""
    labels = {}
    for file in files:
        for where, record in _METADATA[file.name](file, Fields("file_name")):
            values = {plain_name(name): value for name, value in record.items()} if isinstance(record, dict) else {}
            if "file_name" in values and "label" in values:
                if not isinstance(values["label"], int | str) or values["label"] == "":
                    raise Error(f"{where}: `label` must be one class, but is {values['label']!r:.40}.")
                labels[file.parent / values["file_name"]] = str(values["label"])
    return labels


def _open_folder(
    files: Sequence[Path], folder: Path, labels: dict[Path, str], strict: bool
) -> tuple[Pictures, Pictures | None]:
    parts = {parent: parent.relative_to(folder).parts for parent in sorted({file.parent for file in files})}
    # A folder named `train` that holds only images, beside one named `bus`, is a class of vehicles.
    are_outer = any(split_of(name) for names in parts.values() for name in names[:-1])
    if not are_outer and not all(names and split_of(names[-1]) for names in parts.values()):
        return _read_classes(files, parts, labels, strict), None
    unnamed = [parent for parent, names in parts.items() if not any(map(split_of, names))]
    if unnamed and any(split_of(name) in TRAINING_NAMES for names in parts.values() for name in names):
        logging.getLogger(__name__).warning("Skipped %s, in no split.", format_names(map(str, unnamed)))
        parts, unnamed = {parent: names for parent, names in parts.items() if parent not in unnamed}, []
    training, held_out = split_files(list(parts), folder, strict=strict)
    if unnamed and strict:  # No name clearly means a split, so `test_tube` is a class.
        return _read_classes(files, parts, labels, strict), None
    for parent, names in parts.items():
        # Archives repeat a split's folder inside it. Only the innermost `train` of `train/train` may be a class.
        outer = tuple(name for name in names[:-1] if not split_of(name))
        parts[parent] = outer if parent not in unnamed and outer == names[:-1] else outer + names[-1:]
    pictures = _read_classes(files, {parent: parts[parent] for parent in training}, labels, strict)
    if not any(file in labels or parts[file.parent] for file in files if file.parent in held_out):
        return pictures, None
    return pictures, _read_classes(files, {parent: parts[parent] for parent in held_out}, labels, strict)


def _read_classes(
    files: Sequence[Path], parts: dict[Path, tuple[str, ...]], labels: dict[Path, str], strict: bool
) -> Pictures:
    """Of the files in the folders of `parts`. A class is the first of those names in which the folders differ."""
    shared = len(os.path.commonprefix([names[:-1] for names in parts.values()]))  # noqa: RUF071  It takes tuples.
    inside = [file for file in files if file.parent in parts]
    if loose := [file for file in inside if file not in labels and (labels or not parts[file.parent])]:
        raise Error(f"{loose[0]} has no class. Move it into a folder that is named for its class, or remove it.")
    inner = Counter(pair[1] for pair in {names[shared : shared + 2] for names in parts.values()} if pair[1:])
    names = [labels.get(file) or parts[file.parent][shared] for file in inside]
    if strict and not labels and len(repeated := sorted(name for name in inner if inner[name] > 1)) > 1:
        raise Error(
            f"The folders {format_names(sorted(set(names)))} hold the same folders, {format_names(repeated)}. If they "
            "are splits, give one as --data and another as --eval-data. If they are the classes, add --all-files."
        )
    return _surveyed(partial(_load_file, tuple(map(str, inside))), fingerprint(inside), *_number(names))


def _load_file(files: Sequence[str], index: int) -> Image.Image:
    return decode(Path(files[index]), files[index])


def _read_splits(data: str, training: Any, held_out: Any) -> tuple[Pictures, Pictures | None]:
    pictures = _read_split(data, training)
    if pictures is None:
        raise Error(f"{data} has no labelled images in its training split.")
    return pictures, None if held_out is None else _read_split(data, held_out)


def _read_split(data: str, split: Any) -> Pictures | None:
    """None if the split has no labels, as the test sets of competitions do."""
    import datasets

    features = split.features
    image = next((name for name in features if isinstance(features[name], datasets.Image)), None)
    label = next((name for name in features if plain_name(name) in ("label", "labels")), None)
    label = label or next((name for name in features if isinstance(features[name], datasets.ClassLabel)), None)
    if image is None or label is None:
        raise Error(f"{data} needs a column of images and one of labels, but has: {', '.join(features)}.")
    values = split.with_format("arrow")[:].column(label).to_pylist()
    if all(value in (None, -1) for value in values):
        return None
    names = getattr(features[label], "names", None)
    for row, value in enumerate(values, 1):
        if not isinstance(value, int | str) or value == -1:
            raise Error(f"{data}, row {row}: `{label}` must be one class, but is {value!r:.40}.")
    labels, classes = (values, names) if names else _number(values)
    undecoded = split.select_columns([image]).cast_column(image, datasets.Image(decode=False)).with_format(None)
    return _surveyed(partial(_load_row, data, undecoded, image), hub.split_fingerprint(split), labels, classes)


def _load_row(data: str, split: Any, column: str, index: int) -> Image.Image:
    cell = split[index][column] or {"bytes": b"", "path": None}
    file = Path(cell["path"]) if cell["bytes"] is None else io.BytesIO(cell["bytes"])
    return decode(file, f"{data}, row {index + 1}")


def _number(values: Sequence[Any]) -> tuple[list[int], list[str]]:
    labels = {value: label for label, value in enumerate(sorted(set(values)))}
    return [labels[value] for value in values], list(map(str, labels))


def _surveyed(load: Callable[[int], Image.Image], key: str, labels: Sequence[int], classes: Sequence[str]) -> Pictures:
    _, facts = cached("survey", [key, "with ranges"], lambda _: survey(load, len(labels)))
    return Pictures(load, np.array(labels, np.int64), tuple(classes), *facts)

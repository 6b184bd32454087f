"""Turns what `--data` names into labelled pictures, for training and held out."""

import io
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers import hub
from oddfleet.zoo.readers.cache import cached, fingerprint
from oddfleet.zoo.readers.cifar import is_cifar, read_cifar
from oddfleet.zoo.readers.files import HELD_OUT_NAMES, TRAINING_NAMES, list_files, split_files
from oddfleet.zoo.readers.idx import is_idx_images, read_idx
from oddfleet.zoo.readers.pictures import SUFFIXES, Pictures, decode, survey
from oddfleet.zoo.readers.records import find_field

FORMATS = "a folder with a folder of images for each class, CIFAR-10's binary files, MNIST-style IDX files, or hf:NAME"


def open_images(data: str) -> tuple[Pictures, Pictures | None]:
    """The training pictures, and the held-out ones if the data has a split for them."""
    if data.startswith(hub.PREFIX):
        return _open_hub(data)
    path = Path(data).expanduser().absolute()
    files = list_files(path)
    if found := [file for file in files if is_idx_images(file)]:
        return _open_idx(found, path)
    if found := [file for file in files if is_cifar(file)]:
        tests = [file for file in found if file.name.lower().startswith("test")]
        rest = [file for file in found if file not in tests]
        return read_cifar(rest or tests), read_cifar(tests) if rest and tests else None
    if path.is_dir() and (found := [file for file in files if file.suffix.lower() in SUFFIXES]):
        if others := sorted(set(files) - set(found)):
            logging.getLogger(__name__).warning("Skipped %d file(s), not images, such as %s.", len(others), others[0])
        return _open_folder(found, path)
    raise Error(f"{data} holds no labelled images. Give {FORMATS}.")


def _open_idx(files: Sequence[Path], path: Path) -> tuple[Pictures, Pictures | None]:
    # Download tools keep the packed file beside the unpacked one.
    files = [file for file in files if file.suffix != ".gz" or file.with_suffix("") not in files]
    training, held_out = split_files([Path(file.name) for file in files], Path())
    if len(training) > 1 or len(held_out) > 1:
        raise Error(
            f"{path} holds several sets of IDX images: {', '.join(file.name for file in files)}. "
            "Give one file as --data and another as --eval-data."
        )
    by_name = {Path(file.name): file for file in files}
    return read_idx(by_name[training[0]]), read_idx(by_name[held_out[0]]) if held_out else None


def _open_folder(files: Sequence[Path], folder: Path) -> tuple[Pictures, Pictures | None]:
    tops = {top.lower(): folder / top for top in {file.relative_to(folder).parts[0] for file in files}}
    training = next((tops[name] for name in TRAINING_NAMES if name in tops), None)
    # A folder named `train` that has no folders of its own is a class of vehicles.
    if training is None or not any(file.parent != training for file in files if file.is_relative_to(training)):
        return _read_classes(files, folder), None
    held_out = next((tops[name] for name in HELD_OUT_NAMES if name in tops), None)
    return _read_classes(files, training), _read_classes(files, held_out) if held_out else None


def _read_classes(files: Sequence[Path], folder: Path) -> Pictures:
    inside = [file for file in files if file.is_relative_to(folder)]
    if loose := [file for file in inside if file.parent == folder]:
        raise Error(f"{loose[0]} has no class. Move it into a folder that is named for its class, or remove it.")
    names = [file.relative_to(folder).parts[0] for file in inside]
    load = partial(_load_file, tuple(map(str, inside)))
    return _surveyed(load, fingerprint(inside), *_number(names))


def _load_file(files: Sequence[str], index: int) -> Image.Image:
    return decode(Path(files[index]), files[index])


def _open_hub(data: str) -> tuple[Pictures, Pictures | None]:
    training, held_out = hub.open_splits(data)
    pictures = _read_split(data, training)
    if pictures is None:
        raise Error(f"{data} has no labelled images in its training split.")
    return pictures, None if held_out is None else _read_split(data, held_out)


def _read_split(data: str, split: Any) -> Pictures | None:
    """None if the split has no labels, as the test sets of competitions do."""
    import datasets

    features = split.features
    image = next((name for name in features if isinstance(features[name], datasets.Image)), None)
    label = find_field(features, "label") or find_field(features, "labels")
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
    return decode(
        Path(cell["path"]) if cell["bytes"] is None else io.BytesIO(cell["bytes"]), f"{data}, row {index + 1}"
    )


def _number(values: Sequence[Any]) -> tuple[list[int], list[str]]:
    labels = {value: label for label, value in enumerate(sorted(set(values)))}
    return [labels[value] for value in values], list(map(str, labels))


def _surveyed(load: Callable[[int], Image.Image], key: str, labels: Sequence[int], classes: Sequence[str]) -> Pictures:
    _, (channels, side) = cached("survey", key, lambda _: survey(load, len(labels)))
    return Pictures(load, np.array(labels, np.int64), tuple(classes), channels, side)

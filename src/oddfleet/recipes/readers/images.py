"""Turns what `--data` names into labelled pictures, for training and held out."""

import io
import logging
import math
import os
import re
import struct
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from oddfleet.config.errors import Error
from oddfleet.config.units import format_names
from oddfleet.recipes.readers import hub
from oddfleet.recipes.readers.cache import Mapped, cached, fingerprint
from oddfleet.recipes.readers.files import (
    HELD_OUT_NAMES,
    TRAINING_NAMES,
    list_files,
    open_bytes,
    read_lines,
    split_files,
    split_of,
)
from oddfleet.recipes.readers.formats import ARROW_SUFFIXES, Fields, plain_name, read_json, read_table

# Labelled pictures, as every image reader returns them, and decoding one image file.

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow goes by content, not by name, and for some other formats would start another program.
_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES})
_SIXTEEN_BITS = re.compile(r";16[BLN]|, 65535\)")  # How Pillow's decoders name them, for PNG and TIFF, and for PPM.
_PERCENTILES = (0.1, 99.9)  # Not the extremes, or a single dead or hot pixel would take all the contrast.
Ranges = Mapping[str, tuple[float, float]]
"""For images of more than 8 bits, by Pillow's mode: the values that count as black and as white."""


@dataclass(frozen=True)
class Pictures:
    load: Callable[[int], Image.Image]
    """A picture by its index, in mode L or RGB, or grey with more than 8 bits. It pickles without the pixels."""
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    """The name of each label."""
    channels: int
    side: int
    """The shorter side of a typical picture, in pixels."""
    ranges: Ranges = field(default_factory=dict)

    def eight_bits(self, index: int) -> Image.Image:
        """One range serves all pictures, since how bright a picture is may be what tells its class."""
        image = self.load(index)
        if image.mode not in self.ranges:
            return image
        black, white = self.ranges[image.mode]
        levels = (np.asarray(image, np.float64) - black) * (255 / (white - black or 1))
        return Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8))


def decode(file: Path | IO[bytes], where: str) -> Image.Image:
    """The picture as a viewer shows it: upright, and on white where it is transparent."""
    try:
        with warnings.catch_warnings():
            # Pillow checks the header's size before it allocates, but by default only warns.
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file, formats=_FORMATS) as opened:
                is_cut = bool(_SIXTEEN_BITS.search(str(opened.tile)))
                image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Error(f"{where} is not a readable image ({error}). Replace or remove it.") from error
    if image.mode == "F" or image.mode.startswith("I"):
        return image if image.mode == "F" else Image.fromarray(np.asarray(image, np.int32))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.info["is_cut_to_8_bits"] = is_cut
    return image.convert(mode)


def survey(load: Callable[[int], Image.Image], count: int) -> tuple[int, int, Ranges]:
    """The channels, typical side and ranges. It decodes every picture, so that a damaged one shows before training."""
    shapes = []
    cut_levels: list[float] = []
    ends: dict[str, list[Any]] = {}
    for index, image in enumerate(map(load, range(count))):
        logging.getLogger(__name__).info("Checking image %d of %d", index + 1, count)
        shapes.append((len(image.getbands()), min(image.size)))
        if image.info.get("is_cut_to_8_bits"):
            cut_levels.extend(np.percentile(np.asarray(image), _PERCENTILES))
        elif image.mode in ("I", "F") and (finite := np.isfinite(np.asarray(image))).any():
            levels = np.percentile(np.asarray(image)[finite], _PERCENTILES, method="nearest")
            ends.setdefault(image.mode, []).extend(levels)
    if cut_levels and np.ptp(cut_levels) < 64:
        raise Error(
            "The colour images of 16 bits use under a quarter of their range, as 12-bit cameras do. Pillow reads only "
            "their upper 8 bits, so they would lose their contrast. Scale them to the whole range, or to 8 bits."
        )
    channels, sides = np.array(shapes).T
    ranges = {mode: (float(min(values)), float(max(values))) for mode, values in ends.items()}
    return int(channels.max()), int(np.median(sides)), ranges


# Reads images that are packed into binary files, gzipped or not: CIFAR-10's, and IDX files such as MNIST's.

_IDX_NAME = re.compile(r"images.idx[34]", re.IGNORECASE)
_CIFAR_NAME = re.compile(r"^(data_batch_\d+|test_batch)\.bin(\.gz)?$", re.IGNORECASE)
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32  # A label, and a plane of pixels for each colour.
_UNSIGNED_BYTES = b"\0\0\x08"


def open_packed(files: Sequence[Path], *, strict: bool) -> tuple[Pictures, Pictures | None] | None:
    """The training pictures and the held-out ones, or None if no file is of these kinds. See `open_images`."""
    for name, read in ((_IDX_NAME, _read_idx), (_CIFAR_NAME, _read_cifar)):
        if found := [file for file in files if name.search(file.name)]:
            # Download tools keep the packed file beside the unpacked one.
            found = [file for file in found if file.suffix != ".gz" or file.with_suffix("") not in found]
            training = [file for file in found if split_of(file.name) not in HELD_OUT_NAMES]
            splits = ([file for file in found if split_of(file.name) == split] for split in HELD_OUT_NAMES)
            held_out = next(filter(None, splits), [])
            if strict and not training:
                raise Error(f"{found[0]} is a test split, with none to train on beside it. To use it, add --all-files.")
            return read(training or found), read(held_out) if training and held_out else None
    return None


def _unpacked(files: Sequence[Path], blocks: Iterator[bytes], row_shape: tuple[int, ...]) -> Mapped:
    def fill(folder: Path) -> None:
        with (folder / "rows").open("wb") as rows:
            rows.writelines(blocks)

    return Mapped(cached("unpacked", fingerprint(files), fill)[0] / "rows", "u1", row_shape)


def _read_cifar(files: Sequence[Path]) -> Pictures:
    names = files[0].with_name("batches.meta.txt")
    classes = tuple(line.strip() for line in read_lines(names) if line.strip()) if names.is_file() else _CIFAR_CLASSES
    records = _unpacked(files, (block for file in files for block in _cifar_blocks(file)), (_CIFAR_RECORD_BYTES,))
    labels = records.array[:, 0].astype(np.int64)
    if labels.max() >= len(classes):
        raise Error(
            f"The batches in {names.parent}, record {labels.argmax() + 1}: the label is {labels.max()}, but there are "
            f"{len(classes)} classes. Download the binary version again."
        )
    return Pictures(partial(_load_planes, records), labels, classes, 3, 32)


def _cifar_blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(partial(file.read, 2**20), b"")
        count, rest = divmod(file.tell(), _CIFAR_RECORD_BYTES)
    if rest or not count:
        fault = f"ends inside record {count + 1}, which needs {_CIFAR_RECORD_BYTES} bytes" if rest else "is empty"
        raise Error(f"{path} {fault}. Download CIFAR-10's binary version again.")


def _load_planes(records: Mapped, index: int) -> Image.Image:
    return Image.fromarray(records.array[index, 1:].reshape(3, 32, 32).transpose(1, 2, 0))


def _read_idx(files: Sequence[Path]) -> Pictures:
    images, *others = files
    if others:
        raise Error(f"{images} and {others[0]} are two sets of images. Give one as --data and another as --eval-data.")
    prefix = images.name.lower().rpartition("images")[0]
    pattern = re.compile(rf"{re.escape(prefix)}labels.idx1", re.IGNORECASE)
    beside = [file for file in sorted(images.parent.iterdir()) if file.is_file() and pattern.match(file.name)]
    if not beside:
        raise Error(f"{images} has no labels. Put {prefix}labels-idx1-ubyte beside it.")
    pixels = _idx_array(images, dimensions=(3, 4))
    labels = _idx_array(beside[0], dimensions=(1,)).array.astype(np.int64)
    channels = math.prod(pixels.row_shape[2:])
    if channels not in (1, 3):
        raise Error(f"{images} holds arrays of shape {pixels.row_shape}, but images have 1 or 3 channels, at the end.")
    if len(labels) != len(pixels.array):
        raise Error(f"{images} has {len(pixels.array)} images, but {beside[0]} has {len(labels)} labels. Give a pair.")
    classes = tuple(map(str, range(labels.max() + 1)))
    return Pictures(partial(_load_pixels, pixels), labels, classes, channels, min(pixels.row_shape[:2]))


def _idx_array(path: Path, dimensions: tuple[int, ...]) -> Mapped:
    with open_bytes(path) as file:
        header = file.read(20)
    if len(header) < 4 or header[:3] != _UNSIGNED_BYTES or header[3] not in dimensions:
        raise Error(f"{path} does not start as an IDX file of bytes in {dimensions[0]} dimension(s) does.")
    if len(header) < 4 + 4 * header[3]:
        raise Error(f"{path} ends inside its header. Copy or download it again.")
    shape = struct.unpack_from(f">{header[3]}I", header, 4)
    if 0 in shape:
        raise Error(f"{path} is empty: its header gives the shape {shape}.")
    return _unpacked([path], _idx_blocks(path, shape), shape[1:])


def _idx_blocks(path: Path, shape: tuple[int, ...]) -> Iterator[bytes]:
    """Small blocks, so that a header that lies about its sizes allocates nothing."""
    promised = math.prod(shape)
    found = 0
    with open_bytes(path) as file:
        file.read(4 + 4 * len(shape))
        while found <= promised and (block := file.read(2**20)):
            found += len(block)
            yield block
    if found != promised:
        raise Error(
            f"{path} is damaged: its header promises {promised} bytes, for the shape {shape}, but it holds "
            f"{'more' if found > promised else found}. Copy or download it again."
        )


def _load_pixels(pixels: Mapped, index: int) -> Image.Image:
    return Image.fromarray(pixels.array[index].squeeze(2) if pixels.row_shape[2:] == (1,) else pixels.array[index])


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
        parts = {parent: names for parent, names in parts.items() if parent not in unnamed}
        unnamed = []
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

"""Reads MNIST-style IDX files, gzipped or not: `*images*idx3*` beside `*labels*idx1*`."""

import math
import re
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped, cached, fingerprint
from oddfleet.zoo.readers.files import open_bytes
from oddfleet.zoo.readers.pictures import Pictures, load_mapped

_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx_images(path: Path) -> bool:
    return bool(re.search(r"images.idx[34]", path.name, re.IGNORECASE))


def read_idx(images: Path) -> Pictures:
    labels_file = _find_labels(images)
    count, *shape = _read_shape(images, dimensions=(3, 4))
    if shape[2:] not in ([], [1], [3]):
        raise Error(f"{images} holds arrays of shape {shape}, but an image has 1 or 3 channels, which come last.")
    (label_count,) = _read_shape(labels_file, dimensions=(1,))
    if label_count != count:
        raise Error(f"{images} has {count} images, but {labels_file} has {label_count} labels. Give a matching pair.")

    def fill(folder: Path) -> None:
        for name, file, sizes in (("pixels", images, [count, *shape]), ("labels", labels_file, [count])):
            with (folder / name).open("wb") as out:
                out.writelines(_read_body(file, sizes))

    folder, _ = cached("idx", fingerprint([images, labels_file]), fill)
    channels = math.prod(shape[2:])
    pixels = Mapped(folder / "pixels", "u1", tuple(shape if channels == 3 else shape[:2]))
    labels = np.fromfile(folder / "labels", np.uint8).astype(np.int64)
    classes = tuple(map(str, range(labels.max() + 1)))
    return Pictures(partial(load_mapped, pixels), labels, classes, channels, min(shape[:2]))


def _find_labels(images: Path) -> Path:
    prefix = images.name.lower().rpartition("images")[0]
    for file in sorted(images.parent.iterdir()):
        if file.is_file() and re.match(rf"{re.escape(prefix)}labels.idx1", file.name.lower()):
            return file
    raise Error(f"{images} has no labels. Put {prefix}labels-idx1-ubyte beside it.")


def _read_shape(path: Path, dimensions: tuple[int, ...]) -> tuple[int, ...]:
    with open_bytes(path) as file:
        header = file.read(20)
    if len(header) < 4 or header[:3] != _UNSIGNED_BYTES or header[3] not in dimensions:
        raise Error(f"{path} does not start as an IDX file of bytes in {dimensions[0]} dimension(s) does.")
    if len(header) < 4 + 4 * header[3]:
        raise Error(f"{path} ends inside its header. Copy or download it again.")
    shape = struct.unpack_from(f">{header[3]}I", header, 4)
    if 0 in shape:
        raise Error(f"{path} is empty: its header gives the shape {shape}.")
    return shape


def _read_body(path: Path, shape: list[int]) -> Iterator[bytes]:
    """Small blocks, so that a header that lies about its sizes allocates nothing."""
    promised, found = math.prod(shape), 0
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

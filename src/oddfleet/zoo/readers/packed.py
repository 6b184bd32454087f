"""Reads images that are packed into binary files, gzipped or not: CIFAR-10's, and IDX files such as MNIST's."""

import math
import re
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped, cached, fingerprint
from oddfleet.zoo.readers.decoding import read_lines
from oddfleet.zoo.readers.files import HELD_OUT_NAMES, open_bytes, split_of
from oddfleet.zoo.readers.pictures import Pictures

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


def _load_pixels(pixels: Mapped, index: int) -> Image.Image:
    return Image.fromarray(pixels.array[index].squeeze(2) if pixels.row_shape[2:] == (1,) else pixels.array[index])

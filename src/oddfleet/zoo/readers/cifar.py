"""Reads CIFAR-10's binary files, in which a record is one byte of label and three planes of 32 × 32 pixels."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped, cached, fingerprint
from oddfleet.zoo.readers.decoding import read_lines
from oddfleet.zoo.readers.files import open_bytes
from oddfleet.zoo.readers.pictures import Pictures, load_mapped

SIDE = 32
RECORD_BYTES = 1 + 3 * SIDE * SIDE
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def is_cifar(path: Path) -> bool:
    return bool(re.fullmatch(r"(data_batch_\d+|test_batch)\.bin(\.gz)?", path.name, re.IGNORECASE))


def read_cifar(files: Sequence[Path]) -> Pictures:
    names = files[0].with_name("batches.meta.txt")
    classes = tuple(line.strip() for line in read_lines(names) if line.strip()) if names.is_file() else CLASSES

    def fill(folder: Path) -> None:
        with (folder / "pixels").open("wb") as pixels, (folder / "labels").open("wb") as labels:
            for file in files:
                for records in _read_records(file, len(classes)):
                    labels.write(records[:, 0].tobytes())
                    pixels.write(records[:, 1:].reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1).tobytes())

    folder, _ = cached("cifar", [fingerprint(files), len(classes)], fill)
    load = partial(load_mapped, Mapped(folder / "pixels", "u1", (SIDE, SIDE, 3)))
    return Pictures(load, np.fromfile(folder / "labels", np.uint8).astype(np.int64), classes, 3, SIDE)


def _read_records(path: Path, classes: int) -> Iterator[NDArray[np.uint8]]:
    count = 0
    with open_bytes(path) as file:
        while block := file.read(1000 * RECORD_BYTES):
            if len(block) % RECORD_BYTES:
                raise Error(
                    f"{path} ends inside record {count + len(block) // RECORD_BYTES + 1}: CIFAR-10's records have "
                    f"{RECORD_BYTES} bytes each. Download the binary version again."
                )
            records = np.frombuffer(block, np.uint8).reshape(-1, RECORD_BYTES)
            if len(bad := np.flatnonzero(records[:, 0] >= classes)):
                raise Error(
                    f"{path}, record {count + bad[0] + 1}: the label is {records[bad[0], 0]}, but there are "
                    f"{classes} classes. Download the binary version again."
                )
            count += len(records)
            yield records
    if not count:
        raise Error(f"{path} is empty. Download it again.")

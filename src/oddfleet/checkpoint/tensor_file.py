"""Writing safetensors files a tensor at a time. The library writes only from a whole dict."""

import hashlib
import json
import math
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from oddfleet.comm.raw import dtype_name, host_bytes
from oddfleet.pieces.tensor_reader import DTYPE_CODES, Entry
from oddfleet.pieces.trim import trim_heap
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import USE_ANOTHER, StoredFile
from oddfleet.spec.stored import flush_to_disk


def file_order(entries: Iterable[Entry]) -> list[Entry]:
    """The widest elements first, so that every tensor is aligned."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def write_tensors(path: Path, entries: Sequence[Entry], tensors: Iterable[Tensor], *, trim: bool = True) -> StoredFile:
    """Write a new file from `tensors`, which come in the order of `entries`, and flush it to the disk.

    `trim` returns their memory to the system as they pass, which would slow down a thread that trains meanwhile.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape, dtype in entries:
        if dtype not in DTYPE_CODES:
            raise Error(f"{name} is of {dtype_name(dtype)}, which safetensors can't store. Use another dtype.")
        end = offset + math.prod(shape) * dtype.itemsize
        header[name], offset = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": [offset, end]}, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256()
    with path.open("xb") as file:

        def write(data: bytes | memoryview) -> None:
            digest.update(data)
            file.write(data)

        write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            write(host_bytes(tensor))
            size_bytes = tensor.nbytes
            del tensor  # Before the next one arrives.
            trim_heap(size_bytes * trim)
        file.flush()
        flush_to_disk(file.fileno())
        return StoredFile(path.name, file.tell(), digest.hexdigest())


def verify(folder: Path, stored: StoredFile) -> None:
    if problem := stored.size_problem(folder):
        raise Error(problem)
    with (folder / stored.name).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:
            raise Error(f"{folder / stored.name} doesn't match its checksum: it was altered or damaged. {USE_ANOTHER}")

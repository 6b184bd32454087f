"""Safetensors files, a tensor at a time. The library reads that way, but it writes only from a whole dict."""

import hashlib
import json
import math
import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from oddfleet.comm.raw import dtype_name, host_bytes
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import StoredFile

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def file_order(entries: Iterable[Entry]) -> list[Entry]:
    """The widest elements first, so that every tensor is aligned."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def write_tensors(path: Path, entries: Sequence[Entry], tensors: Iterable[Tensor]) -> StoredFile:
    """Write a new file from `tensors`, which come in the order of `entries`, and flush it to the disk."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape, dtype in entries:
        if dtype not in _CODES:
            raise Error(f"{name} is of {dtype_name(dtype)}, which safetensors can't store. Use another dtype.")
        end = offset + math.prod(shape) * dtype.itemsize
        header[name], offset = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [offset, end]}, end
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
            del tensor  # Before the next one arrives.
        file.flush()
        os.fsync(file.fileno())
        return StoredFile(path.name, file.tell(), digest.hexdigest())


def verify(folder: Path, stored: StoredFile) -> None:
    path = folder / stored.name
    advice = "Use another checkpoint, or copy this one again."
    if not path.is_file():
        raise Error(f"{path} is missing from its checkpoint. {advice}")
    if (size_bytes := path.stat().st_size) != stored.size_bytes:
        raise Error(f"{path} has {size_bytes} bytes in place of {stored.size_bytes}: it was cut or altered. {advice}")
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:
            raise Error(f"{path} doesn't match its checksum: it was altered or damaged. {advice}")


class TensorReader:
    """The tensors of some files. Each header is checked against its file's size before anything is allocated."""

    def __init__(self, paths: Iterable[Path]) -> None:
        dtypes: Mapping[str, torch.dtype] = {code: dtype for dtype, code in _CODES.items()}
        self.entries: dict[str, Entry] = {}
        self.paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        view = file.get_slice(name)
                        self.entries[name] = Entry(name, tuple(view.get_shape()), dtypes[view.get_dtype()])
                        self.paths[name] = path
            except (safetensors.SafetensorError, KeyError) as error:
                raise Error(f"{path} is no valid safetensors file ({error}). Use another checkpoint.") from None

    def read(self, name: str) -> Tensor:
        """A copy, from a mapping that ends at once: one kept open would hold all that was read in memory."""
        with safetensors.safe_open(self.paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name).clone()
        return tensor

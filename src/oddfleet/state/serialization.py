"""Values and tensors in files, with no pickling: strict JSON, and safetensors a tensor or a box of one at a time."""

import hashlib
import json
import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import safetensors
import torch
from torch import Tensor

from oddfleet.comm.raw import dtype_name, host_bytes
from oddfleet.config.errors import Error
from oddfleet.config.manifest import USE_ANOTHER, StoredFile
from oddfleet.config.stored import flush_to_disk
from oddfleet.state.shard import Box
from oddfleet.system.limits import trim_heap

# Nested Python values as strict JSON and named tensors, and back, with no pickling.
#
# What JSON lacks is written as an object whose one key starts with `$`.


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Its tensors are added to `tensors`, under `name` and their path."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Tensor | numpy.ndarray):
        while name in tensors:
            name += "'"
        tensors[name] = value.detach().to_dense() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"$tensor" if isinstance(value, Tensor) else "$array": name}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        pairs = [[encode(key, name, tensors), encode(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        if isinstance(value, Counter):
            return {"$counter": pairs}
        return dict(pairs) if all(isinstance(key, str) and key[:1] != "$" for key in value) else {"$dict": pairs}
    raise Error(
        f"{name} is a {type(value).__name__}, which can't be saved. A checkpoint holds tensors, numbers, strings, "
        "None, and lists, tuples and dicts of them."
    )


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case list():
            return [decode(item, tensors) for item in value]
        case {"$float": text}:
            return float(text)
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$tuple": items}:
            return tuple(decode(items, tensors))
        case {"$counter": pairs}:
            return Counter(dict(decode(pairs, tensors)))
        case {"$dict": pairs}:
            return dict(decode(pairs, tensors))
        case dict():
            return {key: decode(item, tensors) for key, item in value.items()}
    return value


# Reading safetensors files, a tensor or a box of one at a time.

DTYPE_CODES = {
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


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorReader:
    """The tensors of some files. Each header is checked against its file's size before anything is allocated."""

    def __init__(self, paths: Iterable[Path]) -> None:
        dtypes: Mapping[str, torch.dtype] = {code: dtype for dtype, code in DTYPE_CODES.items()}
        self.entries: dict[str, TensorEntry] = {}
        self.paths: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        view = file.get_slice(name)
                        self.entries[name] = TensorEntry(name, tuple(view.get_shape()), dtypes[view.get_dtype()])
                        self.paths[name] = path
                    # The library has checked that the tensors fill the file to its end, with no gap.
                    offset = path.stat().st_size
                    for name in reversed(file.offset_keys()):
                        offset -= self.entries[name].size_bytes
                        self._offsets[name] = offset
            except (safetensors.SafetensorError, KeyError) as error:
                raise Error(f"{path} is no valid safetensors file ({error}). Use another, or copy it again.") from None

    def read(self, name: str, box: Box = ()) -> Tensor:
        """A copy of a box, by default of all.

        It maps just this tensor. The library would parse the header each time, or if kept open, hold all that was read.
        """
        entry = self.entries[name]
        bounds = tuple(slice(*each) for each in box)
        if not entry.size_bytes:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")[bounds]
        mapped = numpy.memmap(self.paths[name], numpy.uint8, "c", self._offsets[name], entry.size_bytes)
        whole = torch.frombuffer(mapped, dtype=entry.dtype).view(entry.shape)
        return whole[bounds].clone(memory_format=torch.contiguous_format)


# Writing safetensors files a tensor at a time. The library writes only from a whole dict.


def file_order(entries: Iterable[TensorEntry]) -> list[TensorEntry]:
    """The widest elements first, so that every tensor is aligned."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def write_tensors(
    path: Path, entries: Sequence[TensorEntry], tensors: Iterable[Tensor], *, trim: bool = True
) -> StoredFile:
    """Write a new file from `tensors`, which come in the order of `entries`, and flush it to the disk.

    `trim` returns their memory to the system as they pass, which would slow down a thread that trains meanwhile.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape, dtype in entries:
        if dtype not in DTYPE_CODES:
            raise Error(f"{name} is of {dtype_name(dtype)}, which safetensors can't store. Use another dtype.")
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": [offset, end]}
        offset = end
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

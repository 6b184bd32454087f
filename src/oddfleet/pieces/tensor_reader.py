"""Reading safetensors files, a tensor or a box of one at a time."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy
import safetensors
import torch
from torch import Tensor

from oddfleet.pieces.piece import Box
from oddfleet.spec.errors import Error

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


class Entry(NamedTuple):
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
        self.entries: dict[str, Entry] = {}
        self.paths: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        view = file.get_slice(name)
                        self.entries[name] = Entry(name, tuple(view.get_shape()), dtypes[view.get_dtype()])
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
        entry, bounds = self.entries[name], tuple(slice(*each) for each in box)
        if not entry.size_bytes:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")[bounds]
        mapped = numpy.memmap(self.paths[name], numpy.uint8, "c", self._offsets[name], entry.size_bytes)
        whole = torch.frombuffer(mapped, dtype=entry.dtype).view(entry.shape)
        return whole[bounds].clone(memory_format=torch.contiguous_format)

"""A mark: a few numbers that stand for some rows, and are alike for rows that differ only by rounding."""

import functools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from oddfleet.rows.tree import leaves

_TOLERANCE = 0.05
_PERIOD = 65_521

Mark = list[Any]
"""A checksum of what must be equal. Then, for each field of floats or pixels, its values' count, a projection of them
and the sum of their squares."""


def mark_of(rows: Iterable[Any], before: Mark | None = None, *, exact_bytes: bool = False) -> Mark:
    """Of the rows that `before` stands for, and these. With `exact_bytes`, a matrix of bytes is text, not pixels."""
    exact, fields = (before[0], dict(before[1])) if before else (0, {})
    for row in rows:
        # Sorted, since the order of a dict that was built from a set differs between processes.
        for path, leaf in sorted(leaves(row, "", _is_numbers), key=lambda item: item[0]):
            if isinstance(leaf, str | bytes):
                text = leaf.encode(errors="replace") if isinstance(leaf, str) else leaf
                is_path = text.startswith((b"/", b"~/")) and b"\n" not in text
                exact = zlib.crc32(b"" if is_path else text, exact)
            elif (values := _as_array(leaf)) is not None:
                exact = zlib.crc32(str(values.shape).encode(), exact)
                is_pixels = values.dtype == numpy.uint8 and not (exact_bytes and values.ndim <= 2)
                if is_pixels or values.dtype.kind in "fc":
                    fields[path] = _projected(values, *fields.get(path, (0, 0.0, 0.0)))
                else:
                    exact = zlib.crc32(numpy.ascontiguousarray(values, numpy.int64).data, exact)
    return [exact, fields]


def alike(one: Mark | None, other: Mark | None) -> bool:
    """None is like anything."""
    if not one or not other:
        return True
    if one[0] != other[0] or one[1].keys() != other[1].keys():
        return False
    return all(
        abs(projection - other[1][path][1]) <= _TOLERANCE * math.sqrt(squares) + 1e-6
        for path, (_, projection, squares) in one[1].items()
    )


def _is_numbers(tree: Any) -> bool:
    """By its ends, since a list of tokens is long."""
    return isinstance(tree, list) and bool(tree) and type(tree[0]) is type(tree[-1]) and type(tree[0]) in (int, float)


def _as_array(leaf: Any) -> NDArray[Any] | None:
    if isinstance(leaf, Tensor):
        if leaf.layout != torch.strided:
            return None
        leaf = leaf.detach().cpu()
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy(force=True)
    if not isinstance(leaf, numpy.ndarray | numpy.generic | list | int | float):
        return None
    try:
        values = numpy.asarray(leaf)
    except ValueError:  # A list that only begins and ends with numbers.
        return None
    return values if values.dtype.kind in "biufc" else None


def _projected(values: NDArray[Any], count: int, projection: float, squares: float) -> list[float]:
    """A period of weights at a time, so that a large array needs no large copy."""
    flat, weights = values.reshape(-1).real, _weights()
    for start in range(0, len(flat), _PERIOD):
        part = flat[start : start + _PERIOD].astype(numpy.float64)
        part[~(numpy.abs(part) < 1e15)] = 0  # Missing values and masks.
        offset = count % _PERIOD
        projection += float(part @ weights[offset : offset + len(part)])
        squares += float(part @ part)
        count += len(part)
    return [count, projection, squares]


@functools.cache
def _weights() -> NDArray[numpy.float64]:
    """Two periods. They are spread over ±1, so that moving a value changes the projection."""
    return numpy.tile(numpy.sin(numpy.arange(1, _PERIOD + 1, dtype=numpy.float64) ** 2), 2)

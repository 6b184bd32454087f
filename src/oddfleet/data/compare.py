"""Checking that ranks have the same data, by a sample. Each loads other rows of a batch, so no step would show it.

Tokens and labels must be equal. Floats and pixels need only be close, since machines decode and round differently.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from oddfleet.comm.group import Group
from oddfleet.comm.raw import host_bytes
from oddfleet.data.loading import Request, Source
from oddfleet.rows.batch import Position
from oddfleet.rows.tree import leaves
from oddfleet.spec.errors import Error

_ROWS = 8
_REPEATS = 12
_TOLERANCE = 0.05


def require_same_rows(group: Group, source: Source) -> None:
    """Of a dataset that can be indexed. On one machine files are the same, so only rows in memory are compared."""
    if group.size == 1:
        return
    one_machine = len({(member.host, member.address) for member in group.members}) == 1
    size = len(source.dataset)
    rows = sorted({index * (size - 1) // (_ROWS - 1) for index in range(_ROWS)})
    sample = [_mark(source, row) for row in rows] if not one_machine or _in_memory(source.dataset) else None
    first, *others = group.exchange("a sample of the data", sample)
    for rank, theirs in enumerate(others, start=1):
        for row, a, b in zip(rows, first or [], theirs or [], strict=False):
            if _alike(a, b):
                continue
            # A dataset with a generator of its own gives other values each time.
            steady = all(_alike(sample and sample[rows.index(row)], _mark(source, row)) for _ in range(_REPEATS))
            if not all(group.exchange("whether the data is steady", steady)):
                return
            raise Error(
                f"Row {row} of the dataset is another on rank {group.name(rank)} than on rank {group.name(0)}. Give "
                "every machine the same data in the same order: sort lists of files, and seed data that is generated."
            )


def _in_memory(dataset: Any) -> bool:
    return _in_memory(dataset.dataset) if type(dataset) is Subset else type(dataset) in (TensorDataset, Tensor, list)


def _mark(source: Source, row: int) -> list[Any] | None:
    """A checksum of what must be equal, then a projection of each other tensor and its norm. None if it can't load."""
    try:
        data = dataclasses.replace(source, shuffle=False)[Request(Position("", 0, row), (1,), 0)].data
    except Exception:  # If the row is broken, the batch that needs it says so.
        return None
    exact, projections = 0, []
    for _, leaf in sorted(leaves(data, ""), key=lambda item: item[0]):
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            continue
        exact = zlib.crc32(str(tuple(leaf.shape)).encode(), exact)
        if leaf.is_floating_point() or leaf.is_complex() or leaf.dtype == torch.uint8:
            values = leaf.detach().cpu().flatten().real.double().nan_to_num(0, 0, 0)
            weights = torch.arange(1, len(values) + 1, dtype=torch.float64, device="cpu").square().sin()
            projections.append([float(values @ weights), float(values.norm())])
        else:
            exact = zlib.crc32(host_bytes(leaf.long()), exact)
    return [exact, *projections]


def _alike(a: Sequence[Any] | None, b: Sequence[Any] | None) -> bool:
    if not a or not b:
        return True
    if a[0] != b[0] or len(a) != len(b):
        return False
    return not any(abs(x - y) > _TOLERANCE * norm + 1e-6 for (x, norm), (y, _) in zip(a[1:], b[1:], strict=True))

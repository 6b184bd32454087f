"""The identity of a dataset, to compare it between ranks and with a checkpoint's.

Each rank loads other rows of a batch, so no step would show a difference. Tokens, labels and text must be equal. Floats
and pixels need only be close, since machines decode and round differently, and absolute paths don't count.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from oddfleet.comm.group import Group
from oddfleet.data.loading import Request, Source
from oddfleet.data.marks import Mark, alike, mark_of
from oddfleet.rows.batch import Position
from oddfleet.rows.tree import leaves
from oddfleet.spec.errors import MismatchError

_BLOCKS = 256
_MOST_LISTED_ROWS = 40  # Of a block. Python looks at each.
_MOST_TABLE_BYTES = 1 << 19  # Of a block, since a table may be larger than memory.
_LEAST_SAMPLE, _MOST_SAMPLE, _SAMPLE_BYTES = 8, 256, 1 << 23
_ROW_REPEATS, _SAMPLE_REPEATS = 12, 3
_LOADED = "loaded"

Marks = dict[str, list[Mark | None]]
"""By kind: of blocks of the rows that a dataset holds ready, and of a sample as the model would get it."""

_ADVICE = "Give every machine the same data in the same order: sort lists of files, and seed data that is generated."


def marks_of(source: Source, *, loading: bool = True) -> Marks:
    """Of a dataset that can be indexed."""
    held: list[Mark | None] = [mark_of(block, exact_bytes=True) for block in _blocks(source.dataset)]
    return {f"held in a {type(source.dataset).__name__}": held, _LOADED: _load_sample(source) if loading else []}


def first_difference(source: Source, ours: Marks, theirs: Marks) -> tuple[str, int] | None:
    """The kind of mark that differs first, and about which row it is of."""
    size = len(source.dataset)
    for kind, marks in ours.items():
        if not marks or not theirs.get(kind):
            continue
        if len(marks) != len(theirs[kind]):
            return kind, 0
        for index, (one, other) in enumerate(zip(marks, theirs[kind], strict=True)):
            if not alike(one, other):
                return kind, _spread(size, len(marks))[index] if kind == _LOADED else index * size // len(marks)
    return None


def is_steady(source: Source, kind: str, row: int) -> bool:
    """A dataset with a generator of its own gives other values each time, which say nothing about the data."""
    if kind != _LOADED:
        return True
    first = _load_mark(source, row)
    if not all(alike(first, _load_mark(source, row)) for _ in range(_ROW_REPEATS)):
        return False
    sample = _load_sample(source)  # An augmentation that is rare shows only among many rows.
    return all(all(map(alike, sample, _load_sample(source))) for _ in range(_SAMPLE_REPEATS))


def still_valid(source: Source, marks: Marks) -> Marks:
    """Without the loaded rows, if the run changes those as it goes, as a curriculum does."""
    if not marks.get(_LOADED) or alike(marks[_LOADED][0], _load_mark(source, 0)):
        return marks
    return marks | {_LOADED: []}


def require_same_rows(group: Group, source: Source) -> None:
    """On one machine files are the same, so nothing is loaded there unless what the dataset holds differs."""
    if group.size == 1:
        return
    is_one_machine = len({(member.host, member.address) for member in group.members}) == 1
    loading = not is_one_machine or not _all_alike(group.exchange("the data's arrays", _arrays_mark(source.dataset)))
    first, *others = group.exchange("the data", marks_of(source, loading=loading))
    found = {rank: first_difference(source, first, theirs) for rank, theirs in enumerate(others, start=1)}
    odd = {rank: difference for rank, difference in found.items() if difference}
    if not odd:
        return
    rank, (kind, row) = next(iter(odd.items()))
    if all(group.exchange("whether the data is steady", is_steady(source, kind, row))):
        raise MismatchError(
            f"Row {row} of the dataset{', or one soon after,' * (kind != _LOADED)} is another on rank "
            f"{group.name(rank)} than on rank {group.name(0)}. {_ADVICE}",
            odd,
        )


def require_same_start(group: Group, mark: Mark) -> None:
    """Of a dataset that can only be iterated: `mark` is of the rows so far."""
    first, *others = group.exchange("the first rows of the data", mark)
    if odd := [rank for rank, theirs in enumerate(others, start=1) if not alike(first, theirs)]:
        raise MismatchError(
            f"The dataset yields other rows on rank {group.name(odd[0])} than on rank {group.name(0)}. {_ADVICE}", odd
        )


def _all_alike(marks: Sequence[Mark]) -> bool:
    return all(alike(marks[0], mark) for mark in marks)


def _arrays_mark(dataset: Any) -> Mark:
    """Of the beginnings of the arrays among its attributes. They may be anything, so this is only a hint."""
    arrays = (value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, Tensor | numpy.ndarray))
    dense = [array for array in arrays if _is_dense(array) and array.nbytes]
    return mark_of([array[: 1 + _SAMPLE_BYTES * len(array) // array.nbytes] for array in dense], exact_bytes=True)


def _is_dense(array: Any) -> bool:
    return array.ndim > 0 and not getattr(array, "is_sparse", False)


def _blocks(dataset: Any) -> Iterator[list[Any]]:
    """Runs of the rows that it holds ready, so that none of the user's code runs. Nothing for any other dataset."""
    kind = type(dataset)
    if kind is Subset:  # Its indices are compared with the settings.
        yield from _blocks(dataset.dataset)
    elif kind is ConcatDataset:
        yield from itertools.chain.from_iterable(map(_blocks, dataset.datasets))
    elif kind is TensorDataset or kind in (Tensor, numpy.ndarray):
        arrays = dataset.tensors if kind is TensorDataset else [dataset]
        for rows in _ranges(len(dataset)):
            yield [tuple(array[rows.start : rows.stop] for array in arrays if _is_dense(array))]
    elif kind in (list, tuple):
        for rows in _ranges(len(dataset)):
            yield [dataset[rows[index]] for index in _spread(len(rows), _MOST_LISTED_ROWS)]
    elif kind.__module__ == "datasets.arrow_dataset":
        table = dataset.with_format("arrow")
        # By a power of two, since the bytes depend a little on how a machine has cut the table into chunks.
        most = max(_MOST_TABLE_BYTES >> (dataset.data.nbytes // dataset.data.num_rows).bit_length(), 1)
        for rows in _ranges(len(dataset)):
            block = table[rows.start : min(rows.stop, rows.start + most)]
            yield [{name: list(_values(block[name].combine_chunks())) for name in block.column_names}]


def _values(column: Any) -> Iterator[Any]:
    """The arrays and strings inside a column of Arrow's."""
    import pyarrow

    if pyarrow.types.is_struct(column.type):
        yield from itertools.chain.from_iterable(map(_values, column.flatten()))
    elif hasattr(column, "flatten"):
        yield from _values(column.flatten())
    elif pyarrow.types.is_primitive(column.type):
        yield column.drop_null().to_numpy(zero_copy_only=False)
    else:
        yield from column.to_pylist()


def _ranges(size: int) -> list[range]:
    count = min(size, _BLOCKS)
    return [range(index * size // count, (index + 1) * size // count) for index in range(count)]


def _spread(size: int, count: int) -> list[int]:
    """So many rows, or all, evenly from the first to the last."""
    return sorted({index * (size - 1) // max(count - 1, 1) for index in range(count)})


def _sample_size(source: Source) -> int:
    """The larger its first row is, the fewer."""
    row_bytes = sum(
        leaf.nbytes for _, leaf in leaves(_load(source, 0), "") if isinstance(leaf, Tensor) and _is_dense(leaf)
    )
    return min(max(_SAMPLE_BYTES >> row_bytes.bit_length(), _LEAST_SAMPLE), _MOST_SAMPLE)


def _load_sample(source: Source) -> list[Mark | None]:
    return [_load_mark(source, row) for row in _spread(len(source.dataset), _sample_size(source))]


def _load_mark(source: Source, row: int) -> Mark | None:
    data = _load(source, row)
    return None if data is None else mark_of([data])


def _load(source: Source, row: int) -> Any:
    try:
        return dataclasses.replace(source, shuffle=False)[Request(Position("", 0, row), (1,), 0)].data
    except Exception:  # If the row is broken, the batch that needs it says so.
        return None

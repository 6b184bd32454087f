"""What `Trainer.batches` returns, and the trainer's memory of how far it has come in each."""

import dataclasses
import itertools
import math
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Integral
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
)

from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.config.errors import Error, MismatchError
from oddfleet.config.options import check_positive
from oddfleet.data.batch import Batch, LoadedBatch, Position
from oddfleet.data.loading import (
    CHANGED_DATA,
    BatchSource,
    LoadRequest,
    Mark,
    Portion,
    Read,
    alike,
    as_sampled,
    from_indexed,
    from_iterable,
    in_order,
    mark_of,
)
from oddfleet.data.trees import leaves

# The identity of a dataset, to compare it between ranks and with a checkpoint's.
#
# Each rank loads other rows of a batch, so no step would show a difference. Tokens, labels and text must be equal.
# Floats and pixels need only be close, since machines decode and round differently, and absolute paths don't count.

_BLOCKS = 256
_MOST_LISTED_ROWS = 40  # Of a block. Python looks at each.
_MOST_TABLE_BYTES = 1 << 19  # Of a block, since a table may be larger than memory.
_LEAST_SAMPLE = 8
_MOST_SAMPLE = 256
_SAMPLE_BYTES = 1 << 23
_ROW_REPEATS, _SAMPLE_REPEATS = 12, 3
_LOADED = "loaded"

DatasetMarks = dict[str, list[Mark | None]]
"""By kind: of blocks of the rows that a dataset holds ready, and of a sample as the model would get it."""

_ADVICE = "Give every machine the same data in the same order: sort lists of files, and seed data that is generated."


def marks_of(source: BatchSource, *, loading: bool = True) -> DatasetMarks:
    """Of a dataset that can be indexed."""
    held: list[Mark | None] = [mark_of(block, exact_bytes=True) for block in _blocks(source.dataset)]
    return {f"held in a {type(source.dataset).__name__}": held, _LOADED: _load_sample(source) if loading else []}


def first_difference(source: BatchSource, ours: DatasetMarks, theirs: DatasetMarks) -> tuple[str, int] | None:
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


def is_steady(source: BatchSource, kind: str, row: int) -> bool:
    """A dataset with a generator of its own gives other values each time, which say nothing about the data."""
    if kind != _LOADED:
        return True
    first = _load_mark(source, row)
    if not all(alike(first, _load_mark(source, row)) for _ in range(_ROW_REPEATS)):
        return False
    sample = _load_sample(source)  # An augmentation that is rare shows only among many rows.
    return all(all(map(alike, sample, _load_sample(source))) for _ in range(_SAMPLE_REPEATS))


def still_valid(source: BatchSource, marks: DatasetMarks) -> DatasetMarks:
    """Without the loaded rows, if the run changes those as it goes, as a curriculum does."""
    if not marks.get(_LOADED) or alike(marks[_LOADED][0], _load_mark(source, 0)):
        return marks
    return marks | {_LOADED: []}


def require_same_samples(group: Group, source: BatchSource) -> None:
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


def _sample_size(source: BatchSource) -> int:
    """The larger its first row is, the fewer."""
    sample_bytes = sum(
        leaf.nbytes for _, leaf in leaves(_load(source, 0), "") if isinstance(leaf, Tensor) and _is_dense(leaf)
    )
    return min(max(_SAMPLE_BYTES >> sample_bytes.bit_length(), _LEAST_SAMPLE), _MOST_SAMPLE)


def _load_sample(source: BatchSource) -> list[Mark | None]:
    return [_load_mark(source, row) for row in _spread(len(source.dataset), _sample_size(source))]


def _load_mark(source: BatchSource, row: int) -> Mark | None:
    data = _load(source, row)
    return None if data is None else mark_of([data])


def _load(source: BatchSource, row: int) -> Any:
    request = LoadRequest(Position("", 0, row), Portion((1,), 0, True))
    try:
        return dataclasses.replace(source, shuffle=False).load(request).data
    except Exception:  # If the row is broken, the batch that needs it says so.
        return None


class Positions:
    """A stream moves on when a batch is stepped on, not when it is loaded, so prefetching loses no samples."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._reached: dict[str, Position] = {}
        self.to_resume: dict[str, Position] = {}
        self._first_epochs: dict[str, int] = {}
        """With which each stream's latest loop began."""
        self._ends: dict[str, Position] = {}
        self.sampled_epochs = Counter[str]()
        """How many each stream's sampler has drawn in this process."""
        self.marks: dict[str, DatasetMarks] = {}
        """Of each indexed stream's data, from the first save on."""
        self._sources = weakref.WeakValueDictionary[str, BatchSource]()
        self._latest: BatchSource | None = None
        """It is kept alive, since a loop often ends before it saves."""
        self._compared: set[str] = set()

    def begin(self, stream: str, source: BatchSource) -> None:
        """Of a dataset that can be indexed, whose marks a save will need."""
        if self._sources.get(stream) is not source and stream not in self.to_resume:
            self.marks.pop(stream, None)
        self._sources[stream] = self._latest = source

    def start(self, stream: str, is_last: Callable[[int], bool]) -> tuple[Position, int]:
        """Where a new loop begins, and its first epoch. `is_last` says whether a place ends an epoch."""
        first = self._first_epochs.get(stream, 0)
        reached = self._reached.get(stream)
        if stream in self.to_resume:
            return self.to_resume[stream], first
        if reached and reached.epoch >= first:
            is_over = reached.epoch > first or is_last(reached.sample) or reached == self._ends.get(stream)
            first = self._first_epochs[stream] = reached.epoch + 1 if is_over else first
        return Position(stream, first, 0), first

    def ended(self, end: Position) -> None:
        """A loop has run out after the batch that ends there."""
        self._ends[end.stream] = end

    def check(self, batch: Batch) -> None:
        """Before a step, on all ranks."""
        for end in (loaded.end for loaded in batch.loaded):
            if isinstance(end, Read) and end.stream not in self._compared:
                require_same_start(self._group, end.mark)
                self._compared.add(end.stream)
            if end.stream not in self._reached and self._group.rank == 0:
                self._warn_of_other_length(end.stream)

    def passed(self, batch: Batch) -> None:
        for loaded in batch.loaded:
            self._reached[loaded.end.stream] = loaded.end
            self.to_resume.pop(loaded.end.stream, None)

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for stream, position in self._reached.items():
            source = self._sources.get(stream)
            if source is not None:
                known = self.marks.get(stream)
                self.marks[stream] = still_valid(source, known) if known else marks_of(source)
            marks = position.mark if isinstance(position, Read) else self.marks.get(stream)
            state[stream] = [position.epoch, position.sample, *([marks] if marks else [])]
            state[stream] += [first] if (first := self._first_epochs.get(stream)) else []
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reached = {}
        self.marks = {}
        self._first_epochs = {}
        for stream, place in state.items():
            if len(place) > 2 and isinstance(place[-1], int):
                *place, self._first_epochs[stream] = place
            self._reached[stream] = Position(stream, *place[:2])
            match place:
                case [epoch, sample, list() as mark]:
                    self._reached[stream] = Read(stream, epoch, sample, mark[0], mark)
                case [_, _, dict() as marks]:
                    self.marks[stream] = marks
        self.to_resume = dict(self._reached)

    def _warn_of_other_length(self, stream: str) -> None:
        """It may be another dataset on purpose, so this is no error."""
        samples, _, order = stream.partition(", ")
        for other in self.to_resume:
            if other.partition(", ")[2] == order:
                warnings.warn(
                    f"The checkpoint has a place in a dataset of {other.partition(', ')[0]}, and this one has "
                    f"{samples}. So these batches begin at their first row. If that is meant, pass another seed.",
                    stacklevel=4,
                )
                return


class Batches:
    """A loop starts at a first sample: of the next epoch, if a whole one has been stepped on.

    Once after `Trainer.load`, it goes on where the saved run stood.
    """

    def __init__(
        self,
        group: Group,
        source: BatchSource,
        epochs: int | None,
        workers: int,
        positions: Positions,
        split: Callable[[str, int, bool], Portion],
        batch_sampler: Any = None,
    ) -> None:
        self._indexed = _check(source, epochs, workers)
        self._sampler = batch_sampler
        if batch_sampler is not None and not self._indexed:
            raise Error("A sampler needs a dataset that can be indexed. Leave it out for one that is only iterated.")
        self._size = len(source.dataset) if isinstance(source.dataset, Sized) else None
        self._stream = f"{self._size} rows, seed {source.seed}{', shuffled' * source.shuffle}"
        if batch_sampler is not None:
            self._stream += f", by a {type(getattr(batch_sampler, 'sampler', batch_sampler)).__name__}"
        settings = {"the dataset": self._stream, "batch_size": source.batch_size, "drop_last": source.drop_last}
        facts = {name: str(value) for name, value in {**settings, "epochs": epochs}.items()}
        facts["the checksum of its subset's indices"] = str(_subset_checksum(source.dataset))
        require_same(
            group, "their batches", facts, "Give every rank the same dataset and arguments, and seed any random split."
        )
        if self._indexed:
            require_same_samples(group, source)
        self._most_workers = max(group.exchange("the number of workers", workers))
        self._group = group
        self._source = source
        self._epochs = epochs
        self._workers = workers
        self._positions = positions
        self._split = split
        self._epoch: int | None = None

    @property
    def epoch(self) -> int:
        """That of the latest batch, counted from 0."""
        resumed = self._positions.to_resume.get(self._stream)
        return self._epoch if self._epoch is not None else resumed.epoch if resumed else 0

    def __len__(self) -> int:
        """The number of batches in all epochs, from the very start."""
        if self._size is None or self._epochs is None:
            raise TypeError("These batches have no length: the dataset has none, or the epochs don't end.")
        if self._sampler is not None:
            return self._epochs * len(self._sampler)
        whole, rest = divmod(self._size, self._source.batch_size)
        return self._epochs * (whole + (rest > 0 and not self._source.drop_last))

    def __iter__(self) -> Iterator[LoadedBatch]:
        first, first_epoch = self._positions.start(self._stream, self._ends_an_epoch)
        stop = None if self._epochs is None else first_epoch + self._epochs
        epochs = itertools.count(first.epoch) if stop is None else range(first.epoch, stop)
        starts = (first if epoch == first.epoch else Position(self._stream, epoch, 0) for epoch in epochs)
        if self._indexed:
            self._check_resumed(first, stop)
            self._positions.begin(self._stream, self._source)
        loaded = None
        for loaded in self._load(self._source, starts, training=True):
            self._epoch = loaded.end.epoch
            yield loaded
        if loaded:
            self._positions.ended(loaded.end)
        if self._positions.to_resume.pop(self._stream, None) and loaded is None and self._group.rank == 0:
            warnings.warn(
                "The checkpoint had come to the end of these batches, so none are left. To go on, raise `epochs`, or "
                "loop over them again.",
                stacklevel=2,
            )

    def _ends_an_epoch(self, sample: int) -> bool:
        fewest = self._source.batch_size if self._source.drop_last else 1
        return self._sampler is None and self._size is not None and self._size - sample < fewest

    def _check_resumed(self, first: Position, stop: int | None) -> None:
        stored = self._positions.marks.get(self._stream) if self._stream in self._positions.to_resume else None
        is_over = first.epoch + (first.sample == self._size) >= (stop or math.inf)
        if stored is None or is_over:
            return
        difference = first_difference(self._source, marks_of(self._source), stored)
        if difference and is_steady(self._source, *difference):
            error = Error(CHANGED_DATA.format(f"row {difference[1]}, or one soon after, is not the same"))
            self._group.fail(error)
            raise error

    def _every_sample_once(self) -> Iterator[LoadedBatch]:
        source = dataclasses.replace(self._source, drop_last=False)
        return self._load(source, iter([Position(self._stream, 0, 0)]), training=False)

    def _load(self, source: BatchSource, starts: Iterator[Position], *, training: bool) -> Iterator[LoadedBatch]:
        def split(samples: int) -> Portion:
            return self._split(self._stream, samples, training)

        try:
            if self._indexed:
                places = (place for start in starts for place in self._places(source, start, training=training))
                yield from from_indexed(source, places, split, self._workers, self._most_workers)
            else:
                yield from from_iterable(source, starts, split)
        except Exception as error:  # A sample that only this rank loads may be broken.
            self._group.fail(error)
            raise

    def _places(self, source: BatchSource, start: Position, *, training: bool) -> Iterator[tuple[Position, int]]:
        sampler = self._sampler
        if sampler is None:
            return in_order(source, start)
        if not training:
            whole = BatchSampler(sampler.sampler, sampler.batch_size, False) if type(sampler) is BatchSampler else None
            return as_sampled(sampler if whole is None else whole, source.seed, start)
        # After a resume, a sampler with a generator of its own first goes through the epochs that it has missed.
        for epoch in range(self._positions.sampled_epochs[self._stream], start.epoch):
            deque(as_sampled(sampler, source.seed, Position(self._stream, epoch, 0)), maxlen=0)
        self._positions.sampled_epochs[self._stream] = start.epoch + 1
        return as_sampled(sampler, source.seed, start)


def batch_sampler_of(sampler: Any, batch_sampler: Any, batch_size: int | None, drop_last: bool) -> Any:
    """One for either argument of `Trainer.batches`, or None."""
    if batch_sampler is not None and (sampler is not None or batch_size is not None or drop_last):
        raise Error("A batch_sampler makes the batches itself. Leave sampler, batch_size and drop_last out.")
    for each in (sampler, batch_sampler, getattr(batch_sampler, "sampler", None)):
        refuse_distributed(each)
    for name, each in {"sampler": sampler, "batch_sampler": batch_sampler}.items():
        if each is not None and (not isinstance(each, Iterable) or isinstance(each, Iterator)):
            raise Error(
                f"{name} must be a list, or have an __iter__ that starts afresh, unlike a {type(each).__name__}."
            )
    if sampler is None:
        return batch_sampler
    check_positive("batch_size", batch_size or 0, whole=True)
    return BatchSampler(sampler, int(batch_size or 0), drop_last)


def refuse_distributed(sampler: object) -> None:
    if isinstance(sampler, DistributedSampler):
        raise Error("Remove the DistributedSampler. Every rank sees the whole batch, and oddfleet shares its rows out.")


def for_evaluation(batches: Iterable[Any]) -> Iterator[Any]:
    if isinstance(batches, Batches):
        return batches._every_sample_once()
    if isinstance(batches, Mapping) or hasattr(batches, "shape") or not hasattr(batches, "__iter__"):
        raise Error(f"evaluate takes batches, not one {type(batches).__name__}. For a single batch, pass [batch].")
    return iter(batches)


def _subset_checksum(dataset: Any) -> int:
    """An unseeded `random_split` differs between ranks, and each loads other samples, so no batch would show it."""
    if not isinstance(dataset, Subset):
        return 0
    return checksum(torch.as_tensor(dataset.indices)) ^ _subset_checksum(dataset.dataset)


def _check(source: BatchSource, epochs: int | None, workers: int) -> bool:
    """Returns whether the dataset can be indexed."""
    dataset = source.dataset
    check_positive("batch_size", 0 if source.batch_size is None else source.batch_size, whole=True)
    check_positive("epochs", epochs, whole=True)
    for name, value in {"workers": workers, "seed": source.seed}.items():
        if not isinstance(value, Integral) or value < 0:
            raise Error(f"{name} must be a whole number of 0 or more, not {value!r}.")
    if isinstance(dataset, DataLoader):
        raise Error("batches takes a dataset, not a DataLoader. Pass its .dataset, or give its batches to step.")
    if isinstance(dataset, Mapping | str):
        raise Error(f"batches takes a dataset, not a {type(dataset).__name__}. Pass one split, such as data['train'].")
    indexed = (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    )
    if not indexed and not hasattr(dataset, "__iter__"):
        raise Error(f"A {type(dataset).__name__} is no dataset. It needs __len__ and __getitem__, or __iter__.")
    if isinstance(dataset, Iterator) and epochs != 1:
        raise Error("An iterator lasts for one epoch. Pass an object whose __iter__ starts afresh.")
    if isinstance(dataset, Sized) and len(dataset) < (source.batch_size if source.drop_last else 1):
        raise Error(f"The dataset has {len(dataset)} rows, too few for one batch. Use more data or smaller batches.")
    return indexed

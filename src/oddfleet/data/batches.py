"""What `Trainer.batches` returns, and the trainer's memory of how far it has come in each."""

import dataclasses
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.data.compare import (
    Marks,
    first_difference,
    is_steady,
    marks_of,
    require_same_rows,
    require_same_start,
    still_valid,
)
from oddfleet.data.loading import CHANGED_DATA, Portion, Read, Source, from_indexed, from_iterable
from oddfleet.rows.batch import Batch, LoadedRows, Position
from oddfleet.spec.errors import Error
from oddfleet.spec.options import check_positive


class Positions:
    """A stream moves on when a batch is stepped on, not when it is loaded, so prefetching loses no rows."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._reached: dict[str, Position] = {}
        self.to_resume: dict[str, Position] = {}
        self.marks: dict[str, Marks] = {}
        """Of each indexed stream's data, from the first save on."""
        self._sources = weakref.WeakValueDictionary[str, Source]()
        self._latest: Source | None = None
        """It is kept alive, since a loop often ends before it saves."""
        self._compared: set[str] = set()

    def begin(self, stream: str, source: Source) -> None:
        """Of a dataset that can be indexed, whose marks a save will need."""
        if self._sources.get(stream) is not source and stream not in self.to_resume:
            self.marks.pop(stream, None)
        self._sources[stream] = self._latest = source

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
            state[stream] = [position.epoch, position.row, *([marks] if marks else [])]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reached, self.marks = {}, {}
        for stream, place in state.items():
            self._reached[stream] = Position(stream, *place[:2])
            match place:
                case [epoch, row, list() as mark]:
                    self._reached[stream] = Read(stream, epoch, row, mark[0], mark)
                case [_, _, dict() as marks]:
                    self.marks[stream] = marks
        self.to_resume = dict(self._reached)

    def _warn_of_other_length(self, stream: str) -> None:
        """It may be another dataset on purpose, so this is no error."""
        rows, _, order = stream.partition(", ")
        for other in self.to_resume:
            if other.partition(", ")[2] == order:
                warnings.warn(
                    f"The checkpoint has a place in a dataset of {other.partition(', ')[0]}, and this one has {rows}. "
                    "So these batches begin at their first row. If that is meant, pass another seed.",
                    stacklevel=4,
                )
                return


class Batches:
    """Iterating starts at the first row, except once after `Trainer.load`, where the saved run stood."""

    def __init__(
        self,
        group: Group,
        source: Source,
        epochs: int | None,
        workers: int,
        positions: Positions,
        split: Callable[[int, bool], Portion],
    ) -> None:
        self._indexed = _check(source, epochs, workers)
        self._size = len(source.dataset) if isinstance(source.dataset, Sized) else None
        self._stream = f"{self._size} rows, seed {source.seed}{', shuffled' * source.shuffle}"
        settings = {"the dataset": self._stream, "batch_size": source.batch_size, "drop_last": source.drop_last}
        facts = {name: str(value) for name, value in {**settings, "epochs": epochs}.items()}
        facts["the checksum of its subset's indices"] = str(_subset_checksum(source.dataset))
        require_same(
            group, "their batches", facts, "Give every rank the same dataset and arguments, and seed any random split."
        )
        if self._indexed:
            require_same_rows(group, source)
        self._most_workers = max(group.exchange("the number of workers", workers))
        self._group, self._source, self._epochs, self._workers = group, source, epochs, workers
        self._positions, self._split = positions, split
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
        whole, rest = divmod(self._size, self._source.batch_size)
        return self._epochs * (whole + (rest > 0 and not self._source.drop_last))

    def __iter__(self) -> Iterator[LoadedRows]:
        first = self._positions.to_resume.get(self._stream, Position(self._stream, 0, 0))
        epochs = itertools.count(first.epoch) if self._epochs is None else range(first.epoch, self._epochs)
        starts = (first if epoch == first.epoch else Position(self._stream, epoch, 0) for epoch in epochs)
        if self._indexed:
            self._check_resumed(first)
            self._positions.begin(self._stream, self._source)
        loaded = None
        for loaded in self._load(self._source, starts, training=True):
            self._epoch = loaded.end.epoch
            yield loaded
        if self._positions.to_resume.pop(self._stream, None) and loaded is None and self._group.rank == 0:
            warnings.warn(
                "The checkpoint had come to the end of these batches, so none are left. To go on, raise `epochs`; in "
                "a loop that makes batches for each epoch, pass seed=epoch.",
                stacklevel=2,
            )

    def _check_resumed(self, first: Position) -> None:
        stored = self._positions.marks.get(self._stream) if self._stream in self._positions.to_resume else None
        is_over = first.epoch + (first.row == self._size) >= (self._epochs or math.inf)
        if stored is None or is_over:
            return
        difference = first_difference(self._source, marks_of(self._source), stored)
        if difference and is_steady(self._source, *difference):
            error = Error(CHANGED_DATA.format(f"row {difference[1]}, or one soon after, is not the same"))
            self._group.fail(error)
            raise error

    def _every_row_once(self) -> Iterator[LoadedRows]:
        source = dataclasses.replace(self._source, drop_last=False)
        return self._load(source, iter([Position(self._stream, 0, 0)]), training=False)

    def _load(self, source: Source, starts: Iterator[Position], *, training: bool) -> Iterator[LoadedRows]:
        def split(rows: int) -> Portion:
            return self._split(rows, training)

        try:
            if self._indexed:
                yield from from_indexed(source, starts, split, self._workers, self._most_workers)
            else:
                yield from from_iterable(source, starts, split)
        except Exception as error:  # A row that only this rank loads may be broken.
            self._group.fail(error)
            raise


def for_evaluation(batches: Iterable[Any]) -> Iterator[Any]:
    if isinstance(batches, Batches):
        return batches._every_row_once()
    if isinstance(batches, Mapping) or hasattr(batches, "shape") or not hasattr(batches, "__iter__"):
        raise Error(f"evaluate takes batches, not one {type(batches).__name__}. For a single batch, pass [batch].")
    return iter(batches)


def _subset_checksum(dataset: Any) -> int:
    """An unseeded `random_split` differs between ranks, and each loads other rows, so no batch would show it."""
    if not isinstance(dataset, Subset):
        return 0
    return checksum(torch.as_tensor(dataset.indices)) ^ _subset_checksum(dataset.dataset)


def _check(source: Source, epochs: int | None, workers: int) -> bool:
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

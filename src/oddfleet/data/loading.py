"""Fetching a rank's rows of each batch, from a dataset that can be indexed or from one that can only be iterated.

The global generators are seeded for each row by its place in the stream, so augmentation is the same on any fleet.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from oddfleet.data.marks import Mark, alike, mark_of
from oddfleet.data.order import shuffled_index, shuffled_stream
from oddfleet.rows.batch import LoadedRows, Position, cut_collated
from oddfleet.rows.generators import derive_seed, drew_since, generator_states, private_generators, seed_generators
from oddfleet.spec.errors import Error
from oddfleet.spec.shares import Split, rows_of

T = TypeVar("T")

_CPU = torch.device("cpu")
_PREFETCH = 2  # Batches a worker.

CHANGED_DATA = (
    "The checkpoint's place in these batches belongs to other data: {}. Give the run the data that it had, or pass "
    "another seed to go through the new data from its start."
)


@dataclass(frozen=True)
class Read(Position):
    """A place in a dataset that can only be iterated, with the mark of the epoch's rows before it."""

    checksum: int
    """The mark's exact part. A step compares it between the ranks, as it does the rest of the place."""
    mark: Mark = field(repr=False, compare=False)


class Portion(NamedTuple):
    split: Split
    taker: int | None
    """The entry that is this rank's, unless it is idle."""


class Request(NamedTuple):
    start: Position
    split: Split
    taker: int | None


@dataclass(frozen=True)
class Source(Dataset[LoadedRows]):
    """Everything that a worker needs to answer a request."""

    dataset: Any
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: Request) -> LoadedRows:
        return self.assemble(request, functools.partial(self.fetch, request.start))

    def fetch(self, start: Position, row: int) -> Any:
        """One item of the batch that begins at `start`."""
        position = start.row + row
        seed_generators(derive_seed(self.seed, start.epoch, position), _CPU)
        if self.shuffle:
            position = shuffled_index(position, len(self.dataset), derive_seed(self.seed, start.epoch))
        return self.dataset[position]

    def assemble(self, request: Request, fetch: Callable[[int], Any]) -> LoadedRows:
        held = (request.taker is not None and rows_of(request.split, request.taker)) or range(1)
        start, size = request.start, sum(request.split)
        end = Position(start.stream, start.epoch, start.row + size)
        return LoadedRows(self.collated(start, size, fetch, held), held, request.split, end)

    def collated(self, start: Position, size: int, fetch: Callable[[int], Any], rows: range) -> Any:
        """Some rows of the batch of `size` that begins at `start`."""
        with private_generators(derive_seed(self.seed, start.epoch, start.row), _CPU):
            items = [fetch(row) for row in rows]
            states = generator_states(_CPU)
            data = self.collate(items)
            if not drew_since(states, _CPU):
                return data
            # It draws for all its rows at once, as a masking collator does. So it must see the whole batch.
            items = [fetch(row) for row in range(size)]
            seed_generators(derive_seed(self.seed, start.epoch, start.row, "collate"), _CPU)
            return cut_collated(self.collate(items), range(size), rows)

    def reloadable(self, loaded: LoadedRows) -> LoadedRows:
        """In the rank's own process, since a worker would have to send the dataset along."""
        start = replace(loaded.end, row=loaded.end.row - len(loaded))
        fetch = functools.partial(self.fetch, start)
        return replace(loaded, load=functools.partial(self.collated, start, len(loaded), fetch))


def from_indexed(
    source: Source, starts: Iterable[Position], split: Callable[[int], Portion], workers: int, most_workers: int
) -> Iterator[LoadedRows]:
    """`starts` gives the place at which each epoch begins."""
    size = len(source.dataset)
    requests = (
        Request(Position(start.stream, start.epoch, row), *split(min(source.batch_size, size - row)))
        for start in starts
        for row in range(start.row, size - (source.batch_size - 1) * source.drop_last, source.batch_size)
    )
    # Shares change, so all ranks must split a batch at the same moment: when the most eager of them needs it.
    early = _ahead(requests, _PREFETCH * (most_workers - workers))
    if not workers:
        return map(source.reloadable, map(source.__getitem__, early))
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=early,
        num_workers=workers,
        prefetch_factor=_PREFETCH,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # Or it would draw from the user's.
    )
    return map(source.reloadable, loader)


def from_iterable(source: Source, starts: Iterable[Position], split: Callable[[int], Portion]) -> Iterator[LoadedRows]:
    """Every rank goes through all rows, and collates its own."""
    for start in starts:
        rows, mark = _skipped_to(source, start)
        differs = isinstance(start, Read) and not alike(start.mark, mark)
        # A dataset with a generator of its own gives other rows each time, which say nothing about the data.
        if differs and (isinstance(source.dataset, Iterator) or alike(mark, _skipped_to(source, start)[1])):
            raise Error(CHANGED_DATA.format(f"the first {start.row} rows are not the same"))
        row = start.row
        while True:
            with private_generators(0, _CPU):
                items = list(itertools.islice(rows, source.batch_size))
            if len(items) < (source.batch_size if source.drop_last else 1):
                break
            request = Request(Position(start.stream, start.epoch, row), *split(len(items)))
            row, mark = row + len(items), mark_of(items, mark)
            yield replace(
                source.assemble(request, items.__getitem__),
                end=Read(start.stream, start.epoch, row, mark[0], mark),
                load=functools.partial(source.collated, request.start, len(items), items.__getitem__),
            )
        if not row:  # Empty or used up, and endless epochs would never return.
            return


def _skipped_to(source: Source, start: Position) -> tuple[Iterator[Any], Mark]:
    """The epoch's rows from that place on, and the mark of those before it."""
    rows = _seeded(source, start.epoch)
    if source.shuffle:
        rows = shuffled_stream(rows, derive_seed(source.seed, start.epoch))
    with private_generators(0, _CPU):
        return rows, mark_of(itertools.islice(rows, start.row))


def _seeded(source: Source, epoch: int) -> Iterator[Any]:
    if hasattr(source.dataset, "set_epoch"):
        source.dataset.set_epoch(epoch)
    seed_generators(derive_seed(source.seed, epoch, 0), _CPU)
    for position, row in enumerate(source.dataset, start=1):
        yield row
        seed_generators(derive_seed(source.seed, epoch, position), _CPU)


def _ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, each made `count` turns before it is handed on."""
    waiting = deque(itertools.islice(items, count))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    yield from waiting


def _unchanged(item: Any) -> Any:
    return item

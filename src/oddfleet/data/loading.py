"""Fetching a rank's samples of each batch, from a dataset that can be indexed or from one that can only be iterated.

The global generators are seeded for each sample by its place in the stream, so augmentation is the same on any fleet.
"""

import copy
import functools
import hashlib
import itertools
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from oddfleet.config.errors import Error
from oddfleet.config.shares import Split, samples_of
from oddfleet.data.batch import LoadedBatch, Position, read_batch
from oddfleet.data.modes import derive_seed, drew_since, generator_states, private_generators, seed_generators
from oddfleet.data.trees import leaves, map_leaves

# The order of samples: a function of the seed and the position alone, whatever the fleet or the library versions.

T = TypeVar("T")

_ROUNDS = 4
_BUFFERED_SAMPLES = 1000


def shuffled_index(position: int, size: int, seed: int) -> int:
    """A permutation of range(size) that takes no memory: a Feistel network, repeated until it lands inside."""
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_ in range(_ROUNDS):
            mixed = hashlib.blake2b(b"%d %d %d" % (seed, round_, right), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(mixed) & mask)
        position = left << half_bits | right
        if position < size:
            return position


def shuffled_stream(samples: Iterable[T], seed: int) -> Iterator[T]:
    """What can't be indexed is mixed through a buffer."""
    buffer: list[T] = []
    for count, sample in enumerate(samples):
        if len(buffer) < _BUFFERED_SAMPLES:
            buffer.append(sample)
        else:
            place = derive_seed(seed, count) % _BUFFERED_SAMPLES
            yield buffer[place]
            buffer[place] = sample
    for position in range(len(buffer)):
        yield buffer[shuffled_index(position, len(buffer), seed)]


# A mark: a few numbers that stand for some samples, and are alike for samples that differ only by rounding.

_TOLERANCE = 0.05
_PERIOD = 65_521

Mark = list[Any]
"""A checksum of what must be equal. Then, for each field of floats or pixels, its values' count, a projection of them
and the sum of their squares."""


def mark_of(samples: Iterable[Any], before: Mark | None = None, *, exact_bytes: bool = False) -> Mark:
    """Of the samples that `before` stands for, and these. With `exact_bytes`, a matrix of bytes is text, not pixels."""
    exact, fields = (before[0], dict(before[1])) if before else (0, {})
    for sample in samples:
        # Sorted, since the order of a dict that was built from a set differs between processes.
        for path, leaf in sorted(leaves(sample, "", _holds_numbers), key=lambda item: item[0]):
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


def _holds_numbers(tree: Any) -> bool:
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
    flat = values.reshape(-1).real
    weights = _weights()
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


_CPU = torch.device("cpu")
_SAMPLED_BATCHES = 256
_PREFETCH = 2  # Batches a worker.

CHANGED_DATA = (
    "The checkpoint's place in these batches belongs to other data: {}. Give the run the data that it had, or pass "
    "another seed to go through the new data from its start."
)


@dataclass(frozen=True)
class Read(Position):
    """A place in a dataset that can only be iterated, with the mark of the epoch's samples before it."""

    checksum: int
    """The mark's exact part. A step compares it between the ranks, as it does the rest of the place."""
    mark: Mark = field(repr=False, compare=False)


@dataclass(frozen=True)
class Drawn(Position):
    """A place in a sampler's order, with the indices of the batch beside it. A step compares them between the ranks."""

    indices: tuple[Any, ...]


class Portion(NamedTuple):
    split: Split
    taker: int | None
    """The entry that is this rank's, unless it is idle."""
    is_shown: bool
    """Whether the collate has been shown to give this rank's samples as the whole batch has them."""


class LoadRequest(NamedTuple):
    start: Position
    portion: Portion


@dataclass(frozen=True)
class Items:
    """The samples of one global batch, each fetched when it is first needed."""

    size: int
    seed: tuple[int, ...]
    fetch: Any
    collate: Any
    """These two are None on the way from a worker, which would have to send the dataset along."""
    fetched: dict[int, Any] = field(default_factory=dict)

    @property
    def are_stacked(self) -> bool:
        return self.collate is collate_samples

    def collated(self, samples: Sequence[int]) -> Any:
        return self._collated(samples)[0]

    def holding(self, samples: range) -> tuple[Any, range]:
        data, drew = self._collated(samples)
        if drew and len(samples) < self.size:  # As a masking collator does, for all its samples at once.
            return self.collated(range(self.size)), range(self.size)
        return data, samples

    def sizes(self) -> list[int]:
        return [sum(_sizes(self.collated([sample]))) for sample in range(self.size)]

    def in_order(self, order: Sequence[int]) -> "Items":
        return replace(self, fetched={place: self.fetched[sample] for place, sample in enumerate(order)})

    def _collated(self, samples: Sequence[int]) -> tuple[Any, bool]:
        """Also whether the collate drew random numbers."""
        with private_generators(0, _CPU):
            for sample in samples:
                if sample not in self.fetched:
                    self.fetched[sample] = self.fetch(sample)
            part = () if len(samples) == self.size else (samples[0],)
            seed_generators(derive_seed(*self.seed, "collate", *part), _CPU)
            states = generator_states(_CPU)
            items = [self.fetched[sample] for sample in samples]
            # Copies, since a collate may take fields out of its items, and they may be collated again.
            data = self.collate([copy.copy(item) if isinstance(item, Mapping | list) else item for item in items])
            return data, drew_since(states, _CPU)


def _sizes(data: Any) -> Iterator[int]:
    return (leaf.numel() for _, leaf in leaves(data, "") if isinstance(leaf, Tensor))


@dataclass(frozen=True)
class BatchSource(Dataset[LoadedBatch]):
    """Everything that a worker needs to answer a request."""

    dataset: Any
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: LoadRequest) -> LoadedBatch:
        """In a worker. The items go along only if microbatches may have to be collated from them."""
        loaded = self.load(request)
        batch = read_batch(loaded)
        fetched = cast(Items, loaded.items).fetched if batch.uncut or not batch.shapes else {}
        return replace(loaded, items=Items(len(loaded), (), None, None, fetched))

    def received(self, loaded: LoadedBatch) -> LoadedBatch:
        """From a worker."""
        start = replace(loaded.end, sample=loaded.end.sample - len(loaded))
        return replace(loaded, items=self._items(start, len(loaded), cast(Items, loaded.items).fetched))

    def load(self, request: LoadRequest, fetched: Sequence[Any] = ()) -> LoadedBatch:
        start, (split, taker, is_shown) = request
        items = self._items(start, sum(split), dict(enumerate(fetched)))
        own = range(1) if taker is None else samples_of(split, taker) or range(1)
        data, held = items.holding(own if is_shown or items.are_stacked else range(items.size))
        return LoadedBatch(data, held, split, replace(start, sample=start.sample + items.size), items)

    def fetch(self, start: Position, sample: int) -> Any:
        """One item of the batch that begins at `start`."""
        position = start.sample + sample
        seed_generators(derive_seed(self.seed, start.epoch, position), _CPU)
        if isinstance(start, Drawn):
            return self.dataset[start.indices[sample]]
        if self.shuffle:
            position = shuffled_index(position, len(self.dataset), derive_seed(self.seed, start.epoch))
        return self.dataset[position]

    def _items(self, start: Position, size: int, fetched: dict[int, Any]) -> Items:
        fetch = functools.partial(self.fetch, start)
        return Items(size, (self.seed, start.epoch, start.sample), fetch, self.collate, fetched)


def in_order(source: BatchSource, start: Position) -> Iterator[tuple[Position, int]]:
    """The place and the size of each batch, to the end of the epoch."""
    size = len(source.dataset)
    for sample in range(start.sample, size - (source.batch_size - 1) * source.drop_last, source.batch_size):
        yield Position(start.stream, start.epoch, sample), min(source.batch_size, size - sample)


def as_sampled(batch_sampler: Any, seed: int, start: Position) -> Iterator[tuple[Position, int]]:
    """The same for a sampler. If it draws from the global generators, its order follows the seed and the epoch."""
    for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
        if hasattr(sampler, "set_epoch"):
            cast(Any, sampler).set_epoch(start.epoch)
    batches: Iterator[Any] | None = None
    sample = 0
    for chunk in itertools.count():  # Not all at once, since it may never end.
        with private_generators(derive_seed(seed, start.epoch, "sampler", chunk), _CPU):
            batches = batches or iter(batch_sampler)
            some = [tuple(map(_plain, indices)) for indices in itertools.islice(batches, _SAMPLED_BATCHES)]
        if not some:
            return
        for indices in some:
            if indices and sample >= start.sample:
                yield Drawn(start.stream, start.epoch, sample, indices), len(indices)
            sample += len(indices)


def _plain(index: Any) -> Any:
    return index.item() if isinstance(index, Tensor | numpy.generic) else index


def from_indexed(
    source: BatchSource,
    places: Iterable[tuple[Position, int]],
    split: Callable[[int], Portion],
    workers: int,
    most_workers: int,
) -> Iterator[LoadedBatch]:
    requests = (LoadRequest(start, split(size)) for start, size in places)
    # Shares change, so all ranks must split a batch at the same moment: when the most eager of them needs it.
    early = _ahead(requests, _PREFETCH * (most_workers - workers))
    if not workers:
        return map(source.load, early)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=early,
        num_workers=workers,
        prefetch_factor=_PREFETCH,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # Or it would draw from the user's.
    )
    return map(source.received, loader)


def from_iterable(
    source: BatchSource, starts: Iterable[Position], split: Callable[[int], Portion]
) -> Iterator[LoadedBatch]:
    """Every rank goes through all samples, and collates its own."""
    for start in starts:
        samples, mark = _skipped_to(source, start)
        differs = isinstance(start, Read) and not alike(start.mark, mark)
        # A dataset with a generator of its own gives other samples each time, which say nothing about the data.
        if differs and (isinstance(source.dataset, Iterator) or alike(mark, _skipped_to(source, start)[1])):
            raise Error(CHANGED_DATA.format(f"the first {start.sample} rows are not the same"))
        sample = start.sample
        while True:
            with private_generators(0, _CPU):
                items = list(itertools.islice(samples, source.batch_size))
            if len(items) < (source.batch_size if source.drop_last else 1):
                break
            request = LoadRequest(Position(start.stream, start.epoch, sample), split(len(items)))
            sample = sample + len(items)
            mark = mark_of(items, mark)
            yield replace(source.load(request, items), end=Read(start.stream, start.epoch, sample, mark[0], mark))
        if not sample:  # Empty or used up, and endless epochs would never return.
            return


def _skipped_to(source: BatchSource, start: Position) -> tuple[Iterator[Any], Mark]:
    """The epoch's samples from that place on, and the mark of those before it."""
    samples = _seeded(source, start.epoch)
    if source.shuffle:
        samples = shuffled_stream(samples, derive_seed(source.seed, start.epoch))
    with private_generators(0, _CPU):
        return samples, mark_of(itertools.islice(samples, start.sample))


def _seeded(source: BatchSource, epoch: int) -> Iterator[Any]:
    if hasattr(source.dataset, "set_epoch"):
        source.dataset.set_epoch(epoch)
    seed_generators(derive_seed(source.seed, epoch, 0), _CPU)
    for position, sample in enumerate(source.dataset, start=1):
        yield sample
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


def collate_samples(items: list[Any]) -> Any:
    """torch's default, except that a list of numbers, as Hugging Face's datasets yield, is one tensor's sample."""
    try:
        return default_collate([map_leaves(_as_tensor, item, is_leaf=_is_numbers) for item in items])
    except (RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"The dataset's items can't be stacked into a batch ({error}). Pass collate=, with a function that pads "
            "them, such as one of transformers' data collators."
        ) from None


def _is_numbers(tree: Any) -> bool:
    return isinstance(tree, list) and bool(tree) and all(isinstance(x, int | float) or _is_numbers(x) for x in tree)


def _as_tensor(_: str, leaf: Any) -> Any:
    # A Python float too, which torch's default would make a float64.
    return (
        torch.tensor(leaf)
        if _is_numbers(leaf) or (isinstance(leaf, float) and not isinstance(leaf, numpy.generic))
        else leaf
    )

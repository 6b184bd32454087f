"""A global batch, checked once, from which a rank takes its samples."""

import contextlib
import copy
import dataclasses
import functools
import gc
import math
import zlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from oddfleet.accelerator import copies_in_background, empty_cache, is_out_of_memory
from oddfleet.comm.group import Group
from oddfleet.comm.raw import host_bytes
from oddfleet.config.errors import Error, OutOfMemory, Phase, Replan
from oddfleet.config.shares import Split

# Trees of tuples, lists, mappings and dataclasses, which is what batches, carries and predictions are.


def leaves(tree: Any, path: str, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[tuple[str, Any]]:
    """Each leaf, with the Python expression that reaches it from `path`."""
    children = None if is_leaf and is_leaf(tree) else children_of(tree)
    if children is None:
        yield path, tree
        return
    for key, child in children.items():
        yield from leaves(child, path_of(tree, path, key), is_leaf)


def map_leaves(
    function: Callable[[str, Any], Any], tree: Any, path: str = "", is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A tree of the same types, with `function(path, leaf)` for each leaf."""
    children = None if is_leaf and is_leaf(tree) else children_of(tree)
    if children is None:
        return function(path, tree)
    mapped = {key: map_leaves(function, child, path_of(tree, path, key), is_leaf) for key, child in children.items()}
    return rebuilt(tree, mapped)


def children_of(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def path_of(tree: Any, path: str, key: Any) -> str:
    return f"{path}[{key!r}]" if isinstance(tree, Mapping | tuple | list) else f"{path}.{key}"


def rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple | list):
        kind: Any = type(tree)
        return kind._make(children.values()) if hasattr(kind, "_make") else kind(children.values())
    if isinstance(tree, MutableMapping):
        # A shallow copy of a wrapper would share the dict inside it.
        wraps = not isinstance(tree, dict | UserDict)
        twin = copy.deepcopy(tree, {id(child): child for child in tree.values()}) if wraps else copy.copy(tree)
        for key, child in children.items():
            twin[key] = child
        return twin
    if isinstance(tree, Mapping):
        return children
    twin = copy.copy(tree)
    for key, child in children.items():
        object.__setattr__(twin, key, child)  # Frozen dataclasses too, and without running __post_init__ again.
    return twin


@dataclass(frozen=True)
class Position:
    """A place in a stream of batches."""

    stream: str
    epoch: int
    sample: int


@dataclass(frozen=True)
class LoadedBatch:
    """A batch of `Trainer.batches`: this rank's samples only. `step`, `evaluate` and `predict` take it as it is."""

    data: Any
    held: range
    """Which samples of the global batch `data` holds. A rank with none of its own holds a dummy sample."""
    split: Split
    end: Position
    """Where the stream stands after this batch."""
    load: Callable[[range], Any] | None = field(default=None, repr=False, compare=False)
    """Fetches and collates any other samples of the global batch."""

    def __len__(self) -> int:
        return sum(self.split)


@dataclass(frozen=True)
class Batch:
    tree: Any
    samples: int
    held: range
    """The samples that this rank can take."""
    loaded: tuple[LoadedBatch, ...]
    sample_sizes: dict[str, int]
    """The elements in one sample of each tensor."""
    marks: list[Any] = field(default_factory=list, init=False)
    """Its fingerprint, once that has been taken."""

    def holding(self, samples: range) -> "Batch":
        """With these samples at hand. A batch that was loaded for another topology collates them now."""
        if not samples or (samples[0] in self.held and samples[-1] in self.held):
            return self

        def reload(_: str, leaf: Any) -> Any:
            return replace(leaf, data=leaf.load(samples), held=samples) if is_loaded(leaf) else leaf

        return read_batch(map_leaves(reload, self.tree, is_leaf=is_loaded))

    def copied(self) -> "Batch":
        """To be kept while the user's loop goes on, and perhaps writes the next batch into the same tensors."""
        tree = map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, self.tree, "", is_loaded)
        return replace(self, tree=tree)

    def take(self, samples: range, device: torch.device, *, copy: bool = True) -> Any:
        """The user's batch, cut to some of its samples. Without `copy` they are views, and stay where they are."""

        def cut(_: str, leaf: Any) -> Any:
            if isinstance(leaf, LoadedBatch):
                return map_leaves(place, cut_collated(leaf.data, leaf.held, samples))
            return place(
                _, _samples(leaf, samples.start, len(samples)) if isinstance(leaf, Tensor) and leaf.dim() else leaf
            )

        def place(_: str, leaf: Any) -> Any:
            # A copy, since a loss that edits its batch in place may be called again on the same samples.
            if not copy:
                return leaf
            return (
                leaf.to(device, copy=True, non_blocking=copies_in_background(device))
                if isinstance(leaf, Tensor)
                else leaf
            )

        return map_leaves(cut, self.tree, is_leaf=is_loaded)

    def growth(self, reference: dict[str, int]) -> float:
        """How much larger these samples are than those of an earlier batch."""
        ratios = [size / reference[path] for path, size in self.sample_sizes.items() if size and reference.get(path)]
        return max(ratios, key=lambda ratio: max(ratio, 1 / ratio), default=1.0)


def cut_collated(data: Any, held: range, samples: range) -> Any:
    """Some of the samples that a collate made. Its lists of strings and the like have an entry a sample too."""

    def by_samples(tree: Any) -> bool:
        flat = isinstance(tree, list | tuple) and all(isinstance(entry, str | bytes | int | float) for entry in tree)
        return (flat or getattr(tree, "ndim", 0) > 0) and len(tree) == len(held)

    def cut(_: str, leaf: Any) -> Any:
        start = samples.start - held.start
        if not by_samples(leaf):
            return leaf
        return _samples(leaf, start, len(samples)) if isinstance(leaf, Tensor) else leaf[start : start + len(samples)]

    return map_leaves(cut, data, is_leaf=by_samples)


def is_loaded(leaf: Any) -> bool:
    return isinstance(leaf, LoadedBatch)


def read_batch(tree: Any) -> Batch:
    samples: dict[str, int] = {}
    sample_sizes: dict[str, int] = {}
    loaded = []
    for path, leaf in leaves(tree, "batch", is_loaded):
        if isinstance(leaf, LoadedBatch):
            loaded.append(leaf)
            samples[path] = len(leaf)
            sample_sizes |= _loaded_sample_sizes(leaf, path)
        elif isinstance(leaf, Tensor) and leaf.dim():
            samples[path] = len(leaf)
            sample_sizes[path] = leaf.shape[1:].numel()
    if not samples:
        raise Error(
            f"The batch, a {type(tree).__name__}, holds no tensor with rows. Pass a tensor, or tuples, lists, "
            "mappings and dataclasses of tensors whose first dimension is rows."
        )
    first, count = next(iter(samples.items()))
    for path, other in samples.items():
        if other != count:
            raise Error(
                f"The tensors of a batch disagree on rows: {first} has {count} and {path} has {other}. Put rows in "
                "the first dimension of each, and hand the loss anything without rows through a closure."
            )
    if not count:
        raise Error("The batch has no rows. Leave empty batches out.")
    if len({part.split for part in loaded}) > 1:
        raise Error("Two parts of this batch were loaded under different shares. Zip the datasets, not their batches.")
    return Batch(tree, count, loaded[0].held if loaded else range(count), tuple(loaded), sample_sizes)


def _loaded_sample_sizes(loaded: LoadedBatch, path: str) -> dict[str, int]:
    tensors = {name: leaf for name, leaf in leaves(loaded.data, path) if isinstance(leaf, Tensor) and leaf.dim()}
    for name, tensor in tensors.items():
        if len(tensor) != len(loaded.held):
            raise Error(f"collate made {len(tensor)} rows of {name} from {len(loaded.held)} items. Put rows first.")
    return {name: tensor.shape[1:].numel() for name, tensor in tensors.items()}


def _samples(tensor: Tensor, start: int, count: int) -> Tensor:
    return tensor.narrow_copy(0, start, count) if tensor.is_sparse else tensor[start : start + count]


# A few numbers that tell whether ranks were passed the same batch.
#
# Integers must be equal. Floats need only be close: the same loader rounds differently on different processors.

_TOLERANCE = 1e-5


def fingerprint(group: Group, batch: Batch) -> list[Any]:
    """A checksum of what must be equal, then a projection of each float tensor and its scale."""
    if group.size == 1:
        return [0]
    if not batch.marks:
        batch.marks.extend(_marks(batch))
    return batch.marks


def _marks(batch: Batch) -> list[Any]:
    exact = 0
    projections = []
    # Sorted, since the order of a dict that was built from a set differs between processes.
    for path, leaf in sorted(leaves(batch.tree, "", is_loaded), key=lambda item: item[0]):
        if isinstance(leaf, LoadedBatch):
            exact = zlib.crc32(f"{path}{leaf.split}{leaf.end}".encode(), exact)
        elif isinstance(leaf, str | int | float):
            exact = zlib.crc32(ascii((path, f"{leaf:.5g}" if isinstance(leaf, float) else leaf)).encode(), exact)
        elif isinstance(leaf, Tensor):
            exact = zlib.crc32(f"{path}{tuple(leaf.shape)}".encode(), exact)
            values = leaf.detach().coalesce().values() if leaf.is_sparse else leaf.detach()
            if not (values.is_floating_point() or values.is_complex()):
                exact = zlib.crc32(host_bytes(values), exact)
            elif values.numel():
                projections.append(_project(values))
    return [exact, *projections]


def require_same_batch(group: Group, fingerprints: Sequence[list[Any]], when: str) -> None:
    for rank, other in enumerate(fingerprints):
        if not alike(fingerprints[0], other):
            raise Error(
                f"Rank {group.name(rank)} passed another batch than rank 0 {when}. Seed the loader alike on every "
                "rank, with no DistributedSampler, or use trainer.batches()."
            )


def alike(a: list[Any], b: list[Any]) -> bool:
    if a[0] != b[0] or len(a) != len(b):
        return False
    return not any(abs(x - y) > _TOLERANCE * scale for (x, scale), (y, _) in zip(a[1:], b[1:], strict=True))


def _project(tensor: Tensor) -> list[float]:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    matrix = real.reshape(len(real) if real.dim() else 1, -1).float()
    columns = _weights(matrix.shape[1], matrix.device)
    samples = matrix @ columns
    if not math.isfinite(samples.sum()):  # Masks and missing values.
        samples = matrix.nan_to_num(0, 0, 0).clamp(-1e15, 1e15) @ columns
    scale = samples.abs().sum() + matrix[0].nan_to_num(0, 0, 0).abs().max()  # The second term, for samples that cancel.
    return [float(samples @ _weights(len(samples), matrix.device)), float(scale)]


@functools.lru_cache(maxsize=16)
def _weights(count: int, device: torch.device) -> Tensor:
    """Spread over ±1 with no short period, so that moving a value changes the projection."""
    return ((torch.arange(1, count + 1, device="cpu") * 40_503 % 65_537) / 32_768.5 - 1).float().to(device)


# How many samples a device takes in one pass: the user's limit, the estimate, and what running out has taught.


@contextlib.contextmanager
def retry_if_full(learn: Callable[[BaseException], None], phase: Phase) -> Iterator[None]:
    """Running out of memory in this becomes a `Replan`, unless `learn`, which hears of it first, gives up."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        learn(error)
        raise Replan(OutOfMemory(phase)) from None


def free_caches(device: torch.device) -> None:
    gc.collect()
    empty_cache(device)


class MicrobatchLimit:
    """Limits count samples of the first batch's size, so that longer samples go fewer at a time."""

    def __init__(self, microbatch_size: int | None) -> None:
        self.estimate: float | None = None
        self._microbatch_size = microbatch_size
        self._learnt: dict[Phase, float] = {}  # What `generate` needs says nothing of training.
        self._first_sizes: dict[str, int] | None = None

    def growth(self, batch: Batch) -> float:
        if self._first_sizes is None:
            self._first_sizes = batch.sample_sizes
        return batch.growth(self._first_sizes)

    def samples(self, batch: Batch, phase: Phase = "training", *, cautious: bool = True) -> int:
        """Without caution, only a limit that was set or hit counts."""
        estimated = self.estimate if cautious and self._microbatch_size is None else None
        fitting = min(self._learnt.get(phase, math.inf), math.inf if estimated is None else estimated) / self.growth(
            batch
        )
        return max(1, int(min(fitting, self._microbatch_size or math.inf, batch.samples) + 1e-9))

    def ran_out(self, batch: Batch, samples: int, error: BaseException, phase: Phase = "training") -> None:
        """Halve the pass. A single sample gets a second try, since freeing caches may be enough."""
        growth = self.growth(batch)
        if samples == 1 and self._learnt.get(phase, math.inf) < growth:
            raise Error(
                f"Not even one row fits in this device's memory ({error}). Use shorter rows, a smaller model or "
                "gradient checkpointing, or give this rank a share of 0."
            ) from error
        self._learnt[phase] = (math.ceil(samples / 2) if samples > 1 else 0.5) * growth

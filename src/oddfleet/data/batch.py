"""A global batch, checked once, from which a rank takes its samples."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from oddfleet.accelerator import copied_to
from oddfleet.config.errors import Error
from oddfleet.config.shares import Split
from oddfleet.data.trees import children_of, leaves, map_leaves, path_of, rebuilt


@dataclass(frozen=True)
class Position:
    """A place in a stream of batches."""

    stream: str
    epoch: int
    sample: int


Collation = Literal["own", "whole", "apart", "none"]
"""How some samples of a batch are had. A rank collates its `own` and cuts those; or it cuts the `whole` collated batch;
or each microbatch is collated `apart`; or there is no way."""


class Items(Protocol):
    """The samples of one global batch, before they are collated."""

    @property
    def are_stacked(self) -> bool:
        """Whether the collate is the default one, which treats samples apart."""

    def collated(self, samples: Sequence[int]) -> Any: ...

    def holding(self, samples: range) -> tuple[Any, range]:
        """These collated, or all if the collate draws random numbers; and which of the two it is."""

    def sizes(self) -> list[int]:
        """The elements of each, collated by itself. That fetches them all."""

    def in_order(self, order: Sequence[int]) -> "Items":
        """Once all are fetched."""


@dataclass(frozen=True)
class LoadedBatch:
    """A batch of `Trainer.batches`, with what this rank needs of it. `step`, `evaluate` and `predict` take it."""

    data: Any
    held: range
    """Which samples of the global batch `data` holds. A rank with none of its own holds a dummy sample."""
    split: Split
    end: Position
    """Where the stream stands after this batch."""
    items: Items = field(repr=False, compare=False)

    is_given: bool = False
    """Whether the user's own loader has made it, on every rank. The ranks then compare its data."""

    def __len__(self) -> int:
        return sum(self.split)


class Microbatches(list[Any]):
    """A batch whose samples are the user's own microbatches, as in gradient accumulation. A pass takes one of them."""


@dataclass(frozen=True)
class Batch:
    tree: Any
    samples: int
    held: range
    """The samples that this rank can take."""
    loaded: tuple[LoadedBatch, ...]
    shapes: dict[str, tuple[int, ...] | None]
    """Of one sample, by the path of each tensor that has an entry a sample. None for a list that has."""
    uncut: tuple[str, ...]
    """The paths of the other tensors with a dimension. Every part of the batch gets them whole."""
    sample_sizes: dict[str, float]
    """The elements that one sample has at each path."""
    collation: Collation = "own"
    marks: list[Any] = field(default_factory=list, init=False)
    """Its fingerprint, once that has been taken."""

    @property
    def form(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(sorted(self.shapes)), self.uncut

    @property
    def holds_microbatches(self) -> bool:
        return isinstance(self.tree, Microbatches)

    @property
    def has_lists(self) -> bool:
        """Whether Python may read something of each sample, unseen by torch."""
        return self.collation == "apart" or None in self.shapes.values()

    def first(self, count: int) -> range:
        """So many samples to try something on, or all if the batch can't be cut."""
        return self.held if self.collation == "none" else self.held[:count]

    def using(self, collation: Collation) -> "Batch":
        batch = self if collation == "own" else self.holding(range(self.samples))
        return batch if collation == batch.collation else replace(batch, collation=collation)

    def holding(self, samples: range) -> "Batch":
        """With these samples at hand. A batch that was loaded for another split collates them now."""
        if not samples or (samples[0] in self.held and samples[-1] in self.held):
            return self

        def reload(loaded: LoadedBatch) -> LoadedBatch:
            data, held = loaded.items.holding(samples)
            return replace(loaded, data=data, held=held)

        return self._with_loaded(reload)

    def sizes(self) -> list[int]:
        """Of each sample that is loaded."""
        return [sum(sizes) for sizes in zip(*(loaded.items.sizes() for loaded in self.loaded), strict=True)]

    def in_order(self, order: Sequence[int]) -> "Batch":
        """Under the collation `apart`, and after `sizes`."""
        return self._with_loaded(lambda loaded: replace(loaded, items=loaded.items.in_order(order)))

    def extremes_first(self) -> "Batch":
        """With the two smallest samples and then the largest, which a collate pads most differently."""
        rising = sorted(range(self.samples), key=self.sizes().__getitem__)
        return self.in_order([*rising[:2], *reversed(rising[2:])])

    def copied(self) -> "Batch":
        """To be kept while the user's loop goes on, and perhaps writes the next batch into the same tensors."""
        tree = map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, self.tree, "", is_loaded)
        return replace(self, tree=tree)

    def take(self, samples: range, device: torch.device, *, copy: bool = True) -> Any:
        """The user's batch, cut to some of its samples. Without `copy` they are views, and stay where they are."""
        is_whole = len(samples) == self.samples

        def cut_loaded(path: str, leaf: Any) -> Any:
            if not is_loaded(leaf):
                return leaf
            if is_whole:
                return leaf.data
            if self.collation == "apart":
                return leaf.items.collated(samples)
            first = samples.start - leaf.held.start
            return cut_tree(leaf.data, path, self.shapes, range(first, first + len(samples)))

        def place(_: str, leaf: Any) -> Any:
            # A copy, since a loss that edits its batch in place may be called again on the same samples.
            if isinstance(leaf, Tensor):
                return copied_to(leaf, device)
            return leaf

        tree = self.tree if is_whole else cut_tree(self.tree, "batch", self.shapes, samples)
        if self.loaded:
            tree = map_leaves(cut_loaded, tree, "batch", is_loaded)
        return map_leaves(place if copy else lambda _, leaf: leaf, tree)

    def growth(self, reference: dict[str, float]) -> float:
        """How much larger these samples are than those of an earlier batch."""
        ratios = [size / reference[path] for path, size in self.sample_sizes.items() if size and reference.get(path)]
        return max(ratios, key=lambda ratio: max(ratio, 1 / ratio), default=1.0)

    def _with_loaded(self, change: Callable[[LoadedBatch], LoadedBatch]) -> "Batch":
        tree = map_leaves(lambda _, leaf: change(leaf) if is_loaded(leaf) else leaf, self.tree, is_leaf=is_loaded)
        return replace(read_batch(tree), collation=self.collation)


def is_loaded(leaf: Any) -> bool:
    return isinstance(leaf, LoadedBatch)


def read_batch(tree: Any) -> Batch:
    if isinstance(tree, Microbatches):
        return Batch(tree, len(tree), range(len(tree)), (), {"batch": None}, (), {"batch": _elements(tree) / len(tree)})
    found = dict(leaves(tree, "batch", is_loaded))
    loaded = {path: leaf for path, leaf in found.items() if is_loaded(leaf)}
    if len({part.split for part in loaded.values()}) > 1:
        raise Error("Two parts of this batch were loaded under different shares. Zip the datasets, not their batches.")
    count = len(next(iter(loaded.values()))) if loaded else count_samples(tree)
    if count is None:
        raise Error(
            f"The batch, a {type(tree).__name__}, holds no tensor with rows and no list. Pass a tensor, or tuples, "
            "lists, mappings and dataclasses of tensors, or use trainer.batches() with a collate."
        )
    if not count:
        raise Error("The batch has no rows. Leave empty batches out.")

    by_sample = entries_by_sample(tree, "batch", count)
    for path, part in loaded.items():
        by_sample |= entries_by_sample(part.data, path, len(part.held))
        found |= leaves(part.data, path)
    inside = {path for root, entries in by_sample.items() for path, _ in leaves(entries, root)}
    uncut = {path: leaf for path, leaf in found.items() if has_rows(leaf) and path not in inside}
    held = min((part.held for part in loaded.values()), key=len, default=range(count))
    sizes = {path: _elements(entries) / len(entries) for path, entries in by_sample.items()}
    return Batch(
        tree=tree,
        samples=count,
        held=held,
        loaded=tuple(loaded.values()),
        shapes={path: tuple(x.shape[1:]) if isinstance(x, Tensor) else None for path, x in by_sample.items()},
        uncut=tuple(sorted(uncut)),
        sample_sizes=sizes or {path: leaf.numel() / len(held) for path, leaf in uncut.items()},
    )


# Telling a batch's samples apart. This is a guess, which the split check puts to the test.


def count_samples(tree: Any) -> int | None:
    """The length that most of the tree shares: of its tensors' first dimension, or of its lists."""
    lengths = list(dict.fromkeys(len(leaf) for _, leaf in leaves(tree, "") if has_rows(leaf)))
    if len(lengths) != 1:
        lengths += [length for length in _list_lengths(tree) if length]

    def covered(length: int) -> int:
        return sum(len(list(leaves(entries, ""))) for entries in entries_by_sample(tree, "", length).values())

    return max(dict.fromkeys(lengths), key=covered) if len(lengths) > 1 else next(iter(lengths), None)


def entries_by_sample(tree: Any, path: str, count: int, *, is_root: bool = True) -> dict[str, Any]:
    """The tensors, arrays and lists in the tree that have an entry for each of so many samples, by their paths."""
    if getattr(tree, "ndim", 0) and hasattr(tree, "__len__"):
        return {path: tree} if len(tree) == count else {}
    if isinstance(tree, list | tuple) and len(tree) == count and not hasattr(tree, "_fields"):
        lengths = {len(leaf) for _, leaf in leaves(tree, "", is_loaded) if has_rows(leaf) or is_loaded(leaf)}
        holds_fields = lengths == {count} or (is_root and (isinstance(tree, tuple) or len(set(map(type, tree))) > 1))
        if not holds_fields:
            return {path: tree}
    found: dict[str, Any] = {}
    for key, child in ({} if is_loaded(tree) else children_of(tree) or {}).items():
        found |= entries_by_sample(child, path_of(tree, path, key), count, is_root=False)
    return found


def cut_tree(tree: Any, path: str, paths: Collection[str], samples: range) -> Any:
    """With only these entries of whatever stands at `paths`."""
    if is_loaded(tree):
        return tree
    if path in paths:
        if isinstance(tree, Tensor) and tree.is_sparse:
            return tree.narrow_copy(0, samples.start, len(samples))
        return tree[samples.start : samples.stop]
    children = children_of(tree)
    if children is None:
        return tree
    return rebuilt(tree, {key: cut_tree(x, path_of(tree, path, key), paths, samples) for key, x in children.items()})


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def _list_lengths(tree: Any, *, is_root: bool = True) -> list[int]:
    is_a_list = isinstance(tree, list) or (isinstance(tree, tuple) and not is_root)
    if is_a_list and (not is_root or len(tree) > 2 or not any(children_of(x) or has_rows(x) for x in tree)):
        return [len(tree)]
    return [length for child in (children_of(tree) or {}).values() for length in _list_lengths(child, is_root=False)]


def _elements(tree: Any) -> int:
    return sum(leaf.numel() for _, leaf in leaves(tree, "") if isinstance(leaf, Tensor))

"""A global batch, checked once, from which a rank takes its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from oddfleet.accelerator import copies_in_background
from oddfleet.rows.tree import leaves, map_leaves
from oddfleet.spec.errors import Error
from oddfleet.spec.shares import Split


@dataclass(frozen=True)
class Position:
    """A place in a stream of batches."""

    stream: str
    epoch: int
    row: int


@dataclass(frozen=True)
class LoadedRows:
    """A batch of `Trainer.batches`: this rank's rows only. `step`, `evaluate` and `predict` take it as it is."""

    data: Any
    held: range
    """Which rows of the global batch `data` holds. A rank with none of its own holds a stand-in."""
    split: Split
    end: Position
    """Where the stream stands after this batch."""
    load: Callable[[range], Any] | None = field(default=None, repr=False, compare=False)
    """Fetches and collates any other rows of the global batch."""

    def __len__(self) -> int:
        return sum(self.split)


@dataclass(frozen=True)
class Batch:
    tree: Any
    rows: int
    held: range
    """The rows that this rank can take."""
    loaded: tuple[LoadedRows, ...]
    row_sizes: dict[str, int]
    """The elements in one row of each tensor."""
    marks: list[Any] = field(default_factory=list, init=False)
    """Its fingerprint, once that has been taken."""

    def holding(self, rows: range) -> "Batch":
        """With these rows at hand. A batch that was loaded for another topology collates them now."""
        if not rows or (rows[0] in self.held and rows[-1] in self.held):
            return self

        def reload(_: str, leaf: Any) -> Any:
            return replace(leaf, data=leaf.load(rows), held=rows) if is_loaded(leaf) else leaf

        return read_batch(map_leaves(reload, self.tree, is_leaf=is_loaded))

    def copied(self) -> "Batch":
        """To be kept while the user's loop goes on, and perhaps writes the next batch into the same tensors."""
        tree = map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, self.tree, "", is_loaded)
        return replace(self, tree=tree)

    def take(self, rows: range, device: torch.device, *, copy: bool = True) -> Any:
        """The user's batch, cut to some of its rows. Without `copy` they are views, and stay where they are."""

        def cut(_: str, leaf: Any) -> Any:
            if isinstance(leaf, LoadedRows):
                return map_leaves(place, cut_collated(leaf.data, leaf.held, rows))
            return place(_, _rows(leaf, rows.start, len(rows)) if isinstance(leaf, Tensor) and leaf.dim() else leaf)

        def place(_: str, leaf: Any) -> Any:
            # A copy, since a loss that edits its batch in place may be called again on the same rows.
            if not copy:
                return leaf
            return (
                leaf.to(device, copy=True, non_blocking=copies_in_background(device))
                if isinstance(leaf, Tensor)
                else leaf
            )

        return map_leaves(cut, self.tree, is_leaf=is_loaded)

    def growth(self, reference: dict[str, int]) -> float:
        """How much larger these rows are than those of an earlier batch."""
        ratios = [size / reference[path] for path, size in self.row_sizes.items() if size and reference.get(path)]
        return max(ratios, key=lambda ratio: max(ratio, 1 / ratio), default=1.0)


def cut_collated(data: Any, held: range, rows: range) -> Any:
    """Some of the rows that a collate made. Its lists of strings and the like have an entry a row too."""

    def by_rows(tree: Any) -> bool:
        flat = isinstance(tree, list | tuple) and all(isinstance(entry, str | bytes | int | float) for entry in tree)
        return (flat or getattr(tree, "ndim", 0) > 0) and len(tree) == len(held)

    def cut(_: str, leaf: Any) -> Any:
        start = rows.start - held.start
        if not by_rows(leaf):
            return leaf
        return _rows(leaf, start, len(rows)) if isinstance(leaf, Tensor) else leaf[start : start + len(rows)]

    return map_leaves(cut, data, is_leaf=by_rows)


def is_loaded(leaf: Any) -> bool:
    return isinstance(leaf, LoadedRows)


def read_batch(tree: Any) -> Batch:
    rows: dict[str, int] = {}
    row_sizes: dict[str, int] = {}
    loaded = []
    for path, leaf in leaves(tree, "batch", is_loaded):
        if isinstance(leaf, LoadedRows):
            loaded.append(leaf)
            rows[path] = len(leaf)
            row_sizes |= _loaded_row_sizes(leaf, path)
        elif isinstance(leaf, Tensor) and leaf.dim():
            rows[path] = len(leaf)
            row_sizes[path] = leaf.shape[1:].numel()
    if not rows:
        raise Error(
            f"The batch, a {type(tree).__name__}, holds no tensor with rows. Pass a tensor, or tuples, lists, "
            "mappings and dataclasses of tensors whose first dimension is rows."
        )
    first, count = next(iter(rows.items()))
    for path, other in rows.items():
        if other != count:
            raise Error(
                f"The tensors of a batch disagree on rows: {first} has {count} and {path} has {other}. Put rows in "
                "the first dimension of each, and hand the loss anything without rows through a closure."
            )
    if not count:
        raise Error("The batch has no rows. Leave empty batches out.")
    if len({part.split for part in loaded}) > 1:
        raise Error("Two parts of this batch were loaded under different shares. Zip the datasets, not their batches.")
    return Batch(tree, count, loaded[0].held if loaded else range(count), tuple(loaded), row_sizes)


def _loaded_row_sizes(loaded: LoadedRows, path: str) -> dict[str, int]:
    tensors = {name: leaf for name, leaf in leaves(loaded.data, path) if isinstance(leaf, Tensor) and leaf.dim()}
    for name, tensor in tensors.items():
        if len(tensor) != len(loaded.held):
            raise Error(f"collate made {len(tensor)} rows of {name} from {len(loaded.held)} items. Put rows first.")
    return {name: tensor.shape[1:].numel() for name, tensor in tensors.items()}


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    return tensor.narrow_copy(0, start, count) if tensor.is_sparse else tensor[start : start + count]

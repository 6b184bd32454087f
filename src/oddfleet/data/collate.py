"""Stacking a dataset's items into a batch with rows first."""

from typing import Any

import numpy
import torch
from torch.utils.data import default_collate

from oddfleet.rows.tree import map_leaves
from oddfleet.spec.errors import Error


def collate_rows(items: list[Any]) -> Any:
    """torch's default, except that a list of numbers, as Hugging Face's datasets yield, is one tensor's row."""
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
